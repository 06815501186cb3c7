"""Running a layer's stages in few calls, where they are on the GPU's kernels and none has a capture or an edit."""

from collections.abc import Iterator
from typing import Any

import jax
from jaxtyping import Array, Float

from kimi_k3.config import Config
from kimi_k3.kernels.names import is_cuda
from kimi_k3.model import Mixer, Projected
from kimi_k3.offload.disk.buffers import integers
from kimi_k3.offload.paging.forms import LeasedBlock, formats_in
from kimi_k3.offload.paging.source import LayerSource
from kimi_k3.offload.runner import fused_stages, stages
from kimi_k3.offload.runner.captures import HELD
from kimi_k3.offload.runner.finite_check import FiniteCheck
from kimi_k3.offload.runner.groups import Group, Member
from kimi_k3.offload.runner.hooks import hooks_for
from kimi_k3.offload.runner.routing import common_policy
from kimi_k3.offload.runner.states import StateStore

SEVERAL = (8, 4, 2, 1)  # sequences that attend in one call; few sizes, so that few programs compile


def can_fuse(layer: int, group: Group, *names: str) -> bool:
    if not is_cuda(group.kernels) or group.kept is not None:
        return False
    return not group.has_hooks or all(hooks_for(name, layer, group, None, HELD) is None for name in names)


def attend_several(
    config: Config, layer: int, mixer: Mixer, group: Group, projected: Projected, heads: Array, states: StateStore
) -> Float[Array, "rows channels"]:
    """As `attend_each`, for decoding."""
    for members in _independent(group.live):
        by_shape: dict[Any, list[tuple[Member, Any]]] = {}
        for member in members:
            state = states.take(member.chunk, layer)
            by_shape.setdefault(jax.tree.leaves(state)[0].shape, []).append((member, state))
        for left in by_shape.values():
            while left:
                count = next(size for size in SEVERAL if size <= len(left))
                (own, before), left = zip(*left[:count], strict=True), left[count:]
                if count == 1:
                    heads, *after = stages.attend(config, mixer, projected, own[0].place, 1, heads, *before)
                else:
                    places = integers(tuple((member.start, 1) for member in own))
                    heads, after = fused_stages.attend_several(config, mixer, projected, places, heads, list(before))
                for member, state in zip(own, after, strict=True):
                    states.put(member.chunk, layer, state)
    return heads


def mix_resident(weights: LayerSource, layer: int, block: LeasedBlock, group: Group, check: FiniteCheck) -> bool:
    """If the GPU has all its experts, run a layer's second half without learning the routes. Returns whether it did."""
    if not (group.is_decoding and (stack := weights.stack_of(layer)) and can_fuse(layer, group, "prepare", "combine")):
        return False
    policy = common_policy(weights.config, layer, group)
    if not policy or group.cpu or "experts" in formats_in(group.spec.simulated, layer):
        return False
    arguments = group.weights(block), stack, group.stream, group.mlp_in, group.live_rows, check.so_far(layer, group)
    group.forget_routes()
    group.stream, check.found[group], used = fused_stages.resident_mixture(weights.config, policy, *arguments)
    weights.uncounted_hits.append(used)
    return True


def _independent(members: list[Member]) -> Iterator[list[Member]]:
    """Runs in which no sequence comes twice, since a draft's token needs the state that the one before leaves."""
    run: dict[Any, Member] = {}
    for member in members:
        if member.chunk.sequence in run:
            yield list(run.values())
            run = {}
        run[member.chunk.sequence] = member
    yield list(run.values())
