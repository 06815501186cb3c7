"""Running `attention_half` for a group, whose sequences take their states from a store and put them back."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

from jaxtyping import Array, Float

from kimi_k3.attention import AttentionWeights, attend
from kimi_k3.attnres import Stream
from kimi_k3.config import Config
from kimi_k3.layer import Carry, attention_half
from kimi_k3.mixers import Mixer
from kimi_k3.offload.runner.calls import GroupCall
from kimi_k3.offload.runner.turns import Turn, Turns
from kimi_k3.stages import Stage


def run_attention(call: GroupCall, config: Config, weights: AttentionWeights, stream: Stream, turns: Turns) -> Carry:
    each: Iterable[Turn] = iter(turns)
    if call.joins:
        first = next(iter(each))
        if len(first.members) == len(call.live):
            carry, states = call(attention_half, config, weights, stream, first.segments, first.states)
            turns.put(first, states)
            return carry
        each = chain([first], each)
    return InTurns(call).run(config, weights, stream, each, turns)


class InTurns:
    """The `call` that runs `attend` once for each turn, which fills in its rows of the heads."""

    def __init__(self, call: GroupCall) -> None:
        self._call = call

    def run(self, config: Config, weights: AttentionWeights, stream: Stream, each: Any, turns: Any) -> Carry:
        """The half only hands its segments and states on to `attend`, so the turns can stand for them."""
        carry, _ = attention_half(self, config, weights, stream, each, turns)
        return carry

    def __call__(self, function: Stage, *arguments: Any) -> Any:
        return self._attend(*arguments) if function is attend else self._call(function, *arguments)

    def _attend(
        self, config: Config, mixer: Mixer, projected: Any, each: Iterable[Turn], turns: Turns
    ) -> tuple[Float[Array, "rows channels"], Turns]:
        heads: Any = None
        for turn in each:
            arguments = config, mixer, projected, turn.segments, turn.states, heads
            heads, states = self._call.run(attend, *arguments, members=turn.members)
            turns.put(turn, states)
        return heads, turns
