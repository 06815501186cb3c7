"""The reverse pass: from a metric of whole sequences' logits, down through the layers, to sites and to learned arrays.

The pass up keeps two vectors for each token and layer, in host memory. The pass down reads each layer once more,
computes its inside again from those, and takes the gradient back through each stage in turn. The choice of experts is a
constant.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp

from kimi_k3 import model
from kimi_k3.offload.runner.batch import Chunk, Sequence
from kimi_k3.offload.runner.calls import GroupCall
from kimi_k3.offload.runner.captures import Captures, by_chunk
from kimi_k3.offload.runner.finite_check import FiniteCheck
from kimi_k3.offload.runner.groups import Group, grouped
from kimi_k3.offload.runner.learned import Learned
from kimi_k3.offload.runner.reverse.attention import AttentionHalf
from kimi_k3.offload.runner.reverse.feed_forward import FeedForwardHalf
from kimi_k3.offload.runner.reverse.head import Head, Scored
from kimi_k3.offload.runner.reverse.keeper import Keeper
from kimi_k3.offload.runner.reverse.tape import BY_CHOICE, KeepingCall, Tape
from kimi_k3.offload.runner.reverse.weights import learning
from kimi_k3.offload.runner.runner import Runner
from kimi_k3.offload.runner.states import ScratchStates


class Found(NamedTuple):
    """A chunk's sites in one layer."""

    values: Captures
    gradients: Captures


class ReversePass:
    """Call `up`, and then iterate `down`. The chunks' captures are the sites to differentiate."""

    def __init__(self, runner: Runner, chunks: list[Chunk], group_rows: int, learned: Learned) -> None:
        self._runner = runner
        self._weights = runner.weights
        self._config = runner.config
        self._chunks = chunks
        self._group_rows = group_rows
        self._learned = learned
        self._keeper = Keeper(runner.settings, runner.tape_buffers)
        self._lengths = {chunk.sequence: chunk.stop for chunk in chunks}
        self._specs = {id(sequence.spec): sequence.spec for sequence in self._lengths}.values()
        self._tapes: list[Tape] = []

    def up(self, scored: list[Scored], of_teachers: list[Chunk]) -> dict[Sequence, float]:
        """Through the head and the metrics, and back to the last layer. Returns each sequence's value.

        The teachers' chunks share the pass, and nothing is kept of them.
        """
        config = self._config
        try:
            inputs = self._run_layers(of_teachers)
        finally:
            self._keeper.finish()
        with self._runner.working():
            head = Head(self._weights, self._learned, inputs)
            head.run(scored)
            for tape, going_up in zip(self._tapes, inputs, strict=False):
                stream = tape.stream(tape.output, config.layers)
                gradient = head.gradients.pop(going_up).astype(tape.group.spec.dtype)
                constants = (self._weights.final_weights,)
                [tape.gradient] = tape.pull(model.final, (config,), constants, (stream,), gradient).gradients
        return head.values

    def down(self, last_layer: int = 0) -> Iterator[tuple[int, dict[Chunk, Found]]]:
        """From the top layer to `last_layer`. `final` comes with the top one, and `embedding` with layer 0."""
        config, weights, runner = self._config, self._weights, self._runner
        with runner.working(), runner.terminal.task("The pass down", config.layers) as report:
            weights.begin_reverse_pass(last_layer)
            halves = map(self._look_ahead, reversed(range(last_layer, config.layers)))
            second = next(halves, None)
            for layer in reversed(range(last_layer, config.layers)):
                assert second
                report(config.layers - 1 - layer)
                with weights.attention(layer) as attention:
                    with learning(self._learned, attention, self._specs):
                        first = AttentionHalf(weights, layer, attention, self._tapes, self._lengths)
                        with weights.feed_forward(layer) as block:
                            with learning(self._learned, block, self._specs):
                                second.pull(block, attention, first.carries)
                            self._wait()
                        second = next(halves, None)
                        first.pull()
                    self._wait()
                yield layer, {chunk: found for tape in self._tapes for chunk, found in self._end_layer(layer, tape)}
        runner.traffic.passes += 1

    def _run_layers(self, of_teachers: list[Chunk]) -> dict[Group, Any]:
        """Makes the tapes. Returns each group's input to the head, the teachers' last."""
        config = self._config
        final = f"final@{config.layers - 1}"
        # Only each choice's own values have to be captured on the way up, and so kept.
        chunks = [
            replace(chunk, capture=frozenset({final, *(site for site in chunk.capture if site.startswith(BY_CHOICE))}))
            for chunk in self._chunks
        ]
        chunks += (
            replace(chunk, capture=frozenset({final}), begins_group=not n) for n, chunk in enumerate(of_teachers)
        )
        calls: list[KeepingCall] = []

        def make_call(layer: int, group: Group, check: FiniteCheck) -> GroupCall:
            if group.members[0].chunk.sequence not in self._lengths:
                return GroupCall(layer, group, check)
            calls.append(KeepingCall(layer, group, check, self._keeper))
            return calls[-1]

        kept, inputs = defaultdict(list), dict[Group, Any]()
        states = ScratchStates(config, {chunk.sequence: chunk.stop for chunk in chunks})
        with self._runner.run("The pass up", chunks, states, make_call=make_call, group_rows=self._group_rows) as run:
            for _, captured in run.layers():
                for call in calls:
                    kept[call.group].append(call.end())
                calls.clear()
                finals = (sites["final"].value for sites in captured.values() if "final" in sites)
                inputs |= {value.group: value.array for value in finals}
            self._keeper.finish()
            for group, going_up in zip(grouped(self._chunks, self._group_rows), run.groups, strict=False):
                last = run.carry_of(going_up).stream
                self._tapes.append(Tape(config, group, self._keeper, self._learned, kept.pop(going_up), last))
        return inputs

    def _look_ahead(self, layer: int) -> FeedForwardHalf:
        """While the layer above attends, what was kept of this one starts on its way, and then its experts."""
        for tape in self._tapes if layer < self._config.layers - 1 else ():
            tape.bring(layer)
        return FeedForwardHalf(self._weights, layer, self._tapes, self._lengths)

    def _wait(self) -> None:
        """These depend on every program so far."""
        self._keeper.wait([[tape.gradient for tape in self._tapes], self._learned.sums])

    def _end_layer(self, layer: int, tape: Tape) -> Iterator[tuple[Chunk, Found]]:
        call = tape.pulling
        if call.touches("lens"):  # which nothing reads
            lens = call(model.lens, self._config, self._weights.final_weights, tape.stream(tape.output, layer + 1))
            call.visit().gradients["lens"] = jnp.zeros(lens.shape, jnp.float32)
        if layer == 0 and call.touches("embedding"):
            embedding = tape.kept.before if tape.kept.embedding is None else tape.kept.embedding
            tape.pull(model.embedded, (), (), (tape.stream(embedding, 0),), tape.gradient)
        fetch = self._runner.settings.fetch
        gradients = by_chunk(call, lambda visit: visit.gradients, fetch)
        for chunk, values in by_chunk(call, lambda visit: visit.values, fetch).items():
            yield chunk, Found(values, gradients[chunk])
        tape.output = tape.kept.before
        if layer:
            tape.enter(layer - 1)
