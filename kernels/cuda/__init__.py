"""The kernels for NVIDIA GPUs, in Pallas. On a CPU they are interpreted, which is how most tests run them."""
