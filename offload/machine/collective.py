"""The collectives. Each takes an array on each local device, and gives one back on each.

Sums are taken in the order of the devices, so that a row's bits depend on neither its place nor its neighbours.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from kimi_k3.compat import shard_map
from kimi_k3.errors import K3Error

AXIS = "rank"
PATIENCE = {"xla_cpu_collective_timeout_seconds": 86_400}  # a host may be building its rounded copy, or a report


def gather(own: Array) -> Array:
    """Every device's rows, end to end."""
    return jax.lax.all_gather(own, AXIS, tiled=True)


def total(own: Array) -> Array:
    """The sum over the devices."""
    return functools.reduce(jax.numpy.add, jax.lax.all_gather(own, AXIS))


def own_total(parts: Array) -> Array:
    """Sum over the devices rows that are laid out as `gather` leaves them, and keep only this device's own."""
    parts = parts.reshape(jax.lax.psum(1, AXIS), -1, parts.shape[1])
    return functools.reduce(jax.numpy.add, jax.lax.all_to_all(parts, AXIS, 0, 0))


def run(collective: Callable[[Array], Array], devices: tuple[Any, ...], arrays: Sequence[Any]) -> list[Array]:
    """Run a collective over the `devices` of all processes. `arrays` has one for each local device, all one shape."""
    sharding, compiled = _compile(collective, devices)
    local = [device for device in devices if device in sharding.addressable_devices]
    placed = jax.block_until_ready([jax.device_put(array, device) for array, device in zip(arrays, local, strict=True)])
    shape = (len(devices) * len(arrays[0]), *arrays[0].shape[1:])
    try:
        result = compiled(jax.make_array_from_single_device_arrays(shape, sharding, placed)).block_until_ready()
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if len(local) == len(devices) or "RESOURCE_EXHAUSTED" in str(error):
            raise
        raise K3Error(
            "Another process has ended or cannot be reached; its own output may say why. "
            f"Start them all again, and a study resumes. ({str(error).splitlines()[0][-160:]})"
        ) from error
    shards = {shard.device: shard.data for shard in result.addressable_shards}
    return [shards[device] for device in local]


@functools.cache
def _compile(collective: Callable[[Array], Array], devices: tuple[Any, ...]) -> tuple[Any, Any]:
    mesh, rows = jax.sharding.Mesh(np.array(devices), (AXIS,)), jax.sharding.PartitionSpec(AXIS)
    options = PATIENCE if len({device.process_index for device in devices}) > 1 else None
    mapped = shard_map(collective, mesh=mesh, in_specs=rows, out_specs=rows)
    return jax.sharding.NamedSharding(mesh, rows), jax.jit(mapped, compiler_options=options)
