"""The names of the kernels. A matrix carries one, and so does the stream."""

PLAIN = "jax"
CUDA, CUDA_DECODING = "cuda", "cuda decoding"
# The CPU's instruction sets, each with the one it decodes on: bf16 instructions gain nothing where memory is the limit.
NATIVE = {"amx": "avx512", "avx512bf16": "avx512", "avx512": "avx512", "avx2": "avx2", "neon": "neon"}


def is_native(kernels: str) -> bool:
    """Whether these are the C++ kernels."""
    return kernels in NATIVE


def is_cuda(kernels: str) -> bool:
    return kernels in (CUDA, CUDA_DECODING)


def for_decoding(kernels: str) -> str:
    return CUDA_DECODING if kernels == CUDA else NATIVE.get(kernels, kernels)


def stacks_rows(kernels: str) -> bool:
    """Whether they give a row the same bits whatever other rows come with it."""
    return is_native(kernels) or kernels == CUDA_DECODING
