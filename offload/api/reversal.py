"""Running prompts up and down in waves, within the memory: what gradients at sites, of arrays and in studies share."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from kimi_k3.edits import require_per_token_gradients
from kimi_k3.errors import K3Error, in_brief
from kimi_k3.metrics import Metric, TokenMetric
from kimi_k3.offload.api.runtime import Runtime
from kimi_k3.offload.disk.sizes import format_size
from kimi_k3.offload.generation.budget import require_positions
from kimi_k3.offload.generation.prompts import Prompt
from kimi_k3.offload.generation.recorders import Recorder
from kimi_k3.offload.machine.packing import chunk_lengths
from kimi_k3.offload.memory import footprint
from kimi_k3.offload.memory.demand import NO_DEMAND, Demand, pass_demand
from kimi_k3.offload.memory.fit import fit
from kimi_k3.offload.memory.plan import CHOICES_FOR_ALL, plan_long_steps
from kimi_k3.offload.memory.waves import Wave, waves
from kimi_k3.offload.runner import batch
from kimi_k3.offload.runner.demands import changing_bytes, policy_bytes
from kimi_k3.offload.runner.learned import Learned
from kimi_k3.offload.runner.reverse.head import Scored, token_outlines
from kimi_k3.offload.runner.reverse.reverse_pass import Found, ReversePass
from kimi_k3.offload.runner.selection import edit_bytes, site_bytes
from kimi_k3.offload.runner.spec import RunSpec
from kimi_k3.sites import Lengths
from kimi_k3.symbolic.inputs import Inputs

# Of a layer's weights that a function has made: beside them, their gradient's sum and the term that is added to it.
MAPPED_COPIES = 3


class Item(NamedTuple):
    prompt: Prompt
    spec: RunSpec
    metric: Metric
    recorder: Recorder = Recorder()  # which asks for the sites to differentiate
    targets: NDArray[np.int32] | None = None  # for a `TokenMetric`, if not the next tokens; -1 does not count

    @property
    def lengths(self) -> Lengths:
        return Lengths(len(self.prompt.ids), len(self.prompt.ids))

    def next_tokens(self) -> NDArray[np.int32]:
        """An image's tokens are not predicted."""
        if self.targets is not None:
            return self.targets
        ids = np.append(self.prompt.ids, np.int32(-1))
        for placed in self.prompt.images:
            ids[max(0, placed.start) : placed.stop] = -1
        return ids[1:]


