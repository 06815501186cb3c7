"""Which functions treat each token by itself, and what they get as their layer."""

import json
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from kimi_k3 import Config, Edit, K3Error
from kimi_k3.edits import site_edits, trace_edits
from kimi_k3.sites import At
from kimi_k3.symbolic import per_token
from kimi_k3.symbolic.inputs import Inputs

CONFIG = Config.from_dict(json.loads((Path(__file__).parents[1] / "data/k3-tiny/config.json").read_text()))
WIDTH = CONFIG.width
RNG = np.random.default_rng(0)
VECTOR = RNG.standard_normal(WIDTH).astype(np.float32)
MATRIX = RNG.standard_normal((WIDTH, WIDTH)).astype(np.float32) + 20 * np.eye(WIDTH, dtype=np.float32)
TABLE = RNG.standard_normal((2000, WIDTH)).astype(np.float32)
KEY = jax.random.key(0)


def rows(value):
    return jnp.arange(len(value))[:, None]


def best(value):
    return lax.top_k(value, 3)[1]


def callback(function, value):
    return jax.pure_callback(function, jax.ShapeDtypeStruct(value.shape, value.dtype), value)


def halved_until_small(row):
    return lax.while_loop(lambda x: jnp.abs(x).max() > 1, lambda x: x / 2, row)


@jax.custom_jvp
def straight_through(value):
    return jnp.round(value)


@jax.custom_vjp
def reversed_gradient(value):
    return value


straight_through.defjvp(lambda primals, tangents: (straight_through(*primals), tangents[0]))
reversed_gradient.defvjp(lambda value: (value, None), lambda _, gradient: (-gradient,))

