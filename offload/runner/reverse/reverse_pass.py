"""The reverse pass: from the gradient of whole sequences' logits, down through the layers, to that of any site.

The pass up keeps a few vectors for each token and layer. The pass down reads each layer once more, computes its inside
again from those, and takes the gradient back through each stage in turn. The choice of experts is a constant.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp

from kimi_k3 import model
from kimi_k3.offload.runner.batch import Chunk
from kimi_k3.offload.runner.captures import Captures, by_chunk
from kimi_k3.offload.runner.finite_check import FiniteCheck
from kimi_k3.offload.runner.groups import Group, grouped
from kimi_k3.offload.runner.reverse import pullbacks
from kimi_k3.offload.runner.reverse.attention import pull_attention
from kimi_k3.offload.runner.reverse.feed_forward import pull_feed_forward
from kimi_k3.offload.runner.reverse.logits import PackedLogits
from kimi_k3.offload.runner.reverse.tape import Keeper, KeepingCall, KeptLayer, Tape
from kimi_k3.offload.runner.runner import Runner
from kimi_k3.offload.runner.states import ScratchStates


class Found(NamedTuple):
    """A chunk's sites in one layer."""

    values: Captures
    gradients: Captures


class ReversePass:
    """Call `up`, and then iterate `down`. The chunks' captures are the sites to differentiate."""

    def __init__(self, runner: Runner, chunks: list[Chunk], group_rows: int, keeps_on_gpu: bool) -> None:
        self._runner = runner
        self._weights = runner.weights
        self._config = runner.config
        self._chunks = chunks
        self._group_rows = group_rows
        self._keeper = Keeper(runner.settings, keeps_on_gpu)
        self._lengths = {chunk.sequence: chunk.stop for chunk in chunks}
        self._tapes: list[Tape] = []
        self._logits = PackedLogits(self._keeper)

    def up(self) -> PackedLogits:
        """The caller puts each sequence's gradient in the place of its logits."""
        config, keeper = self._config, self._keeper
        # Only each expert's own output has to be captured on the way up, and so kept.
        chunks = [
            replace(chunk, capture=frozenset(site for site in chunk.capture if site.startswith("expert_out")))
            for chunk in self._chunks
        ]
        kept: dict[Group, list[KeptLayer]] = defaultdict(list)

        def keeping(layer: int, group: Group, check: FiniteCheck) -> KeepingCall:
            kept[group].append(KeptLayer())
            return KeepingCall(layer, group, check, keeper, kept[group][-1])

        states = ScratchStates(config, self._lengths)
        with self._runner.run("The pass up", chunks, states, make_call=keeping, group_rows=self._group_rows) as run:
            for group, _, logits in run.logits_by_group():
                self._logits.add_slice(group, logits)
            for group, going_up in zip(grouped(self._chunks, self._group_rows), run.groups, strict=True):
                self._tapes.append(Tape(config, group, keeper, kept[going_up], run.carry_of(going_up).stream))
        return self._logits

    def down(self, last_layer: int = 0) -> Iterator[tuple[int, dict[Chunk, Found]]]:
        """From the top layer to `last_layer`. `final` comes with the top one, and `embedding` with layer 0."""
        config, weights, runner = self._config, self._weights, self._runner
        with runner.working(), runner.terminal.task("The pass down", config.layers) as report:
            weights.begin_reverse_pass(last_layer)
            self._head()
            for layer in reversed(range(last_layer, config.layers)):
                report(config.layers - 1 - layer)
                with weights.feed_forward(layer) as block:
                    pull_feed_forward(layer, weights, block, self._tapes)
                    self._wait()
                with weights.attention(layer) as block:
                    pull_attention(config, layer, block, self._tapes, self._lengths)
                    self._wait()
                yield layer, {chunk: found for tape in self._tapes for chunk, found in self._end_layer(layer, tape)}
        runner.traffic.passes += 1

    def _wait(self) -> None:
        """The stream's gradient depends on every program so far."""
        self._keeper.wait([tape.gradient for tape in self._tapes])

    def _head(self) -> None:
        config, weights = self._config, self._weights
        sums: list[Any] = [None] * len(self._tapes)
        for number in range(len(weights.index.head_starts)):
            with weights.head(number) as block:
                for n, (tape, of_logits) in enumerate(zip(self._tapes, self._logits.pop_slice(), strict=True)):
                    sums[n] = tape.wait(pullbacks.add_unembedded(sums[n], tape.group.weights(block), of_logits))
        for tape, total in zip(self._tapes, sums, strict=True):
            stream = tape.stream(tape.output, config.layers)
            gradient = total.astype(tape.group.spec.dtype)
            [tape.gradient] = tape.pull(model.final, (config,), (weights.final_weights,), (stream,), gradient).gradients

    def _end_layer(self, layer: int, tape: Tape) -> Iterator[tuple[Chunk, Found]]:
        call = tape.pulling
        whole = call.visit()
        if call.touches("lens"):  # which nothing reads
            lens = call(model.lens, self._config, self._weights.final_weights, tape.stream(tape.output, layer + 1))
            whole.gradients["lens"] = jnp.zeros(lens.shape, jnp.float32)
        if layer == 0:
            whole.values["embedding"] = jnp.asarray(tape.kept.before, jnp.float32)
            whole.gradients["embedding"] = tape.gradient.total.astype(jnp.float32)
        fetch = self._runner.settings.fetch
        gradients = by_chunk(call, lambda visit: visit.gradients, fetch)
        for chunk, values in by_chunk(call, lambda visit: visit.values, fetch).items():
            yield chunk, Found(values, gradients[chunk])
        tape.output = tape.kept.before
        if layer:
            tape.enter(layer - 1)
