"""The one loop. Prompts, decoding, drafts, sweeps and task scores are all this pass, with different chunks."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from jaxtyping import Array, Float, Int
from numpy.typing import NDArray

from kimi_k3 import model
from kimi_k3.attnres import Stream, TapWeights
from kimi_k3.config import Config
from kimi_k3.hooks import Earlier
from kimi_k3.kernels import Matrix
from kimi_k3.layer import Carry
from kimi_k3.offload.disk.buffers import integers
from kimi_k3.offload.machine.compiling import alone, copied
from kimi_k3.offload.runner import embedding
from kimi_k3.offload.runner.batch import Chunk
from kimi_k3.offload.runner.calls import GroupCall
from kimi_k3.offload.runner.captures import Captures, by_chunk
from kimi_k3.offload.runner.context import Context
from kimi_k3.offload.runner.finite_check import SoFar, first_non_finite
from kimi_k3.offload.runner.groups import Group, grouped
from kimi_k3.offload.runner.layer import run_layer
from kimi_k3.sites import NO_SITES, Sites
from kimi_k3.stages import stage

OnQueued = Callable[[int, dict[Chunk, Captures]], None]


class Pass:
    """Made by `Runner.run`. The work is done as `layers` and then `logits` are iterated."""

    def __init__(self, context: Context, groups: list[Group], first_layer: int, report: Callable[[int], None]) -> None:
        self.groups = groups
        self._context = context
        self._report = report
        self._weights = context.weights
        self._layers = iter(range(first_layer, context.weights.index.layers))
        self._earlier: dict[Group, Earlier] = {}  # of the last layer, for an edit of `final`

    def carry_of(self, group: Group) -> Carry:
        return self._context.activations[group]

    def layers(self, on_queued: OnQueued | None = None) -> Iterator[tuple[int, dict[Chunk, Captures]]]:
        """For each layer, its number and each chunk's captures. They last until the next are asked for.

        Where the device is not waited for, they come once the next layer is queued, so that it has work meanwhile.
        `on_queued` sees them before that, and must not wait for them.
        """
        waiting: deque[tuple[int, dict[Chunk, Captures]]] = deque()
        for layer in self._layers:
            self._report(layer)
            if (captured := self._run_layer(layer)) is None:
                break
            if on_queued:
                on_queued(layer, captured)
            waiting.append((layer, captured))
            yield from _hand_over(waiting, but=int(self._context.check.deferred))
        yield from _hand_over(waiting, but=0)

    def join(self, chunks: list[Chunk], layer: int, entering: Callable[[Chunk], Captures]) -> None:
        """Between two layers, add chunks that go on from another's activations."""
        groups = list(grouped(chunks, self._weights.settings.group_rows))
        embedding.restore(groups, self._context.activations, layer, entering)
        self.groups += groups

    def logits(self) -> Iterator[tuple[Chunk, int, NDArray[np.float32]]]:
        """For each slice of the vocabulary and each chunk: the slice's first token, and the chunk's `logit_rows`.

        They are on the host. Any layers that are left are run first.
        """
        for group, first_token, logits in self.logits_by_group():
            [on_host] = self._weights.settings.fetch([logits])
            for member in group.wanting_logits():
                yield member.chunk, first_token, on_host[member.start :][: member.chunk.logit_rows]

    def logits_by_group(self) -> Iterator[tuple[Group, int, Float[Array, "rows tokens"]]]:
        """Likewise on the device, with each member's `logit_rows` from its `start` on."""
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
                    so_far = check.so_far(weights.config.layers, group)
                    logits, first = alone(checked_unembed, group.weights(block), hidden, so_far)
                    check.note(group, first)
                    if not weights.settings.runs_ahead:
                        check.end_block()
                    yield group, first_token, logits
                check.end_block()

    def _run_layer(self, layer: int) -> dict[Chunk, Captures] | None:
        """None if every sequence has been dropped."""
        every_call = (self._context.make_call(layer, group, self._context.check) for group in self.groups)
        calls = [call for call in every_call if call.live]
        if not (calls or self._context.data_parallel):
            return None
        run_layer(layer, calls, self._context)
        captured: dict[Chunk, Captures] = {}
        for call in calls:
            carry = self.carry_of(call.group)
            self._look_ahead(call, carry.stream)
            if call.edits("final"):
                self._earlier[call.group] = call.earlier
            if call.group.captures:
                call.visit().values |= self._at_hand(call, carry)
            captured |= by_chunk(call, lambda visit: visit.values, self._weights.settings.fetch)
        return captured

    def _at_hand(self, call: GroupCall, carry: Carry) -> dict[str, Any]:
        """The next layer overwrites the stream, so captures that are to outlast it are copies."""
        parts = {"block_sum": carry.stream.total, "block_bank": carry.stream.bank}
        of_stream = {site: array for site, array in parts.items() if call.touches(site)}
        return (copied(of_stream) if self._context.check.deferred else of_stream) | {"mlp_in": carry.mlp_in}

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
                call = GroupCall(config.layers - 1, group, self._context.check, earlier=self._earlier.pop(group, None))
                inputs.append(call(final, config, group.weights(block), stream, _logit_rows(group)))
                activations.put(group, Carry(activations[group].stream))  # `mlp_in` makes room for the result
        return inputs


def _hand_over(waiting: deque[Any], but: int) -> Iterator[tuple[int, dict[Chunk, Captures]]]:
    while len(waiting) > but:
        layer, captured = waiting.popleft()
        yield layer, captured
        while captured:  # or a caller's reference would keep the next layer from reusing the memory
            captured.popitem()[1].clear()


@stage()
def checked_unembed(
    head: Matrix, hidden: Array, so_far: SoFar
) -> tuple[Float[Array, "rows tokens"], Int[Array, "rows"]]:
    logits = model.unembed(head, hidden)
    return logits, first_non_finite(so_far, logits)


@stage(sites=["final"])
def final(
    config: Config, weights: TapWeights, stream: Stream, rows: Int[Array, "rows"], sites: Sites = NO_SITES
) -> Float[Array, "rows width"]:
    """Those rows of the head's input. One past the end is zeros, which cost the CPU's kernels nothing."""
    return model.final(config, weights, stream, sites).at[rows].get(mode="fill", fill_value=0)


def _logit_rows(group: Group) -> Int[Array, "rows"]:
    """The rows that need logits, each chunk's moved to its top. The others lie past the end."""
    rows = np.full(group.rows, group.rows, np.int32)
    for member in group.wanting_logits():
        count, stop = member.chunk.logit_rows, member.tokens.stop
        rows[member.start : member.start + count] = range(stop - count, stop)
    return group.on_device(rows)
