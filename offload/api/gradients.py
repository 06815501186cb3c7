"""Gradients of a metric of the logits: planning the memory, and running prompts up and down in waves."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from kimi_k3.captures import CaptureLike, resolve
from kimi_k3.compat import run_jaxpr
from kimi_k3.edits import require_per_token_gradients
from kimi_k3.errors import K3Error, in_brief
from kimi_k3.offload.api.results import Gradients
from kimi_k3.offload.api.runtime import Runtime
from kimi_k3.offload.disk.sizes import format_size
from kimi_k3.offload.generation.budget import require_positions
from kimi_k3.offload.generation.prompts import Prompt
from kimi_k3.offload.generation.recorders import CaptureRecorder, Recorder
from kimi_k3.offload.generation.stats import Timing
from kimi_k3.offload.machine.compiled import compiled
from kimi_k3.offload.machine.packing import chunk_lengths
from kimi_k3.offload.memory import footprint
from kimi_k3.offload.memory.demand import Demand, pass_demand
from kimi_k3.offload.memory.fit import fit
from kimi_k3.offload.memory.waves import waves
from kimi_k3.offload.runner import batch
from kimi_k3.offload.runner.programs import note_program
from kimi_k3.offload.runner.reverse.logits import Pieces
from kimi_k3.offload.runner.reverse.reverse_pass import Found, ReversePass
from kimi_k3.offload.runner.selection import edit_bytes, selections_for
from kimi_k3.offload.runner.spec import RunSpec
from kimi_k3.sites import Lengths
from kimi_k3.symbolic.inputs import Inputs
from kimi_k3.traced import Traced, trace

Metric = Callable[[Any], Any]  # from a prompt's logits [tokens, vocabulary] to a scalar, in JAX


class Item(NamedTuple):
    prompt: Prompt
    metric: Metric
    recorder: Recorder  # which asks for the sites to differentiate


class Reversal:
    """Making one plans its waves, and so refuses what cannot fit. A wave is as many prompts as the budget holds."""

    def __init__(
        self, runtime: Runtime, spec: RunSpec, items: list[Item], result_bytes: int, apart_layers: int = 0
    ) -> None:
        """The caller holds `result_bytes`. `apart_layers` is the number of layers whose `expert_out` is wanted."""
        config = runtime.config
        self._runtime = runtime
        self._spec = spec
        self._items = items
        self._result_bytes = result_bytes
        apart_layers += spec.edits.sites.count("expert_out")
        apart_bytes = apart_layers * footprint.FLOAT * spec.top_k * config.expert_width
        self._kept_bytes = footprint.kept_bytes(config, spec.top_k) + apart_bytes  # of each row
        for item in items:
            require_positions(config, len(item.prompt.ids))
        numbers, machine = range(len(items)), runtime.machine
        # With its largest groups and all that it keeps on the GPU, if everything then fits in one wave.
        self._keeps_on_gpu = machine.runs_ahead and bool(spec.backend.kernels.flash_attention)
        self._group_rows = machine.group_rows
        if not (self._keeps_on_gpu and fit(self._demand(numbers), machine)):
            self._keeps_on_gpu = False
            self._group_rows = machine.chunk_rows  # since the gradient of attention keeps much for each row
        self.waves = list(waves(numbers, self._demand, machine, refuse=lambda n: partial(self._refusal, n)))

    def run(
        self, wave: range, last_layer: int = 0
    ) -> tuple[list[float], Iterator[tuple[int, int, batch.Chunk, Found]]]:
        """Arrange the wave's plan first.

        Returns each item's value; and as the pass down is iterated: a layer, an item's number, a chunk and its sites.
        """
        runner = self._runtime.runner
        items = {batch.Sequence(self._spec, lengths=_lengths(self._items[number].prompt)): number for number in wave}
        vectors = runner.encode_images([placed for number in wave for placed in self._items[number].prompt.images])
        chunks: list[batch.Chunk] = []
        for sequence, number in items.items():
            prompt, _, recorder = self._items[number]
            images = {placed.start: placed.vectors(vectors) for placed in prompt.images}
            cut = batch.cut(sequence, prompt.ids, 0, runner.settings.chunk_rows, ends=True, images=images)
            chunks += map(recorder.ask, cut)
        reverse = ReversePass(runner, chunks, self._group_rows, self._keeps_on_gpu)
        logits, values = reverse.up(), list[float]()
        for sequence, number in items.items():
            with runner.working():
                logits.replace(sequence, partial(_gradient, self._items[number].metric, values))
        layers = reverse.down(last_layer)
        return values, ((layer, items[c.sequence], c, own) for layer, found in layers for c, own in found.items())

    def _demand(self, wave: range) -> Demand:
        """No stream waits in host memory, since the pass down offloads nothing."""
        runtime, spec = self._runtime, self._spec
        config, machine = runtime.config, runtime.machine
        items = self._items[wave.start : wave.stop]
        lengths = [len(item.prompt.ids) for item in items]
        chunks = [chunk_lengths(length, machine.chunk_rows) for length in lengths]
        packing = spec.backend.packing(machine.chunk_rows, self._group_rows)
        rows = packing.rows_for(chain.from_iterable(chunks))
        capacity = footprint.capacity_for(max(lengths))
        forward = pass_demand(runtime.index, machine, spec.top_k)

        state_bytes = (len(items) + 3) * footprint.growing_bytes(config, capacity)
        state_bytes += 2 * footprint.layer_state_bytes(config, 0) * (1 + sum(len(each) for each in chunks if each[1:]))
        state_bytes += footprint.tower_bytes(config, [placed for item in items for placed in item.prompt.images])
        state_bytes += 3 * sum(item.recorder.held_bytes for item in items)
        row_bytes = 2 * max(item.recorder.row_bytes for item in items) + edit_bytes(config, spec)

        group_rows = max(machine.chunk_rows, min(rows, packing.sizes[-1]))
        keys = max(capacity, group_rows)
        reverse_bytes = footprint.reverse_workspace_bytes(config, group_rows, keys, spec.backend.kernels)
        row_bytes += self._kept_bytes if self._keeps_on_gpu else 0
        reverse_bytes += footprint.decoded_bytes(config) if machine.gpu else 0
        rounding_bytes = max(runtime.standing.weights.block_bytes) // 2 if spec.rounded != runtime.spec.rounded else 0
        return runtime.standing + Demand(
            host_bytes=self._result_bytes,
            result_bytes=0 if self._keeps_on_gpu else rows * self._kept_bytes,
            state_bytes=state_bytes,
            workspace_bytes=max(forward.workspace_bytes, reverse_bytes) + rounding_bytes,
            row_bytes=forward.row_bytes + row_bytes + footprint.reverse_row_bytes(config),
            rows=rows,
            least_rows=rows,
        )

    def _refusal(self, number: int, shortfall: str) -> K3Error:
        tokens = len(self._items[number].prompt.ids)
        return K3Error(
            f"{shortfall} The reverse pass keeps {format_size(self._kept_bytes)} for each of {tokens:,} tokens, and "
            f"{format_size(self._result_bytes)} is set aside for making its results."
        )


def differentiate(
    runtime: Runtime, spec: RunSpec, prompts: list[Prompt], metrics: Sequence[Metric], wrt: CaptureLike
) -> list[Gradients]:
    config, wanted = runtime.config, resolve(runtime.config, wrt)
    if not wanted:
        raise K3Error("wrt names no site. Give a list such as ['embedding', 'expert_weights'].")
    if any(own.site == "expert_ids" for own in wanted):
        raise K3Error("expert_ids are integers, and have no gradient. Ask for expert_weights.")
    if choosing := [own.site for own in wanted if own.site in ("index_scores", "index_ids")]:
        raise K3Error(f"{choosing[0]} has no gradient, since the choice of keys is held fixed. Ask for mla_pattern.")
    if any(own.capture.reduce for own in wanted):
        raise K3Error("A site in wrt may have `positions`, but no `reduce`.")
    runtime.require_suited(spec, list(map(_lengths, prompts)))
    spec.require_per_token(config, Inputs([prompt.ids for prompt in prompts]))
    require_per_token_gradients(config, spec.edits.given, runtime.settings.chunk_rows, spec.top_k, spec.dtype)
    values, gradients = [], []
    lengths = [len(prompt.ids) for prompt in prompts]
    selections = selections_for(config, spec, wanted, lengths, runtime.settings.chunk_rows)
    for length, metric, selection in zip(lengths, metrics, selections, strict=True):
        _check_metric(metric, length, config.vocabulary)
        values.append(CaptureRecorder(selection, length, length))
        gradients.append(CaptureRecorder(selection, length, length))
    items = list(map(Item._make, zip(prompts, metrics, values, strict=True)))
    result_bytes = 2 * sum(recorder.nbytes for recorder in values) + spec.edits.nbytes
    apart_layers = len({site.layer for site in wanted if site.site == "expert_out"})
    with runtime.turn():
        runtime.agree(spec, prompts, wrt=[own.key for own in wanted])
        reversal = Reversal(runtime, spec, items, result_bytes, apart_layers)
        first_plan = reversal.waves[0].plan
        runtime.get_ready(spec, first_plan, first_plan, lengths, 0)
        runtime.runner.traffic.reset()
        results, timing = list[float](), Timing()
        for wave, plan in reversal.waves:
            with timing.loading():
                runtime.runner.arrange(plan)
            with timing.reading():
                own, layers = reversal.run(wave, min(own.layer for own in wanted))
                for layer, number, chunk, found in layers:
                    values[number].add_layer(layer, chunk, found.values)
                    gradients[number].add_layer(layer, chunk, found.gradients)
            results += own
        stats = timing.stats(runtime.runner.traffic)
    variant = runtime.variant(spec)
    return [
        Gradients(p.ids, value, back.results(len(p.ids)), forth.results(len(p.ids)), variant, stats)
        for p, value, back, forth in zip(prompts, results, gradients, values, strict=True)
    ]


def _lengths(prompt: Prompt) -> Lengths:
    return Lengths(len(prompt.ids), len(prompt.ids))


def _gradient(metric: Metric, values: list[float], logits: Pieces) -> Pieces:
    """It adds the metric's value to `values`.

    This is one program. Run eagerly, a metric would leave one for each of its operations, for each length of prompt.
    """
    shape = sum(len(slices[0]) for slices in logits), sum(array.shape[1] for array in logits[0])

    def value_and_grad(logits: Array, one: Array) -> tuple[Array, Array]:
        """With a constant in the place of `one`, XLA would take minutes to fold a gradient that is constant."""
        value, back = jax.vjp(metric, logits)
        return value, back(one.astype(value.dtype))[0]

    traced = trace(value_and_grad, *(jax.ShapeDtypeStruct(size, np.float32) for size in (shape, ())))
    note_program((traced.program, *(len(slices[0]) for slices in logits)))
    value, is_finite, gradient = _run(traced, logits, np.float32(1))
    if not is_finite:
        raise K3Error("The metric or its gradient is NaN or infinite.")
    values.append(float(value))
    return gradient


@compiled()
def _run(traced: Traced, logits: Pieces, one: Array) -> tuple[Array, Array, Pieces]:
    whole, into_pieces = jax.vjp(jnp.block, logits)
    value, gradient = run_jaxpr(traced.program.jaxpr, traced.arrays, whole, one)
    return value, jnp.isfinite(value) & jnp.isfinite(gradient).all(), into_pieces(gradient)[0]


def _check_metric(metric: Metric, tokens: int, vocabulary: int) -> None:
    form = f"The metric must be a JAX function from the logits [{tokens}, {vocabulary}] to a float scalar"
    try:
        result = jax.eval_shape(lambda logits: metric(logits), jax.ShapeDtypeStruct((tokens, vocabulary), np.float32))
    except Exception as error:
        raise K3Error(f"{form}. It raised {in_brief(error)}.") from error
    if not isinstance(result, jax.ShapeDtypeStruct) or result.shape or not jnp.issubdtype(result.dtype, jnp.floating):
        shown = (
            f"{result.dtype} {list(result.shape)}"
            if isinstance(result, jax.ShapeDtypeStruct)
            else type(result).__name__
        )
        raise K3Error(f"{form}. It returns {shown}.")