PROVEN = {
    "a vector": lambda v, at: v + 4 * VECTOR,
    "a tiled vector": lambda v, at: (
        v + np.tile(VECTOR, (len(v), 1)) + jnp.tile(VECTOR, (len(v), 1)) * jnp.ones(v.shape)
    ),
    "a norm": lambda v, at: jax.nn.softmax(v) * v / jnp.linalg.norm(v, axis=1, keepdims=True) - v.std(1)[:, None],
    "a median": lambda v, at: v - jnp.median(v, axis=1, keepdims=True) + jnp.quantile(v, 0.9, axis=-1)[:, None],
    "vmap": lambda v, at: jax.vmap(lambda row, position: jnp.roll(row, position) @ MATRIX)(v, at.positions),
    "products": lambda v, at: (MATRIX @ v.T).T + jnp.einsum("tw,tw->t", v, v)[:, None] + jnp.outer(v @ VECTOR, VECTOR),
    "a diagonal": lambda v, at: jnp.diag(v[:, 0]) @ v + jnp.diagonal(v @ v.T)[:, None],
    "flattened": lambda v, at: jnp.tanh(v.ravel()).reshape(v.shape) + jnp.flip(v.reshape(-1, 8), 1).reshape(v.shape),
    "pieces": lambda v, at: jnp.stack(jnp.split(jnp.pad(v, ((0, 0), (2, 0)))[:, :-2], 2, axis=1), -1).reshape(v.shape),
    "columns": lambda v, at: v.at[:, 3].set(0).at[:, 5:9].multiply(2).at[:, np.array([1, 7])].add(v[:, -2:]),
    "sorts": lambda v, at: jnp.sort(v).cumsum(1) + jnp.take_along_axis(v, jnp.argsort(-v), axis=1),
    "indexed by row": lambda v, at: v - v[rows(v), best(v)].sum(1, keepdims=True),
    "set by row": lambda v, at: jnp.zeros_like(v).at[rows(v), best(v)].set(lax.top_k(v, 3)[0]),
    "put along": lambda v, at: jnp.put_along_axis(v, best(v), 0.0, axis=1, inplace=False),
    "flat indices": lambda v, at: v.ravel().at[(rows(v) * WIDTH + best(v)).ravel()].add(1.0).reshape(v.shape),
    "flat indices to read": lambda v, at: v + v.ravel()[rows(v) * WIDTH + at.tokens[:, None] % WIDTH],
    "one hot": lambda v, at: v * jax.nn.one_hot(v.argmax(1), WIDTH) + jnp.isin(at.tokens, np.arange(5))[:, None],
    "a table": lambda v, at: v + jnp.asarray(TABLE)[at.positions - 1] + jnp.take(TABLE, at.tokens, axis=0),
    "a key a token": lambda v, at: (
        v + jax.vmap(lambda p: jax.random.normal(jax.random.fold_in(KEY, p), (WIDTH,)))(at.positions)
    ),
    "one noise": lambda v, at: v + jax.random.normal(jax.random.split(jax.random.PRNGKey(at.layer))[1], (WIDTH,)),
    "map": lambda v, at: lax.map(lambda row: lax.cond(row[0] > 0, jnp.sin, jnp.cos, row), v),
    "map in batches": lambda v, at: lax.map(lambda row: row - row.mean(), v, batch_size=24),
    "a loop over rows": lambda v, at: lax.fori_loop(0, len(v), lambda n, out: out.at[n].set(2 * v[n]), 0 * v),
    "a scan over columns": lambda v, at: lax.scan(lambda total, x: (total + x, total), 0 * v[:, 0], v.T)[1].T,
    "a loop of steps": lambda v, at: lax.while_loop(lambda c: c[0] < 5, lambda c: (c[0] + 1, c[1] @ MATRIX), (0, v))[1],
    "a long loop": lambda v, at: lax.fori_loop(0, 100_000, lambda n, x: 0.9 * x + n, v),
    "a loop for each token": lambda v, at: jax.vmap(halved_until_small)(v),
    "a branch by layer": lambda v, at: lax.cond(at.layer > 1, jnp.sin, jnp.cos, v),
    "calls": lambda v, at: jax.checkpoint(jax.jit(straight_through))(reversed_gradient(jax.nn.gelu(v))),
    "a gradient": lambda v, at: jax.grad(lambda x: jnp.sum(jax.nn.relu(x @ MATRIX) ** 2))(v),
    "a solve": lambda v, at: jnp.linalg.solve(MATRIX, v.T).T + jax.vmap(partial(jnp.linalg.solve, MATRIX))(v),
    "matrices of a token": lambda v, at: v * jnp.linalg.svd(v.reshape(-1, 7, 8), compute_uv=False)[:, :1],
    "a convolution": lambda v, at: jax.vmap(lambda row: jnp.convolve(row, VECTOR[:3], "same"))(v),
    "fft": lambda v, at: jnp.fft.irfft(jnp.fft.rfft(v), WIDTH),
    "bits": lambda v, at: (v.astype(jnp.bfloat16).view(jnp.uint8) & 0xF0).view(jnp.bfloat16).astype(jnp.float32),
    "printing": lambda v, at: jax.debug.print("{}", v.mean()) or v,
    "what is never so": lambda v, at: v * jnp.where(at.positions[0] < 0, 2, 1),
}
PROBED = {
    "a callback": lambda v, at: callback(lambda x: np.sort(x, axis=1), v),
    "a callback with few rows of data": lambda v, at: (
        v * callback(lambda at: np.arange(5, dtype=np.int32)[at], at.tokens)[:, None]
    ),
    "a filter for each token": lambda v, at: jax.vmap(lambda row: jnp.convolve(row, row[:3], "same"))(v),
    "an einsum that one row reorders": lambda v, at: jnp.einsum("tw,wr,rv->tv", v, MATRIX, MATRIX),
}
MIXING = {
    "the last row": lambda v, at: v.at[-1].add(5.0),
    "a middle row": lambda v, at: v.at[37].add(5.0),
    "a row past a chunk": lambda v, at: v.at[200].add(5.0),
    "rows past a chunk": lambda v, at: v.at[600:].add(5.0),
    "the first row": lambda v, at: v - v[0],
    "the mean": lambda v, at: v - v.mean(0),
    "the largest": lambda v, at: v / jnp.abs(v).max(),
    "a running sum": lambda v, at: v.cumsum(0),
    "a sort": lambda v, at: jnp.sort(v, axis=0),
    "a roll": lambda v, at: jnp.roll(v, 1, axis=0),
    "smoothing": lambda v, at: jax.vmap(lambda x: jnp.convolve(x, VECTOR[:3])[: len(v)], 1, 1)(v),
    "a flat roll": lambda v, at: jnp.roll(v, 1),
    "attention": lambda v, at: jax.nn.softmax(v @ v.T) @ v,
    "a reshape for a transpose": lambda v, at: v.T.reshape(v.shape),
    "the index": lambda v, at: v * rows(v),
    "an index past a chunk": lambda v, at: jnp.where(rows(v) == 700, 0, v),
    "the index as a column": lambda v, at: v + v[jnp.arange(len(v)), jnp.arange(len(v)) % WIDTH][:, None],
    "the count": lambda v, at: v / len(v),
    "only prompts": lambda v, at: v if len(v) == 1 else 2 * v,
    "noise": lambda v, at: v + 1e-9 * jax.random.normal(KEY, v.shape),
    "a key a row": lambda v, at: v + jax.vmap(jax.random.normal)(jax.random.split(KEY, len(v)))[:, None],
    "a table by row": lambda v, at: v + TABLE[: len(v)],
    "a position as a row": lambda v, at: v[at.positions],
    "the last position": lambda v, at: jnp.where(at.positions[:, None] == at.positions.max(), 0, v),
    "the first position": lambda v, at: v * (at.positions - at.positions[0])[:, None],
    "a carry": lambda v, at: lax.scan(lambda total, row: (total + row, total + row), 0 * v[0], v)[1],
    "a loop for all tokens": lambda v, at: halved_until_small(v),
    "a branch for all tokens": lambda v, at: lax.cond((at.tokens == 7).any(), jnp.sin, jnp.cos, v),
}
CONDITIONS = {
    "at one position": lambda v, at: at.positions[:, None] == 98_765,
    "for one token": lambda v, at: at.tokens[:, None] * 3 == 333,
    "above a threshold": lambda v, at: v > 1e9,
}


