"""The memory plan: pure functions of numbers."""
