"""Uncached reads, atomic writes, and the buffers that they use."""
