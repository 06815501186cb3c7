"""The logits that a pass leaves for sampling. On a GPU they stay there, and only the chosen tokens come back."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from numpy.typing import NDArray

from kimi_k3.fixed_shape import FixedShape
from kimi_k3.offload.disk.buffers import integers
from kimi_k3.offload.machine.backend import DECODING_STACKS
from kimi_k3.offload.machine.compiled import Program, compiled
from kimi_k3.offload.machine.devices import with_float64
from kimi_k3.offload.machine.settings import Settings
from kimi_k3.offload.runner.groups import Group, Member
from kimi_k3.sampling import sample


class Draw(NamedTuple):
    """The random key depends only on the seed and the position, so neither the batch nor a draft changes a draw."""

    seed: Any
    position: Any
    temperature: Any
    top_p: Any


NO_DRAW = Draw(0, 0, 0.0, 1.0)  # no token is drawn for position 0
DRAW_TYPES = Draw(np.uint32, np.uint32, np.float32, np.float32)


class Choices(NamedTuple):
    """For each row of a table."""

    tokens: Any
    logprobs: Any = None  # if a GPU chose them


class Table:
    """The logits after the last token of each of a group's chunks, in slices of the vocabulary."""

    def __init__(self, group: Group, members: list[Member], settings: Settings) -> None:
        self.numbers = [member.start for member in members]  # of each one's row in the table
        self.draws: dict[int, Draw] = {}  # by that number
        self._settings = settings
        self._slices: list[Any] = []
        self._rows = None
        if not group.is_decoding:  # a prompt's logits are large, so only those rows are kept
            rows = [member.start + member.chunk.logit_rows - 1 for member in members]
            padding = next(size for size in DECODING_STACKS if size >= len(rows)) - len(rows)
            self.numbers = list(range(len(rows)))
            self._rows = (*rows, *[0] * padding)

    def add_slice(self, logits: Float[Array, "rows tokens"]) -> None:
        """Of the whole group."""
        if self._rows is None:
            self._slices.append(logits)
        elif self._settings.gpu:
            self._slices.append(_take_rows(logits, integers(self._rows)))
        else:
            self._slices.append(np.asarray(logits)[list(self._rows)])

    @functools.cached_property
    def best(self) -> Choices:
        if self._settings.runs_ahead:
            return _fetched(_best(_shape(self._settings), self._slices), self._settings)
        return Choices(self.on_host.argmax(axis=1))

    @functools.cached_property
    def drawn(self) -> Choices:
        slices = self._slices if self._settings.runs_ahead else [self.on_host]
        return _draw_all(slices, [self.draws.get(row, NO_DRAW) for row in range(len(slices[0]))], self._settings)

    @functools.cached_property
    def on_host(self) -> NDArray[np.float32]:
        return np.concatenate(self._settings.fetch(self._slices), axis=1)


@dataclass(frozen=True)
class Row:
    table: Table
    number: int

    def argmax(self) -> int:
        return int(self.table.best.tokens[self.number])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[np.float32]:
        return np.array(self.table.on_host[self.number], dtype, copy=copy)


Logits = Row | NDArray[np.float32]


def draw(logits: Logits, how: Draw, settings: Settings) -> int:
    if isinstance(logits, Row) and logits.table.draws.get(logits.number) == how:
        return int(logits.table.drawn.tokens[logits.number])
    return int(_draw_all([np.asarray(logits)[None]], [how], settings).tokens[0])


def logprob_of(logits: Logits, token: int, settings: Settings) -> float:
    """Under the model's own distribution, before temperature and top-p. A GPU has it with the token that it chose."""
    if not settings.runs_ahead:
        values = np.asarray(logits)
        peak = values.max()
        return float(values[token] - peak - np.log(np.exp(values - peak).sum()))
    if isinstance(logits, Row):
        choices = logits.table.drawn if logits.number in logits.table.draws else logits.table.best
        if choices.tokens[logits.number] == token:
            return float(choices.logprobs[logits.number])
    scored = _scored(_shape(settings), np.asarray(logits)[None], np.array([token], np.int32))
    return float(_fetched(scored, settings).logprobs[0])


def _shape(settings: Settings) -> FixedShape:
    return FixedShape(1, settings.backend.decoding_copies)


def _draw_all(slices: list[Any], draws: list[Draw], settings: Settings) -> Choices:
    columns = Draw(*map(np.array, zip(*draws, strict=True), DRAW_TYPES))
    with jax.default_device(with_float64(settings.device)):
        drawn = _draw(_shape(settings), any(how.top_p < 1 for how in draws), settings.runs_ahead, slices, columns)
    return _fetched(drawn, settings) if settings.runs_ahead else Choices(*settings.fetch([drawn]))


def _fetched(scored: Int[Array, "2 rows"], settings: Settings) -> Choices:
    [(tokens, bits)] = settings.fetch([scored])
    return Choices(tokens, bits.view(np.float32))


def scored_tokens(shape: FixedShape, logits: Float[Array, "rows vocabulary"], tokens: Array) -> Int[Array, "2 rows"]:
    """The tokens, and the bits of their log-probabilities. One array is one copy to the host."""
    shifted = logits - logits.max(axis=1, keepdims=True)
    totals = shape.map(lambda row: jnp.log(jnp.exp(row).sum(axis=1)), shifted, live=tokens >= 0)
    logprobs = jnp.take_along_axis(shifted, tokens[:, None], axis=1)[:, 0] - totals
    return jnp.stack([tokens.astype(jnp.int32), jax.lax.bitcast_convert_type(logprobs.astype(jnp.float32), jnp.int32)])


_scored = Program(scored_tokens, static_argnames="shape")


@compiled(static_argnames=("shape", "has_nucleus", "is_scored"))
def _draw(shape: FixedShape, has_nucleus: bool, is_scored: bool, slices: list[Array], draws: Draw) -> Array:
    """Without a nucleus nothing is sorted, which mapped rows could not tell for themselves."""

    def one(logits: Float[Array, "1 vocabulary"], how: Draw) -> Int[Array, "1"]:
        key = jax.random.fold_in(jax.random.key(how.seed[0]), how.position[0])
        return sample(logits[0], key, how.temperature[0], how.top_p[0] if has_nucleus else 1.0)[None]

    logits = jnp.concatenate(slices, axis=1)
    tokens = shape.map(one, logits, draws, live=draws.position > 0)
    return scored_tokens(shape, logits, tokens) if is_scored else tokens


@compiled(static_argnames="shape")
def _best(shape: FixedShape, slices: list[Float[Array, "rows tokens"]]) -> Int[Array, "2 rows"]:
    logits = jnp.concatenate(slices, axis=1)
    return scored_tokens(shape, logits, logits.argmax(axis=1))


@compiled()
def _take_rows(logits: Float[Array, "all tokens"], rows: Int[Array, "rows"]) -> Float[Array, "rows tokens"]:
    return logits[rows]
