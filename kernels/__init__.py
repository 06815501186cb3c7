"""Weight formats as pytrees, their products, and the CPU's other kernels. Nothing here knows the model."""

from kimi_k3.kernels.formats import MXFP4, PLAIN, Dense, Int8, Matrix, Window
from kimi_k3.kernels.library import is_native
from kimi_k3.kernels.product import choose_kernels, matmul, matmul_by_head, matmuls, with_kernels

__all__ = [
    "MXFP4",
    "PLAIN",
    "Dense",
    "Int8",
    "Matrix",
    "Window",
    "choose_kernels",
    "is_native",
    "matmul",
    "matmul_by_head",
    "matmuls",
    "with_kernels",
]
