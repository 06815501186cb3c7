"""What a user's function makes of fixed inputs, in a few numbers that hardly change with the version of JAX.

Stored work has these numbers, so the inputs may not change. NumPy keeps the draws of `RandomState` for good.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from numpy.typing import NDArray

from kimi_k3.compat import run_jaxpr
from kimi_k3.config import Config
from kimi_k3.sites import At
from kimi_k3.symbolic.staged import MOST_POSITIONS, Staged
from kimi_k3.traced import SiteFunction, Traced

ROWS = 256  # for a function, shared out among its layers
LEAST_ROWS = 8  # for a layer
MOST_ELEMENTS = 2**19  # at a time, unless one row has more; no memory plan counts them
SCALES = (0.01, 1.0, 30.0)  # of a site's values: small ones show what is added, and large ones a threshold
TOLERANCE = 1e-4  # of a result's norm
NOT_FINITE = {"nan": 101.0, "posinf": 102.0, "neginf": -102.0}  # beyond the arcsinh of any float32

Sketch = list[float]  # of a result: its norm, and two projections


def probe_policy(config: Config, program: Staged, numbers: Sequence[float]) -> list[Sketch]:
    """`program` is for one token, and `numbers` are those that it names."""
    draws = _Draws(len(config.moe_layers), config.moe.experts, numbers)

    @jax.jit
    def route(constants: Sequence[Array], layer: Array, *rows: Array) -> Any:
        return _each_row(lambda *row: run_jaxpr(program.jaxpr, constants, *row[:-2], layer, *row[-2:]), rows)

    sketches = []
    for layer in config.moe_layers:
        affinity = draws.uniform(config.moe.experts)
        selection = affinity + draws.uniform(config.moe.experts) / 4
        inputs = [4 * draws.uniform(*outline.shape[1:]) - 2 for outline in program.arguments[2:-3]]
        rows = affinity, selection, *inputs, draws.integers(), draws.integers()
        ids, weights = jax.device_get(route(program.constants, np.int32(layer), *rows))
        # By expert, so that two near ties inside a route may change places.
        by_expert = np.zeros(affinity.shape)
        np.add.at(by_expert, (np.arange(draws.rows)[:, None], ids[:, 0] % config.moe.experts), weights[:, 0])
        sketches += [_sketch(by_expert), _sketch(ids[:, 0, 0])]
    return sketches


def probe_site_function(config: Config, function: SiteFunction, numbers: Sequence[float]) -> list[Sketch]:
    """Likewise for an edit or a reduction."""
    token = function.token
    row_size = max(token.size, *(traced.program.result.size for traced in function.traced(1)))
    draws = _Draws(len(function.layers), row_size, numbers)

    @jax.jit
    def apply(traced: Traced, layer: Array, *rows: Array) -> Array:
        def of_row(value: Array, positions: Array, tokens: Array, *read: Array) -> Array:
            return traced(value, At(layer, positions, tokens), None, dict(zip(traced.reads, read, strict=True)))

        return _each_row(of_row, rows)

    def drawn(like: jax.ShapeDtypeStruct, scale: float) -> NDArray[Any]:
        uniform = draws.uniform(*like.shape)
        return (uniform * config.moe.experts if like.dtype == np.int32 else scale * (4 * uniform - 2)).astype(
            like.dtype
        )

    sketches = []
    for layer, traced in zip(function.layers, function.traced(1), strict=True):
        for scale in SCALES:
            rows = drawn(token, scale), draws.integers(), draws.integers()
            read = [drawn(like, scale) for like in function.reads.values()]
            sketches.append(_sketch(apply(traced, np.int32(layer), *rows, *read)))
    return sketches


def probe_weight_function(function: Traced) -> Sketch:
    """Likewise for an edit of weights. A tile of draws is repeated, and only some of the result is sketched."""
    [given] = function.arguments
    tile = (0.08 * np.random.RandomState(0).random_sample(MOST_ELEMENTS + 1) - 0.04).astype(np.float32)
    [result] = jax.jit(lambda traced, tile: traced.run(jnp.resize(tile, given.shape)))(function, tile)
    return _sketch(result.ravel()[:: 1 + result.size // MOST_ELEMENTS])


def are_close(first: Sequence[Sketch], second: Sequence[Sketch]) -> bool:
    if len(first) != len(second):
        return False
    pairs = zip(first, second, strict=True)
    return all(np.allclose(one, other, rtol=0, atol=TOLERANCE * one[0]) for one, other in pairs)


class _Draws:
    """Inputs for one layer at a time."""

    def __init__(self, layers: int, row_size: int, numbers: Sequence[float]) -> None:
        share = max(LEAST_ROWS, ROWS // max(1, layers))
        self.rows = min(share, max(1, MOST_ELEMENTS // row_size))
        self._random = np.random.RandomState(0)
        named = [int(number) for number in numbers if number.is_integer() and 0 < number < MOST_POSITIONS]
        self._edges = [0, 1, 2, *(number + step for number in named for step in (-1, 0, 1))]

    def uniform(self, *shape: int) -> NDArray[np.float32]:
        return self._random.random_sample((self.rows, *shape)).astype(np.float32)

    def integers(self) -> NDArray[np.int32]:
        """Positions or tokens. Half are where the program may test them, and the rest are mostly small."""
        edges = self._random.choice(self._edges, self.rows)
        others = 2 ** (14 * self._random.random_sample(self.rows))
        return np.where(self._random.random_sample(self.rows) < 0.5, edges, others).astype(np.int32)


def _each_row(function: Callable[..., Any], rows: Sequence[Array]) -> Any:
    """The function gets arrays of one row."""
    return jax.lax.map(lambda row: function(*(jnp.expand_dims(part, 0) for part in row)), tuple(rows))


def _sketch(result: Any) -> Sketch:
    """The arcsinh keeps one large value from hiding the others."""
    values = np.asarray(result).ravel()
    if np.iscomplexobj(values):
        values = np.concatenate([values.real, values.imag])
    values = np.nan_to_num(np.arcsinh(values.astype(np.float64)), **NOT_FINITE)  # type: ignore[call-overload]
    directions = 2 * np.random.RandomState(1).random_sample((2, len(values))) - 1
    return [float(np.linalg.norm(values)), *(directions @ values).tolist()]
