"""How stored work knows a policy, an edit or a reduction again, in another process and under another JAX."""
