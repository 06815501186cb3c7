"""Applying a layer's routed experts. `routed` leads, and each back end has its own way to batch them."""
