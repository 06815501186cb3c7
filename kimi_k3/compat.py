"""What differs between the versions of JAX that are supported."""

import functools
import inspect
import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import jax
import jax.experimental
import jax.extend
import numpy as np
from numpy.typing import NDArray

CALLS = "jit pjit closed_call core_call remat2 checkpoint custom_jvp_call custom_vjp_call custom_vjp_call_jaxpr"


def allow_float64(allowed: bool) -> AbstractContextManager[Any]:
    switch = vars(jax if hasattr(jax, "enable_x64") else jax.experimental)["enable_x64"]
    return switch(allowed)


def embedding_constants() -> AbstractContextManager[Any]:
    """Keep arrays in a program's text. Newer versions make those over 1 kB arguments, whose values it lacks."""
    from jax._src import config

    limit = getattr(config, "embedded_constants_max_bytes", None)
    return nullcontext() if limit is None else limit(2**62)


def put_like(values: Any, like: jax.Array) -> jax.Array:
    """`jax.device_put` to where `like` is, without the checks that take most of its time. It is not committed there."""
    from jax._src.interpreters import pxla

    outline = jax.core.ShapedArray(values.shape, values.dtype)
    return pxla.batched_device_put(outline, like.sharding, [values], list(like.devices()), committed=False)


def run_jaxpr(jaxpr: Any, constants: Any, *arguments: Any) -> list[Any]:
    return jax.core.eval_jaxpr(jaxpr, list(constants), *arguments)


def is_literal(variable: Any) -> bool:
    return isinstance(variable, jax.extend.core.Literal)


def trace_of(array: Any) -> Any:
    """The trace that a tracer belongs to, or None. JAX has no public way to ask."""
    return array._trace if isinstance(array, jax.core.Tracer) else None


def inner_jaxpr(primitive: str, params: dict[str, Any]) -> Any:
    """What a primitive calls with its operands, or None if it is not a plain call."""
    keys = ("jaxpr", "call_jaxpr", "fun_jaxpr") if primitive in CALLS.split() else ()
    return next((params[key] for key in keys if key in params), None)


def scan_counts(params: dict[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    constants, carry, _ = params["ft_in"].unpack()
    return len(constants), len(carry)


def as_numpy(array: Any) -> NDArray[Any]:
    """Random keys become their integers."""
    is_key = isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(array) if is_key else array)


@contextmanager
def quiet_callbacks() -> Iterator[None]:
    """JAX logs a callback's failure with its traceback, as well as raising it."""
    logger = logging.getLogger("jax._src.callback")
    was_disabled = logger.disabled
    logger.disabled = True
    try:
        yield
    finally:
        logger.disabled = was_disabled


def shard_map(function: Callable[..., Any], **placement: Any) -> Callable[..., Any]:
    if hasattr(jax, "shard_map"):
        return jax.shard_map(function, **placement)
    from jax.experimental.shard_map import shard_map as early  # type: ignore[import-not-found, unused-ignore]

    return early(function, **placement)


def has_heartbeat() -> bool:
    """Whether `jax.distributed` can be told how soon to give up on a silent process."""
    return "heartbeat_timeout_seconds" in inspect.signature(jax.distributed.initialize).parameters


def serve_compilation_cache(folder: str, cache: Any) -> None:
    """Have JAX use an object with `get` and `put` for the cache in that folder. It has no public way to do so."""
    from jax._src import compilation_cache

    if stock := getattr(compilation_cache, "get_file_cache", None):
        compilation_cache.get_file_cache = lambda path: (cache, path) if path == folder else stock(path)


def distributed_state() -> Any:
    """What `jax.distributed` has found: `coordinator_address`, `num_processes`, `process_id` and its `client`."""
    from jax._src import distributed

    return distributed.global_state


def listen_for_collectives_at(address: str) -> None:
    """Gloo takes this host's address as an argument, which JAX has no public way to give."""
    from jax._src.lib import _jax

    _jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname=address)
