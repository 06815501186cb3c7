"""Taking gradients back through the first half of a layer, where they pass between a sequence's chunks."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax

from kimi_k3.attention import add_attention, after_attention, attend, before_attention
from kimi_k3.attnres import bank_sum, starts_block
from kimi_k3.config import Config
from kimi_k3.layer import Carry
from kimi_k3.mixers import Mixer, State
from kimi_k3.mixers.interface import SITE_NAMES, States
from kimi_k3.offload.machine.compiling import alone, copied
from kimi_k3.offload.paging.forms import LeasedBlock
from kimi_k3.offload.paging.source import LayerSource
from kimi_k3.offload.runner.attention import InTurns
from kimi_k3.offload.runner.batch import Chunk, Sequence
from kimi_k3.offload.runner.reverse import pullbacks
from kimi_k3.offload.runner.reverse.tape import Tape
from kimi_k3.offload.runner.states import ScratchStates
from kimi_k3.offload.runner.turns import Turn, Turns
from kimi_k3.segments import Segments
from kimi_k3.sites import NO_SITES, Sites
from kimi_k3.stages import Stage, stage


class AttentionHalf:
    """Making one computes the half again, for what passes between its stages and for the state before each chunk."""

    def __init__(
        self, source: LayerSource, layer: int, block: LeasedBlock, tapes: list[Tape], lengths: Mapping[Sequence, int]
    ) -> None:
        self._source = source
        self._layer = layer
        self._block = block
        self._states = _EarlierStates(ScratchStates(source.config, lengths))
        self._config = tapes[0].group.spec.index_k.config_in(source.config, layer)  # which all its sequences share
        self._inside = [_Again(tape, self._config, layer, block, self._states) for tape in source.between(tapes)]
        self.carries = [again.carry for again in self._inside]

    def pull(self) -> None:
        """A state's gradient passes from the last chunk to the first. That of `mlp_in` has been taken back already."""
        self.carries = []
        of_states: dict[Sequence, Any] = {}
        for _ in self._source.between(range(len(self._inside))):
            self._pull(self._inside.pop(), of_states)

    def _pull(self, again: "_Again", of_states: dict[Sequence, Any]) -> None:
        config, layer, tape = self._config, self._layer, again.tape
        weights = tape.group.weights(self._block)
        inputs = again.carry.stream, again.heads  # the sum is linear, so any stream will do
        of_stream, of_heads = tape.pull(add_attention, (), (weights.mixer,), inputs, tape.gradient).gradients

        of_projected = None
        for turn in reversed(again.turns):
            chunk = turn.parts[0].first  # the only one, if there are states
            state = [self._states.before(chunk, weights.mixer)] if turn.states is not None else None
            of_state = state and (of_states.pop(chunk.sequence, None) or pullbacks.zeros_like(state))
            constants = weights.mixer, turn.segments
            pulled = tape.pull(
                attend_to, (config,), constants, (again.projected, state), (of_heads, of_state), turn.members
            )
            of_rows, of_state = pulled.gradients
            of_projected = of_rows if of_projected is None else pullbacks.add(of_projected, of_rows)
            tape.wait(of_projected)
            if chunk.position:
                of_states[chunk.sequence] = of_state

        before = tape.stream(tape.kept.before, layer)
        pulled = tape.pull(before_attention, (config,), (weights,), (before,), (of_stream, of_projected))
        [tape.gradient] = tape.wait(pulled.gradients)
        if starts_block(config, layer):
            [tape.gradient] = tape.pull(bank_sum, (config,), (), (before,), tape.gradient).gradients


@stage(sites=SITE_NAMES)
def attend_to(
    config: Config, mixer: Mixer, segments: Segments, projected: Any, states: States, sites: Sites = NO_SITES
) -> Any:
    """`attend`, with its inputs last. Rows outside the segments get no gradient, whatever a kernel has left in them."""
    projected = jax.tree.map(segments.without_padding, projected)
    return attend(config, mixer, projected, segments, states, sites=sites)


class _Again(InTurns):
    """The `call` that computes a group's half again. It notes the projections, the heads, and the turns of `attend`."""

    def __init__(self, tape: Tape, config: Config, layer: int, block: LeasedBlock, states: "_EarlierStates") -> None:
        super().__init__(tape.again)
        self.tape = tape
        self.turns: list[Turn] = []
        turns = Turns(config, tape.again, states, spares=None)

        def noted() -> Iterator[Turn]:
            for turn in turns:
                self.turns.append(turn._replace(states=turn.states and []))
                yield turn

        stream = copied(tape.stream(tape.kept.before, layer))
        carry = tape.wait(self.run(config, tape.group.weights(block), stream, noted(), turns))
        self.carry = Carry(tape.stream(carry.stream.total, layer + 1), carry.mlp_in)

    def __call__(self, function: Stage, *arguments: Any) -> Any:
        if function is attend:
            self.projected = arguments[2]
        if function is after_attention:
            self.heads = arguments[3]
        return super().__call__(function, *arguments)


class _EarlierStates:
    """Wraps a store, and can give the state before each chunk once its whole sequence has passed."""

    def __init__(self, inner: ScratchStates) -> None:
        self._inner = inner
        self._snapshots: dict[Chunk, Any] = {}
        self._last: dict[Sequence, State] = {}

    def take(self, chunk: Chunk, layer: int) -> State:
        state = self._inner.take(chunk, layer)
        self._snapshots[chunk] = copied(state.snapshot())
        return state

    def put(self, chunk: Chunk, layer: int, state: State) -> None:
        self._inner.put(chunk, layer, state)
        self._last[chunk.sequence] = state

    def before(self, chunk: Chunk, mixer: Mixer) -> State:
        snapshot = self._snapshots.pop(chunk)
        return self._last[chunk.sequence].rewound(chunk.position, snapshot, [], alone, mixer.output.kernels)
