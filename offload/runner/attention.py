"""Running `attention_half` for a group, whose chunks take their states from a store and put them back."""

from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from kimi_k3 import attention
from kimi_k3.attention import AttentionWeights, Segments, attend, empty_heads
from kimi_k3.attnres import Stream, begin
from kimi_k3.config import Config
from kimi_k3.layer import Carry, attention_half
from kimi_k3.mixers import Mixer, State
from kimi_k3.offload.runner.calls import GroupCall
from kimi_k3.offload.runner.compiling import program_of
from kimi_k3.offload.runner.groups import Member, segments_of
from kimi_k3.offload.runner.states import StateStore
from kimi_k3.sites import NO_SITES, Sites
from kimi_k3.stages import TRAITS, Inline, Stage, stage

TURN_SIZES = (8, 4, 2, 1)  # of sequences that attend in one program; few, so that few compile


class Turn(NamedTuple):
    """Members that attend in one program, with their states."""

    members: list[Member]
    states: list[State]


def run_attention(
    call: GroupCall, config: Config, weights: AttentionWeights, stream: Stream, store: StateStore
) -> Carry:
    turns = turns_of(call, store)
    if call.joins(attention_half):
        first = next(turns)
        if len(first.members) == len(call.live):
            program = program_of(attention_half, keep_unused=True)
            carry, states = program(config, weights, stream, segments_of(first.members), first.states)
            _put(call.layer, store, first.members, states)
            return carry
        turns = chain([first], turns)
    return InTurns(call).run(config, weights, stream, turns, store)


class InTurns:
    """The `call` for a group whose members cannot all attend at once. Each turn fills in its rows of the heads."""

    def __init__(self, call: GroupCall) -> None:
        self._call = call

    def run(self, config: Config, weights: AttentionWeights, stream: Stream, turns: Any, store: Any) -> Carry:
        """The half only hands its segments and states on to `attend`, so turns and a store can stand for them."""
        carry, _ = attention_half(self, config, weights, stream, turns, store)
        return carry

    def __call__(self, function: Stage, *arguments: Any) -> Any:
        if function is attention.before_attention:
            stream, projected, self._heads = self._call(before_attention, *arguments)
            return stream, projected
        return self._attend(*arguments) if function is attend else self._call(function, *arguments)

    def _attend(
        self, config: Config, mixer: Mixer, projected: Any, turns: Iterator[Turn], store: StateStore
    ) -> tuple[Float[Array, "rows channels"], StateStore]:
        call = self._call
        heads = self._heads
        for members, states in turns:
            arguments = config, mixer, projected, segments_of(members), states, heads
            if call.joins(attend):
                heads, states = program_of(attend, keep_unused=True)(*arguments)
            else:
                heads, states = call.run(attend, *arguments, member=members[0])
            _put(call.layer, store, members, states)
        return heads, store


@stage(sites=TRAITS[attention.before_attention].sites[0], overwrites=["stream"])
def before_attention(
    config: Config, weights: AttentionWeights, stream: Stream, sites: Sites = NO_SITES
) -> tuple[Stream, Any, Float[Array, "rows channels"]]:
    """The model's stage, and room for the heads, which would otherwise take a call."""
    stream, projected = Inline(sites)(attention.before_attention, config, weights, stream)
    return stream, projected, empty_heads(weights.mixer, projected)


def compile_ahead(config: Config, weights: AttentionWeights, state: State, dtype: Any, device: Any) -> None:
    """Compile the programs that `InTurns` runs for one decoded token. The arguments have only shapes and types."""

    def compiling(function: Stage, *arguments: Any) -> Any:
        jitted = program_of(function).jitted
        jitted.lower(*arguments).compile()
        return jitted.eval_shape(*arguments)

    with jax.default_device(device):
        stream = compiling(begin, config, jax.ShapeDtypeStruct((1, config.width), dtype), weights.mixer.output.kernels)
        stream, projected, heads = compiling(before_attention, config, weights, stream)
        segments = Segments(jax.ShapeDtypeStruct((1, 2), np.int32), rows=1)  # type: ignore[arg-type]
        compiling(attend, config, weights.mixer, projected, segments, [state], heads)
        compiling(attention.after_attention, config, weights, stream, heads)


def turns_of(call: GroupCall, store: StateStore) -> Iterator[Turn]:
    """Each turn's states are taken once the turns before it have put theirs.

    Where stages are joined, a turn has several members: of different sequences, whose states have one shape.
    """
    if not call.joins(attend):
        yield from (Turn([member], [store.take(member.chunk, call.layer)]) for member in call.live)
        return
    for members in _independent(call.live):
        by_capacity: dict[int | None, Turn] = {}
        for member in members:
            state = store.take(member.chunk, call.layer)
            left = by_capacity.setdefault(state.capacity, Turn([], []))
            left.members.append(member)
            left.states.append(state)
        for left in by_capacity.values():
            while left.members:
                size = next(size for size in TURN_SIZES if size <= len(left.members))
                yield Turn(left.members[:size], left.states[:size])
                del left.members[:size], left.states[:size]


def _independent(members: list[Member]) -> Iterator[list[Member]]:
    """Runs in which no sequence comes twice, since a draft's token needs the state that the one before leaves."""
    run: dict[Any, Member] = {}
    for member in members:
        if member.chunk.sequence in run:
            yield list(run.values())
            run = {}
        run[member.chunk.sequence] = member
    yield list(run.values())


def _put(layer: int, store: StateStore, members: list[Member], states: list[State]) -> None:
    for member, state in zip(members, states, strict=True):
        store.put(member.chunk, layer, state)
