"""Benchmarks and studies, on top of the scheduler."""
