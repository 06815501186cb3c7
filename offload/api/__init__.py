"""The Python API for running a checkpoint: `load`, `Model` and their results."""