def traced(function, site="mlp_out@2"):
    return trace_edits(CONFIG, [Edit(site, function)], (128, 1), 4, np.float32, per_token=True)


@pytest.mark.parametrize("name", PROVEN)
def test_symbols_alone_prove_these_per_token(name, monkeypatch):
    monkeypatch.delattr(per_token._Check, "_passes_on_numbers")
    traced(PROVEN[name])


@pytest.mark.parametrize("name", PROBED)
def test_numbers_pass_what_symbols_cannot_follow(name):
    traced(PROBED[name])


@pytest.mark.slow
@pytest.mark.parametrize("name", PROVEN | PROBED)
def test_they_pass_at_a_calls_own_lengths_too(name):
    [placed] = site_edits(CONFIG, [Edit("mlp_out@2", (PROVEN | PROBED)[name])], 4, np.float32)
    placed.function.require_per_token(128, "")
    sequences = [np.arange(length, dtype=np.int32) % 5 for length in (2, 7, WIDTH, 150, 96_000)]
    placed.function.require_per_token_on(Inputs(sequences), 128, "")


@pytest.mark.parametrize("name", MIXING)
def test_a_function_that_mixes_rows_is_refused_however_seldom_it_does(name):
    traced(lambda v, at: v)  # which some of them are, for a chunk
    for condition in (None, *CONDITIONS.values()):

        def function(v, at, condition=condition):
            return MIXING[name](v, at) if condition is None else jnp.where(condition(v, at), MIXING[name](v, at), v)

        with pytest.raises(K3Error, match=r"each token by itself.*positions=-1|at\.positions"):
            traced(function)


