"""Weight formats as pytrees, and their products with activations. Nothing here knows the model."""

from kimi_k3.kernels.formats import MXFP4, PLAIN, Dense, Int8, Matrix, Window
from kimi_k3.kernels.product import choose_kernels, matmul, with_kernels

__all__ = ["MXFP4", "PLAIN", "Dense", "Int8", "Matrix", "Window", "choose_kernels", "matmul", "with_kernels"]
