"""What differs between the versions of JAX that are supported, and the hooks into its private parts.

Each private name is looked up by `_private`, so a version that has changed one is refused by name.
"""

import functools
import importlib
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import jax
import jax.experimental
import jax.extend
import numpy as np
from numpy.typing import NDArray

from kimi_k3.errors import K3Error

CALLS = "jit pjit closed_call core_call remat2 checkpoint custom_jvp_call custom_vjp_call custom_vjp_call_jaxpr"
FIRST_TO_HOIST_CONSTANTS = (0, 10, 1)
# These versions can still compile for a CPU without MLIR, in two thirds of the time.
QUICK_COMPILING = {"xla_cpu_use_fusion_emitters": False} if (0, 6) <= jax.__version_info__ < (0, 11) else {}


class JaxChanged(K3Error):
    """A private part of JAX that is not as it was."""

    def __init__(self, problem: str) -> None:
        cure = "Upgrade kimi-k3-jax, or install an earlier jax."
        super().__init__(f"kimi-k3-jax cannot run on jax {jax.__version__}: {problem}. {cure}")


def _private(module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise JaxChanged(f"{module}.{name} is gone") from error


def _require_call(module: str, caller: str, hook: str) -> None:
    """Replacing a function that JAX still has, but no longer calls, would do nothing."""
    if hook not in inspect.unwrap(_private(module, caller)).__code__.co_names:
        raise JaxChanged(f"{module}.{caller} no longer calls {hook}")


def allow_float64(allowed: bool) -> AbstractContextManager[Any]:
    switch = vars(jax if hasattr(jax, "enable_x64") else jax.experimental)["enable_x64"]
    return switch(allowed)


def embedding_constants() -> AbstractContextManager[Any]:
    """Keep arrays in a program's text. Newer versions make those over 1 kB arguments, whose values it lacks."""
    if jax.__version_info__ < FIRST_TO_HOIST_CONSTANTS:
        return nullcontext()
    limit = _private("jax._src.config", "embedded_constants_max_bytes")
    return limit(2**62)


def put_like(values: Any, like: jax.Array) -> jax.Array:
    """`jax.device_put` to where `like` is, without the checks that take most of its time. It is not committed there."""
    put = _private("jax._src.interpreters.pxla", "batched_device_put")
    outline = jax.core.ShapedArray(values.shape, values.dtype)
    return put(outline, like.sharding, [values], list(like.devices()), committed=False)


def run_jaxpr(jaxpr: Any, constants: Any, *arguments: Any) -> list[Any]:
    return jax.core.eval_jaxpr(jaxpr, list(constants), *arguments)


def is_literal(variable: Any) -> bool:
    return isinstance(variable, jax.extend.core.Literal)


def trace_of(array: Any) -> Any:
    """The trace that a tracer belongs to, or None. JAX has no public way to ask."""
    if not isinstance(array, jax.core.Tracer):
        return None
    if not hasattr(array, "_trace"):
        raise JaxChanged("Tracer._trace is gone")
    return array._trace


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
    logger = _private("jax._src.callback", "logger")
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
    module = "jax._src.compilation_cache"
    stock = _private(module, "get_file_cache")
    _require_call(module, "_initialize_cache", "get_file_cache")
    if len(inspect.signature(stock).parameters) != 1:  # JAX would turn the TypeError into a warning
        raise JaxChanged(f"{module}.get_file_cache takes other arguments")

    def get_file_cache(path: str) -> Any:
        return (cache, path) if path == folder else stock(path)

    vars(importlib.import_module(module))["get_file_cache"] = get_file_cache


def distributed_state() -> Any:
    """What `jax.distributed` has found: `coordinator_address`, `num_processes`, `process_id` and its `client`."""
    state = _private("jax._src.distributed", "global_state")
    for name in ("coordinator_address", "num_processes", "process_id", "client"):
        if not hasattr(state, name):
            raise JaxChanged(f"jax._src.distributed.global_state.{name} is gone")
    return state


def listen_for_collectives_at(address: str) -> None:
    """Gloo takes this host's address as an argument, which JAX has no public way to give."""
    extension = _private("jax._src.lib", "_jax")
    stock = _private(extension.__name__, "make_gloo_tcp_collectives")
    _require_call("jax._src.xla_bridge", "make_cpu_client", "make_gloo_tcp_collectives")
    extension.make_gloo_tcp_collectives = functools.partial(stock, hostname=address)
