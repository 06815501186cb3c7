"""The one loop. Prompts, decoding, drafts, sweeps and task scores are all this pass, with different chunks."""

from collections.abc import Callable, Iterator

from jaxtyping import Array, Float, Int

from kimi_k3 import model
from kimi_k3.attnres import Stream, TapWeights
from kimi_k3.config import Config
from kimi_k3.layer import Carry
from kimi_k3.offload.backends.pools import get_rows
from kimi_k3.offload.disk.buffers import integers
from kimi_k3.offload.runner import embedding
from kimi_k3.offload.runner.batch import Chunk
from kimi_k3.offload.runner.calls import GroupCall
from kimi_k3.offload.runner.captures import Captures, capture
from kimi_k3.offload.runner.compiling import alone
from kimi_k3.offload.runner.context import Context
from kimi_k3.offload.runner.groups import Group, grouped
from kimi_k3.offload.runner.layer import run_layer
from kimi_k3.sites import NO_SITES, Sites
from kimi_k3.stages import stage


class Pass:
    """Made by `Runner.run`. The work is done as `layers` and then `logits` are iterated."""

    def __init__(self, context: Context, groups: list[Group], first_layer: int, report: Callable[[int], None]) -> None:
        self.groups = groups
        self._context = context
        self._report = report
        self._weights = context.weights
        self._layers = iter(range(first_layer, context.weights.config.layers))

    def carry_of(self, group: Group) -> Carry:
        return self._context.activations[group]

    def layers(self) -> Iterator[tuple[int, dict[Chunk, Captures]]]:
        """After each layer, its number and each chunk's captures. The next layer reuses their arrays."""
        for layer in self._layers:
            self._report(layer)
            captured = self._run_layer(layer)
            if captured is None:
                return
            yield layer, captured
            while captured:
                captured.popitem()[1].clear()

    def join(self, chunks: list[Chunk], layer: int, entering: Callable[[Chunk], Captures]) -> None:
        """Between two layers, add chunks that go on from another's activations."""
        groups = list(grouped(chunks))
        embedding.restore(groups, self._context.activations, layer, entering)
        self.groups += groups

    def logits(self) -> Iterator[tuple[Chunk, int, Float[Array, "rows tokens"]]]:
        """For each slice of the vocabulary and each chunk: the slice's first token, and the chunk's `logit_rows`.

        Padding rows follow those. Any layers that are left are run first.
        """
        for group, first_token, logits in self.logits_by_group():
            for member in group.wanting_logits():
                rows = get_rows(logits, integers(member.start), member.rows) if group.members[1:] else logits
                yield member.chunk, first_token, rows

    def logits_by_group(self) -> Iterator[tuple[Group, int, Float[Array, "rows tokens"]]]:
        """Likewise, with each member's `logit_rows` from its `start` on."""
        for _ in self.layers():
            pass
        check, weights = self._context.check, self._weights
        groups = [group for group in self.groups if group.wanting_logits()]
        if not groups:
            if any(len(group.live()) < len(group.members) for group in self.groups):
                weights.stop()  # blocks that were read ahead will not be asked for
            return
        inputs = self._head_inputs(groups)
        for number, first_token in enumerate(weights.index.head_starts):
            with weights.head(number) as block:
                for group, hidden in zip(groups, inputs, strict=True):
                    logits = alone(model.unembed, group.weights(block), hidden)
                    check.check(weights.config.layers, group, logits)
                    if not weights.settings.runs_ahead:
                        check.end_block()
                    yield group, first_token, logits
                check.end_block()

    def _run_layer(self, layer: int) -> dict[Chunk, Captures] | None:
        """None if every sequence has been dropped."""
        every_call = (self._context.make_call(layer, group) for group in self.groups)
        calls = [call for call in every_call if call.live]
        if not (calls or self._context.data_parallel):
            return None
        run_layer(layer, calls, self._context)
        captured: dict[Chunk, Captures] = {}
        for call in calls:
            carry = self.carry_of(call.group)
            self._look_ahead(call, carry.stream)
            captured |= {member.chunk: capture(call, member, carry) for member in call.group.live()}
        return captured

    def _look_ahead(self, call: GroupCall, stream: Stream) -> None:
        """Capture the two sites that need the final mix and norm, which come before their turn for this."""
        config = self._weights.config
        if call.touches("lens"):
            call(model.lens, config, self._weights.final_weights, stream)
        if call.layer == config.layers - 1 and call.touches("final"):
            call(final, config, self._weights.final_weights, stream, integers(tuple(range(call.group.rows))))

    def _head_inputs(self, groups: list[Group]) -> list[Float[Array, "rows width"]]:
        config, activations = self._weights.config, self._context.activations
        inputs = []
        with self._weights.final_norm() as block:
            streams = activations.visit(activations[group].stream for group in groups)
            for group, stream in zip(groups, streams, strict=True):
                call = GroupCall(config.layers - 1, group)
                inputs.append(call(final, config, group.weights(block), stream, _logit_rows(group)))
                activations.put(group, Carry(activations[group].stream))  # `mlp_in` makes room for the result
        return inputs


@stage(sites=["final"])
def final(
    config: Config, weights: TapWeights, stream: Stream, rows: Int[Array, "rows"], sites: Sites = NO_SITES
) -> Float[Array, "rows width"]:
    """Those rows of the head's input. One past the end is zeros, which cost the CPU's kernels nothing."""
    return model.final(config, weights, stream, sites).at[rows].get(mode="fill", fill_value=0)


def _logit_rows(group: Group) -> Int[Array, "rows"]:
    """The rows that need logits, each chunk's moved to its top. The others lie past the end."""
    rows = [group.rows] * group.rows
    for member in group.wanting_logits():
        count, stop = member.chunk.logit_rows, member.tokens.stop
        rows[member.start : member.start + count] = range(stop - count, stop)
    return integers(tuple(rows))
