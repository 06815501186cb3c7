"""From the head's input to its gradient: logits, the metric and back, for a bounded number of rows at a time."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from numpy.typing import NDArray

from kimi_k3.errors import NotFinite
from kimi_k3.metrics import AgainstTeacher, Metric, TokenMetric
from kimi_k3.model import unembed
from kimi_k3.offload.backends.pools import get_rows, put_rows
from kimi_k3.offload.disk.buffers import integers
from kimi_k3.offload.machine.compiled import compiled
from kimi_k3.offload.machine.compiling import alone
from kimi_k3.offload.memory.footprint import logit_rows
from kimi_k3.offload.paging.source import LayerSource
from kimi_k3.offload.runner.batch import Sequence
from kimi_k3.offload.runner.embedding import copy_rows
from kimi_k3.offload.runner.groups import Group
from kimi_k3.offload.runner.learned import Learned
from kimi_k3.offload.runner.programs import note_program
from kimi_k3.offload.runner.reverse.pullbacks import add, pull
from kimi_k3.offload.runner.reverse.weights import learning
from kimi_k3.traced import Traced, trace

TOKENS_AT_ONCE = 128  # that a `TokenMetric` is mapped over
NOT_FINITE = "The metric or its gradient is NaN or infinite."

Slices = list[Float[Array, "rows tokens"]]  # of the vocabulary


class Scored(NamedTuple):
    """A sequence, and what is made of its logits."""

    sequence: Sequence
    metric: Metric
    targets: NDArray[np.int32]  # for a `TokenMetric`: the token after each position, or -1 where it does not count
    teacher: Sequence | None  # with the same tokens


class Span(NamedTuple):
    """Some positions of a sequence, in a batch's rows."""

    scored: Scored
    positions: range
    first_row: int

    @property
    def rows(self) -> slice:
        return slice(self.first_row, self.first_row + len(self.positions))