class Reversal:
    """Making one plans its waves, and so refuses what cannot fit. A wave is as many prompts as the budget holds."""

    def __init__(
        self,
        runtime: Runtime,
        items: list[Item],
        beside: Demand = NO_DEMAND,
        by_choice: Sequence[str] = (),
        teacher: RunSpec | None = None,
        wave_tokens: int | None = None,
    ) -> None:
        """The caller holds `beside`.

        `by_choice` has `expert_hidden` and `expert_out` once for each layer that wants it. With `wave_tokens`, no wave
        of several items has more.
        """
        config = runtime.config
        self._runtime = runtime
        self._items = items
        self._teacher = teacher
        self._parts = list(_within(items, wave_tokens))
        self._specs = specs = list({id(item.spec): item.spec for item in items}.values())
        self._beside = beside + runtime.demand_of([*specs, *filter(None, [teacher])])
        self.kept_bytes = max(_kept_bytes(runtime, spec, by_choice) for spec in specs)  # of each row
        for item in items:
            require_positions(config, len(item.prompt.ids))
        machine = runtime.machine
        self._group_rows = machine.chunk_rows  # since the gradient of attention keeps much for each row
        self.waves = self._waves()
        if machine.runs_ahead and specs[0].backend.kernels.flash_attention:
            self._group_rows = machine.group_rows  # the largest groups, unless they cost a wave
            if all(fit(self._demand(wave.items), machine, plan_long_steps) for wave in self.waves):
                self.waves = self._waves()
            else:
                self._group_rows = machine.chunk_rows

    @property
    def is_cut_by_memory(self) -> bool:
        return len(self.waves) > len(self._parts)

    def get_ready(self) -> None:
        first_plan, lengths = self.waves[0].plan, [len(item.prompt.ids) for item in self._items]
        self._runtime.get_ready(self._items[0].spec, first_plan, first_plan, lengths, 0)

    def arrange(self, wave: Wave) -> None:
        self._runtime.runner.arrange(wave.plan, is_for_reverse=True)

    def run(
        self, wave: range, last_layer: int = 0, learned: Learned | None = None
    ) -> tuple[list[float], Iterator[tuple[int, int, batch.Chunk, Found]]]:
        """Arrange the wave's plan first.

        Returns each item's value; and as the pass down is iterated: a layer, an item's number, a chunk and its sites.
        """
        runner = self._runtime.runner
        vectors = runner.encode_images([placed for number in wave for placed in self._items[number].prompt.images])

        def cut(item: Item, sequence: batch.Sequence) -> Iterator[batch.Chunk]:
            images = {placed.start: placed.vectors(vectors) for placed in item.prompt.images}
            ids, rows = item.prompt.ids, runner.settings.chunk_rows
            return batch.cut(sequence, ids, 0, rows, logits_from=len(ids), ends=True, images=images)

        scored, chunks, of_teachers = [], list[batch.Chunk](), list[batch.Chunk]()
        for item in (self._items[number] for number in wave):
            sequence = batch.Sequence(item.spec, lengths=item.lengths)
            teacher = batch.Sequence(self._teacher, lengths=item.lengths) if self._teacher else None
            scored.append(Scored(sequence, item.metric, item.next_tokens(), teacher))
            chunks += map(item.recorder.ask, cut(item, sequence))
            of_teachers += cut(item, teacher) if teacher else ()
        reverse = ReversePass(runner, chunks, self._group_rows, learned or Learned())
        values = reverse.up(scored, of_teachers)
        numbers = {one.sequence: number for one, number in zip(scored, wave, strict=True)}
        layers = reverse.down(last_layer)
        found = (
            (layer, numbers[chunk.sequence], chunk, sites) for layer, each in layers for chunk, sites in each.items()
        )
        return [values[sequence] for sequence in numbers], found

    def _waves(self) -> list[Wave]:
        machine = self._runtime.machine
        each = (
            waves(part, self._demand, machine, plan_long_steps, lambda n: partial(self._refusal, n))
            for part in self._parts
        )
        return list(chain.from_iterable(each))

    def _demand(self, wave: range) -> Demand:
        """No stream waits in host memory, since the pass down offloads nothing."""
        runtime, items = self._runtime, self._items[wave.start : wave.stop]
        config, machine, spec = runtime.config, runtime.machine, items[0].spec
        lengths = [len(item.prompt.ids) for item in items]
        chunks = [chunk_lengths(length, machine.chunk_rows) for length in lengths]
        packing = spec.backend.packing(machine.chunk_rows, self._group_rows)
        if len({item.spec.changes for item in items}) > 1:  # each is then a group of its own
            rows = sum(map(packing.rows_for, chunks))
        else:
            rows = packing.rows_for(chain.from_iterable(chunks))
        capacity, top_k = footprint.capacity_for(max(lengths)), max(one.top_k for one in self._specs)

        state_bytes = (len(items) + 3) * footprint.growing_bytes(config, capacity)
        state_bytes += 2 * footprint.layer_state_bytes(config, 0) * (1 + sum(len(each) for each in chunks if each[1:]))
        state_bytes += footprint.tower_bytes(config, [placed for item in items for placed in item.prompt.images])
        state_bytes += 3 * sum(item.recorder.held_bytes for item in items)

        itemsize = spec.dtype.itemsize if machine.runs_ahead else footprint.FLOAT
        row_bytes = footprint.row_bytes(config, top_k, machine.ranks, itemsize) + footprint.reverse_row_bytes(
            config, itemsize
        )
        row_bytes += 2 * max(item.recorder.row_bytes for item in items) + 2 * max(
            edit_bytes(config, one) for one in self._specs
        )
        row_bytes += 2 * max(policy_bytes(runtime.index, one) for one in self._specs) // max(1, len(config.moe_layers))
        if self._teacher:  # whose rows have gone when the pass down begins, so they may take its place
            of_teacher = footprint.row_bytes(config, self._teacher.top_k, machine.ranks, itemsize)
            row_bytes += max(footprint.FLOAT * config.width, of_teacher - footprint.reverse_row_bytes(config, itemsize))

        is_wide = (
            machine.runs_ahead and machine.ranks == 1 and sum(lengths) * top_k >= CHOICES_FOR_ALL * config.moe.experts
        )
        group_rows = max(machine.chunk_rows, min(rows, packing.sizes[-1]))
        return (runtime.standing + self._beside) + Demand(
            result_bytes=rows * self.kept_bytes,
            state_bytes=state_bytes,
            workspace_bytes=self._workspace_bytes(items, group_rows, max(capacity, group_rows)),
            row_bytes=row_bytes,
            rows=rows,
            least_rows=rows,
            early_copies=config.moe.experts * is_wide,
        )

    def _workspace_bytes(self, items: list[Item], group_rows: int, keys: int) -> int:
        """Of the largest stage, or of a batch of logits; and of a block, since a layer's two are held together."""
        runtime, spec = self._runtime, items[0].spec
        config, machine = runtime.config, runtime.machine
        whole = max((len(item.prompt.ids) for item in items if not isinstance(item.metric, TokenMetric)), default=0)
        batch_rows = max(whole, min(machine.group_rows, sum(len(item.prompt.ids) for item in items)))
        copies = 2 if whole else 3 + 2 * bool(self._teacher)
        of_logits = footprint.FLOAT * config.vocabulary * (copies * footprint.logit_rows(batch_rows) + 4 * whole)
        of_stages = footprint.reverse_workspace_bytes(config, group_rows, keys, spec.backend.kernels)
        of_weights = MAPPED_COPIES * changing_bytes(runtime.index, self._specs, spec.rounded != runtime.spec.rounded)
        if machine.gpu:
            of_weights += footprint.decoded_bytes(config) + max(runtime.standing.weights.block_bytes)
        return max(pass_demand(runtime.index, machine, spec.top_k).workspace_bytes, of_stages, of_logits) + of_weights

    def _refusal(self, number: int, shortfall: str) -> K3Error:
        tokens = len(self._items[number].prompt.ids)
        return K3Error(
            f"{shortfall} The reverse pass keeps {format_size(self.kept_bytes)} for each of {tokens:,} tokens, and "
            f"{format_size(self._beside.host_bytes + self._beside.state_bytes)} is set aside for making its results."
        )


