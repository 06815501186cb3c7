"""Tensors in files, and the rounded copy of the backbone."""