@pytest.mark.parametrize(
    "function",
    [
        lambda v, at: callback(lambda x: x - x.mean(0), v),
        lambda v, at: callback(lambda x: x + np.arange(len(x), dtype=x.dtype)[:, None], v),
        lambda v, at: v - v.mean(0) if at.layer == 5 else v,
        lambda v, at: jnp.where(at.layer == 5, v[::-1], v),
        lambda v, at: v + {"5": 1.0}.get(str(at.layer), 0.0) * v[0],
    ],
)
def test_so_is_one_that_mixes_in_a_callback_or_in_one_layer(function):
    with pytest.raises(K3Error, match="each token by itself"):
        traced(function, "mlp_out")


def test_the_verdict_follows_the_arrays():
    table = np.ones((2000, 1), np.float32)
    traced(function := lambda v, at: v * table[: len(v)])
    table[5] = 2
    with pytest.raises(K3Error, match="each token by itself"):
        traced(function)


def guarded(at):
    try:
        return {2: 5.0}[at.layer]
    except Exception:
        return 0.0


@pytest.mark.parametrize(
    "amount",
    [
        lambda at: {"mlp_out@2": 5.0}.get(f"mlp_out@{at.layer}", 0.0),
        lambda at: {"1": 5.0}.get(str(at.layer - 1), 0.0),
        lambda at: {"[2]": 5.0}.get(repr([at.layer]), 0.0),
        lambda at: 5.0 * (json.dumps(at.layer) == "2"),
        lambda at: 5.0 * (at.layer == 2) if type(at.layer) is int else 0.0,
        lambda at: jnp.where(at.positions[:, None] == 777, {"2": 5.0}.get(f"{at.layer}", 0.0), 0.0),
        lambda at: 5 * (at.layer.astype(jnp.float32) == 2),
        jax.jit(lambda at: {"2": 5.0}.get(f"{at.layer}", 0.0)),
        guarded,
    ],
)
@pytest.mark.parametrize("site", ["mlp_out@2", "mlp_out@2-3"])
def test_the_layer_is_a_python_number(amount, site):
    for layer, by_site in traced(lambda v, at: v + amount(at), site)[1].items():
        result = by_site["mlp_out"][0](jnp.zeros((1, WIDTH)), At(layer, np.array([777]), np.array([0])))
        assert result[0, 0] == 5 * (layer == 2)


@pytest.mark.parametrize(
    "function",
    [
        lambda v, at: v * (1 + 0.1 * at.layer),
        lambda v, at: v + at.layer / 7 * VECTOR,
        lambda v, at: v + jnp.asarray(TABLE)[at.layer // 2],
        lambda v, at: jnp.where(at.layer % 2 == 1, v, jnp.sin(at.layer + 0.7 * at.positions)[:, None]),
        jax.jit(lambda v, at: v * at.layer),
    ],
)
def test_arithmetic_on_the_layer_is_one_program_for_all_layers(function):
    assert len({by_site["mlp_out"][0].program for by_site in traced(function, "mlp_out")[128].values()}) == 1


@pytest.mark.parametrize(
    "amount",
    [
        lambda layer: layer * 0.1 == 0.6,
        lambda layer: layer * 0.1 > 0.3,
        lambda layer: layer / 10 == 0.7,
        lambda layer: layer * 0.1 - 0.6 == 0,
        lambda layer: layer * 0.7 // 2.1,
        lambda layer: 1000**layer * 1000 % 7,
    ],
)
def test_arithmetic_on_the_layer_gives_what_python_gives(amount, recwarn):
    for layer, by_site in traced(lambda v, at: v + amount(at.layer), "mlp_out")[1].items():
        result = jax.jit(by_site["mlp_out"][0])(jnp.zeros((1, WIDTH)), At(layer, np.array([0]), np.array([0])))
        assert result[0, 0] == amount(layer)
    assert not [warning for warning in recwarn if warning.category is RuntimeWarning]