def _within(items: list[Item], most_tokens: int | None) -> Iterator[range]:
    start = tokens = 0
    for number, item in enumerate(items):
        tokens += len(item.prompt.ids)
        if most_tokens and tokens > most_tokens and number > start:
            yield range(start, number)
            start, tokens = number, len(item.prompt.ids)
    yield range(start, len(items))


def _kept_bytes(runtime: Runtime, spec: RunSpec, by_choice: Sequence[str]) -> int:
    """Edits add the sites that they read, and each choice's own values where they touch those."""
    config = runtime.config
    read = [site for edit in spec.edits.placed for site in edit.function.reads for _ in edit.layers]
    touched = [*by_choice, *spec.edits.sites, *read]
    hidden_layers = touched.count("expert_hidden")
    sites = [
        *read,
        *["expert_hidden"] * 2 * hidden_layers,
        *["expert_out"] * (hidden_layers + touched.count("expert_out")),
    ]
    more = sum(sites.count(site) * site_bytes(config, spec, site) for site in set(sites))
    return footprint.kept_bytes(config, spec.top_k, spec.dtype.itemsize) + more


def require_differentiable(runtime: Runtime, items: list[Item]) -> None:
    """Refuse edits, policies and metrics that do not suit their prompts."""
    config = runtime.config
    for spec in {id(item.spec): item.spec for item in items}.values():
        own = [item for item in items if item.spec is spec]
        runtime.require_suited(spec, [item.lengths for item in own])
        spec.require_per_token(config, Inputs([item.prompt.ids for item in own]))
        require_per_token_gradients(config, spec.edits.given, runtime.settings.chunk_rows, spec.top_k, spec.dtype)
    checked = set()
    for item in items:
        tokens = 0 if isinstance(item.metric, TokenMetric) else len(item.prompt.ids)
        if (id(item.metric), tokens) not in checked:
            checked.add((id(item.metric), tokens))
            _check_metric(item.metric, tokens, config.vocabulary)


def _check_metric(metric: Metric, tokens: int, vocabulary: int) -> None:
    function: Any = metric
    outlines = [jax.ShapeDtypeStruct((tokens, vocabulary), np.float32)]
    form = f"The metric must be a JAX function from the logits [{tokens}, {vocabulary}] to a float scalar"
    if isinstance(metric, TokenMetric):
        function, outlines = metric.function, token_outlines(metric, vocabulary)
        form = (
            f"A TokenMetric takes a JAX function from the logits [{vocabulary}], a target and a position "
            "to a float scalar"
        )
    try:
        result = jax.eval_shape(lambda *arguments: function(*arguments), *outlines)
    except Exception as error:
        raise K3Error(f"{form}. It raised {in_brief(error)}.") from error
    if not isinstance(result, jax.ShapeDtypeStruct):
        raise K3Error(f"{form}. It returns {type(result).__name__}.")
    if result.shape or not jnp.issubdtype(result.dtype, jnp.floating):
        raise K3Error(f"{form}. It returns {result.dtype} {list(result.shape)}.")
