"""The benchmarks, and the synthetic model that they run."""
