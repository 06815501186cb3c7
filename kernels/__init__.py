"""Weight formats as pytrees, their products, and each device's other kernels. Nothing here knows the model."""

from kimi_k3.kernels.formats import MXFP4, Dense, Int8, Matrix, Window
from kimi_k3.kernels.kernel_set import PLAIN, Kernels
from kimi_k3.kernels.product import matmul, matmul_by_head, matmuls, with_kernels

__all__ = [
    "MXFP4",
    "PLAIN",
    "Dense",
    "Int8",
    "Kernels",
    "Matrix",
    "Window",
    "matmul",
    "matmul_by_head",
    "matmuls",
    "with_kernels",
]
