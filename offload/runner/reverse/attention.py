"""Taking gradients back through the first half of a layer, where they pass between a sequence's chunks."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax

from kimi_k3.attention import AttentionWeights, add_attention, after_attention, attend, before_attention
from kimi_k3.attnres import bank_sum, starts_block
from kimi_k3.config import Config
from kimi_k3.mixers import Mixer, State
from kimi_k3.mixers.interface import SITE_NAMES, States
from kimi_k3.offload.paging.forms import LeasedBlock
from kimi_k3.offload.runner.attention import InTurns
from kimi_k3.offload.runner.batch import Chunk, Sequence
from kimi_k3.offload.runner.compiling import alone, copied
from kimi_k3.offload.runner.reverse import pullbacks
from kimi_k3.offload.runner.reverse.tape import Tape
from kimi_k3.offload.runner.states import ScratchStates
from kimi_k3.offload.runner.turns import Turn, Turns
from kimi_k3.segments import Segments
from kimi_k3.sites import NO_SITES, Sites
from kimi_k3.stages import Stage, stage


def pull_attention(
    config: Config, layer: int, block: LeasedBlock, tapes: list[Tape], lengths: Mapping[Sequence, int]
) -> None:
    """Go forward for the state before each chunk. Then its gradient passes from the last chunk to the first.

    The gradient of `mlp_in` has been taken back already, with the layer's second half.
    """
    states = _EarlierStates(ScratchStates(config, lengths))
    config = tapes[0].group.spec.index_k.config_in(config, layer)  # a reverse pass has one spec
    inside = [_UpToHeads(tape).compute(config, layer, tape.group.weights(block), states) for tape in tapes]
    of_states: dict[Sequence, Any] = {}
    for tape in reversed(tapes):
        projected, heads, turns = inside.pop()
        weights = tape.group.weights(block)
        entered = tape.stream(tape.kept.middle, layer + 1)  # the sum is linear, so any value will do
        of_stream, of_heads = tape.pull(add_attention, (), (weights.mixer,), (entered, heads), tape.gradient).gradients

        of_projected = None
        for turn in reversed(turns):
            chunk = turn.parts[0].first  # the only one, if there are states
            state = [states.before(chunk, weights.mixer)] if turn.states is not None else None
            of_state = state and (of_states.pop(chunk.sequence, None) or pullbacks.zeros_like(state))
            constants, inputs = (weights.mixer, turn.segments), (projected, state)
            pulled = tape.pull(attend_to, (config,), constants, inputs, (of_heads, of_state), turn.members)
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


class _UpToHeads(InTurns):
    """The `call` that computes the half again for what passes between its stages. It leaves out the last one."""

    def __init__(self, tape: Tape) -> None:
        super().__init__(tape.again)
        self._tape = tape

    def compute(self, config: Config, layer: int, weights: AttentionWeights, states: "_EarlierStates") -> Any:
        """The projections, the heads, and the turns in which they were made."""
        stream = copied(self._tape.stream(self._tape.kept.before, layer))
        turns, taken = Turns(config, self._tape.again, states, spares=None), []

        def noted() -> Iterator[Turn]:
            for turn in turns:
                taken.append(turn._replace(states=turn.states and []))
                yield turn

        self.run(config, weights, stream, noted(), turns)
        return *self._tape.wait((self._projected, self._filled)), taken

    def __call__(self, function: Stage, *arguments: Any) -> Any:
        if function is after_attention:
            _, _, stream, self._filled = arguments
            return stream, None
        if function is attend:
            self._projected = arguments[2]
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
