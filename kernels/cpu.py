"""The C++ kernels of `native/`, called through `jax.ffi`."""

import ctypes
import functools
import itertools
import re
from importlib import resources
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from kimi_k3.kernels.formats import Dense, Int8, Matrix, Stored, Window

F32, BF16, INT8, MXFP4 = range(4)  # as in native/product.h


class UnavailableError(Exception):
    """Why the kernels cannot run here."""


def library_path() -> str:
    return str(resources.files("kimi_k3.kernels") / "libkimi_k3_cpu.so")


@functools.cache
def instruction_sets() -> tuple[str, ...]:
    """Register the kernels with XLA, and name the instruction sets that this CPU has, best first."""
    try:
        library = ctypes.CDLL(library_path())
    except OSError as error:
        raise UnavailableError(f"the compiled library did not load ({error}); reinstall the package") from error
    built, running = (library.k3_ffi_major(), library.k3_ffi_minor()), _jaxlib_ffi_version()
    if built[0] != running[0] or built > running:
        # Registering it anyway would stop JAX's whole CPU back end.
        raise UnavailableError(f"they were built for FFI {built} and jaxlib has FFI {running}; reinstall the package")
    library.k3_instruction_set.restype = ctypes.c_char_p
    names = tuple(n.decode() for n in itertools.takewhile(bool, map(library.k3_instruction_set, itertools.count())))
    if not names:
        raise UnavailableError("this CPU has none of AVX-512, AVX2 and NEON")
    for target in ("k3_multiply", "k3_sum_squares"):
        jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(getattr(library, target)), platform="cpu")
    return names


def _jaxlib_ffi_version() -> tuple[int, ...]:
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_(?:MAJOR|MINOR) (\d+)", header)))


def multiply(x: Float[Array, "tokens columns"], matrix: Matrix) -> Float[Array, "tokens rows"]:
    """Multiply in float32. A row's result has the same bits whatever other rows come with it."""
    if isinstance(matrix, Dense):
        form = {"float32": F32, "bfloat16": BF16}[matrix.values.dtype.name]
        codes = scales = matrix.values
    else:
        form, codes, scales = INT8 if isinstance(matrix, Int8) else MXFP4, matrix.codes, matrix.scales
    result = jax.ShapeDtypeStruct((len(x), matrix.shape[0]), jnp.float32)
    return jax.ffi.ffi_call("k3_multiply", result, vmap_method="sequential")(
        x.astype(jnp.float32),
        *_locate(codes),
        *_locate(scales),
        format=np.int32(form),
        instruction_set=np.int32(instruction_sets().index(matrix.kernels)),
    )


def _locate(stored: Stored) -> tuple[Array, Array]:
    return (stored.buffer, stored.offset) if isinstance(stored, Window) else (stored, jnp.int32(0))


def sum_squares(values: Float[Array, "count"]) -> Float[Array, ""]:
    """Read `values` as fast as memory delivers them: the yardstick for the one-row products."""
    instruction_sets()
    return jax.ffi.ffi_call("k3_sum_squares", jax.ShapeDtypeStruct((), jnp.float32))(values)
