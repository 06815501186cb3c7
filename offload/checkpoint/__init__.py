"""Tensors in files, and the int8 copy of the backbone."""
