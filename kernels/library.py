"""The compiled library of `native/`: loading it, its instruction sets and its threads."""

import ctypes
import functools
import itertools
import os
import re
from collections.abc import Callable
from importlib import resources
from pathlib import Path
from typing import Any

import jax
import numpy as np

PRODUCTS = ("multiply", "multiply_transposed", "multiply_by_head", "apply_experts", "simulate", "quantize")
ON_ROWS = ("rms_norm", "blend", "convolve", "delta_rule", "delta_rule_gradient", "unstack", "put_rows")
KERNELS = (*PRODUCTS, *ON_ROWS, "attend", "choose_keys", "sum_squares")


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
    for target in (f"k3_{kernel}" for kernel in KERNELS):
        jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(getattr(library, target)), platform="cpu")
    library.k3_set_threads(allowed_cores())
    return names


def _jaxlib_ffi_version() -> tuple[int, ...]:
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_(?:MAJOR|MINOR) (\d+)", header)))


def allowed_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def set_threads(count: int) -> None:
    """For the whole process. No result depends on it."""
    instruction_sets()
    ctypes.CDLL(library_path()).k3_set_threads(count)


def kernel(name: str, instruction_set: str, results: Any, in_place: int = 0) -> Callable[..., Any]:
    """One of KERNELS, on an instruction set. Its first `in_place` results overwrite its first arguments."""
    aliases = {number: number for number in range(in_place)}
    call = jax.ffi.ffi_call(f"k3_{name}", results, vmap_method="sequential", input_output_aliases=aliases)
    return functools.partial(call, instruction_set=np.int64(instruction_sets().index(instruction_set)))


def sum_squares(values: jax.Array) -> jax.Array:
    """Read `values` as fast as memory delivers them: the yardstick for the one-row products."""
    instruction_sets()
    return jax.ffi.ffi_call("k3_sum_squares", floats())(values)


def floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, np.float32)
