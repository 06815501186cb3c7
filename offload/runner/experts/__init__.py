"""Applying a layer's routed experts. `routed` leads, and each set of kernels has its own way to batch them."""
