"""Compiling a function so that its bits depend on nothing but its arguments and the device."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import jax

from kimi_k3.compat import QUICK_COMPILING
from kimi_k3.kernels import target

OPTIONS = {
    "xla_allow_excess_precision": False,  # or what is rounded to bf16 would depend on what XLA fuses
    # A GPU's kernels are otherwise chosen by timing them, and another choice rounds differently.
    "xla_gpu_autotune_level": 0,
    "xla_gpu_enable_triton_gemm": False,
    **QUICK_COMPILING,
}

_call: ContextVar[Callable[..., Any] | None] = ContextVar("call", default=None)


class Program:
    """`jax.jit`, with XLA's OPTIONS wherever they are taken: not by the plugins for Apple's GPUs."""

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        self.name: str = getattr(function, "func", function).__name__
        self._on_xla = jax.jit(function, compiler_options=OPTIONS, **options)
        self._on_plugin = jax.jit(function, **options)

    @property
    def jitted(self) -> Any:
        """For the current device."""
        return self._on_xla if target.platform() in target.FULL else self._on_plugin

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if call := _call.get():
            return call(self, *arguments, **keywords)
        return self.jitted(*arguments, **keywords)


def compiled(**options: Any) -> Callable[[Callable[..., Any]], Program]:
    """A decorator that takes the options of `jax.jit`."""
    return functools.partial(Program, **options)


@contextlib.contextmanager
def calling(call: Callable[..., Any]) -> Iterator[None]:
    """On this thread, give each `Program` and its arguments to `call`, which runs `program.jitted` and may time it."""
    token = _call.set(call)
    try:
        yield
    finally:
        _call.reset(token)