class Head:
    """A batch reads the head twice. A metric of a whole prompt has all that prompt's rows in one batch."""

    def __init__(
        self, source: LayerSource, learned: Learned, inputs: Mapping[Group, Float[Array, "rows width"]]
    ) -> None:
        self._source = source
        self._learned = learned
        self._inputs = inputs
        self._wait: Callable[[Any], Any] = (lambda tree: tree) if source.settings.runs_ahead else jax.block_until_ready
        self._traced: dict[Any, Traced] = {}
        self._members = defaultdict(list)
        for group in inputs:
            for member in group.members:
                self._members[member.chunk.sequence].append((group, member))
        self.values: dict[Sequence, float] = defaultdict(float)
        self.gradients: dict[Group, Array] = {}  # of the inputs

    def run(self, scored: list[Scored]) -> None:
        batches = list(_batches(scored, self._source.settings.group_rows))
        self._source.begin_head(times=2 * len(batches))
        for spans in batches:
            rows = logit_rows(spans[-1].rows.stop)
            hidden = self._gathered(spans, rows, lambda one: one.sequence)
            logits, of_teacher = self._unembed(spans, hidden)
            of_hidden = self._pull(spans, hidden, self._gradient(spans, logits, of_teacher))
            for group, rows_there, rows_here in self._places(spans, lambda one: one.sequence):
                self.gradients[group] = copy_rows(
                    self.gradients.get(group), of_hidden, _sources(group.rows, rows_there, rows_here)
                )

    def _places(
        self, spans: list[Span], sequence_of: Callable[[Scored], Any]
    ) -> Iterator[tuple[Group, list[int], list[int]]]:
        """Each group that has some of the spans' tokens, with their rows in it and in the batch."""
        found: dict[Group, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        for scored, positions, first_row in spans:
            for group, member in self._members[sequence_of(scored)]:
                chunk = member.chunk
                if shared := range(max(positions.start, chunk.position), min(positions.stop, chunk.stop)):
                    found[group][0].extend(member.start - chunk.position + position for position in shared)
                    found[group][1].extend(first_row - positions.start + position for position in shared)
        return ((group, *rows) for group, rows in found.items())

    def _gathered(
        self, spans: list[Span], rows: int, sequence_of: Callable[[Scored], Any]
    ) -> Float[Array, "rows width"]:
        hidden: Any = None
        for group, rows_there, rows_here in self._places(spans, sequence_of):
            hidden = copy_rows(hidden, self._inputs[group], _sources(rows, rows_here, rows_there))
        return hidden

    def _unembed(self, spans: list[Span], hidden: Float[Array, "rows width"]) -> tuple[Slices, Slices]:
        """The logits, and the teacher's if there is one."""
        first = spans[0].scored
        pairs = [(first.sequence.spec, hidden)]
        if first.teacher:
            pairs.append((first.teacher.spec, self._gathered(spans, len(hidden), lambda one: one.teacher)))
        logits: tuple[Slices, Slices] = [], []
        for number in range(len(self._source.index.head_starts)):
            with self._source.head(number) as block:
                for (spec, x), slices in zip(pairs, logits, strict=False):
                    slices.append(self._wait(alone(unembed, block.weights(spec.backend.kernels, spec.changes), x)))
        return logits

    def _pull(self, spans: list[Span], hidden: Float[Array, "rows width"], of_logits: Slices) -> Array:
        spec, total = spans[0].scored.sequence.spec, None
        for number in range(len(of_logits)):
            with self._source.head(number) as block:
                with learning(self._learned, block, [spec]):
                    constants = (block.weights(spec.backend.kernels, spec.changes),)
                    pulled = pull(self._learned, unembed, (), constants, (hidden,), of_logits.pop(0))
                total = pulled.gradients[0] if total is None else add(total, *pulled.gradients)
                self._wait((total, self._learned.sums))
        assert total is not None
        return total

    def _gradient(self, spans: list[Span], logits: Slices, of_teacher: Slices) -> Slices:
        """The logits' place is taken by their gradient. Those of padding are zeros, as its gradient must be."""
        metric = spans[0].scored.metric
        if isinstance(metric, TokenMetric):
            return self._by_token(metric, spans, logits, of_teacher)
        for span in spans:
            start, count = integers(span.first_row), len(span.positions)
            traced = _trace_whole(span.scored.metric, count, sum(array.shape[1] for array in logits))
            value, is_finite, gradient = run_whole(
                traced, [get_rows(array, start, count) for array in logits], np.float32(1)
            )
            if not is_finite:
                raise NotFinite(NOT_FINITE)
            self.values[span.scored.sequence] += float(value)
            logits[:] = [put_rows(array, piece, start) for array, piece in zip(logits, gradient, strict=True)]
        return logits

    def _by_token(self, metric: TokenMetric, spans: list[Span], logits: Slices, of_teacher: Slices) -> Slices:
        if metric not in self._traced:
            self._traced[metric] = trace_token_metric(metric, sum(array.shape[1] for array in logits))
            note_program(self._traced[metric].program)
        targets, positions = np.full((2, len(logits[0])), -1, np.int32)
        for span in spans:
            targets[span.rows] = span.scored.targets[span.positions]
            positions[span.rows] = span.positions
        values, is_finite, gradient = run_by_token(self._traced[metric], logits, of_teacher, targets, positions)
        if not is_finite:
            raise NotFinite(NOT_FINITE)
        for span in spans:
            self.values[span.scored.sequence] += float(np.asarray(values)[span.rows].sum(dtype=np.float64))
        return gradient


def _batches(scored: list[Scored], most_rows: int) -> Iterator[list[Span]]:
    """The spans of a batch have one head, and one `TokenMetric` or none."""
    spans: list[Span] = []
    last_kind = None
    for one in scored:
        by_token, length = isinstance(one.metric, TokenMetric), len(one.targets)
        kind = one.sequence.spec.changes, by_token and one.metric
        step = most_rows if by_token else length
        for positions in (range(start, min(start + step, length)) for start in range(0, length, step)):
            if spans and (kind != last_kind or spans[-1].rows.stop + len(positions) > most_rows):
                yield spans
                spans = []
            spans.append(Span(one, positions, spans[-1].rows.stop if spans else 0))
            last_kind = kind
    yield spans


def _sources(rows: int, targets: list[int], sources: list[int]) -> NDArray[np.int32]:
    """For `copy_rows`."""
    places = np.full(rows, -1, np.int32)
    places[targets] = sources
    return places


def _with_gradient(function: Callable[..., Any]) -> Callable[..., tuple[Array, Array]]:
    def value_and_grad(one: Array, logits: Array, *others: Array) -> tuple[Array, Array]:
        """With a constant in the place of `one`, XLA would take minutes to fold a gradient that is constant."""
        value, back = jax.vjp(lambda given: function(given, *others), logits)
        return value, back(one.astype(value.dtype))[0]

    return value_and_grad


def _trace_whole(metric: Any, tokens: int, vocabulary: int) -> Traced:
    """As one program. Run eagerly, a metric would leave one for each operation and each length of prompt."""
    outlines = (jax.ShapeDtypeStruct(shape, np.float32) for shape in ((), (tokens, vocabulary)))
    traced = trace(_with_gradient(metric), *outlines)
    note_program(traced.program)
    return traced


def token_outlines(metric: TokenMetric, vocabulary: int) -> list[jax.ShapeDtypeStruct]:
    """Of its function's arguments."""
    logits, integer = jax.ShapeDtypeStruct((vocabulary,), np.float32), jax.ShapeDtypeStruct((), np.int32)
    return [logits, integer, integer, *[logits] * isinstance(metric, AgainstTeacher)]


def trace_token_metric(metric: TokenMetric, vocabulary: int) -> Traced:
    one = jax.ShapeDtypeStruct((), np.float32)
    return trace(_with_gradient(metric.function), one, *token_outlines(metric, vocabulary))


@compiled()
def run_whole(traced: Traced, logits: Slices, one: Array) -> tuple[Array, Array, Slices]:
    whole, into_slices = jax.vjp(jnp.hstack, logits)
    value, gradient = traced.run(one, whole)
    return value, jnp.isfinite(value) & jnp.isfinite(gradient).all(), into_slices(gradient)[0]


@compiled(donate_argnames="logits")
def run_by_token(
    traced: Traced, logits: Slices, of_teacher: Slices, targets: Int[Array, "rows"], positions: Int[Array, "rows"]
) -> tuple[Float[Array, "rows"], Array, Slices]:
    """Each row's value, whether all is finite, and the gradient."""

    def of_token(token: tuple[Slices, Slices, Array, Array]) -> tuple[Array, Array, Slices]:
        slices, teachers, target, position = token
        whole, into_slices = jax.vjp(jnp.hstack, slices)
        counts = target >= 0
        others = [jnp.hstack(teachers)] if teachers else []
        found = traced.run(counts.astype(jnp.float32), whole, jnp.maximum(target, 0), position, *others)
        value, gradient = (jnp.where(counts, array, 0) for array in found)
        return value, jnp.isfinite(value) & jnp.isfinite(gradient).all(), into_slices(gradient)[0]

    tokens = logits, of_teacher, targets, positions
    values, is_finite, gradient = jax.lax.map(of_token, tokens, batch_size=min(len(targets), TOKENS_AT_ONCE))
    return values, is_finite.all(), gradient
