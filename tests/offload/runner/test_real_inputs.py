"""Users' functions are checked at a call's own lengths, positions and tokens."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from sited import in_memory
from tiny import K3, ids, quiet

from kimi_k3 import Capture, Edit, K3Error, TopK, forward
from kimi_k3.experiments import ablate, capture
from kimi_k3.symbolic.inputs import Inputs

SOURCE = np.ones((20, 56), np.float32)
PROMPT = list(range(3, 153))
REFUSAL = "each token by itself"


@pytest.fixture(scope="module")
def model():
    return quiet()


def check(model, function, *lengths):
    spec = model.runtime.spec_for(None, None, None, Edit("mlp_out@3", function))
    spec.require_per_token(model.config, Inputs([np.arange(length, dtype=np.int32) % 200 for length in lengths]))


def set_if_it_fits(value, at):
    try:
        return value.at[:].set(SOURCE)
    except Exception:
        return value


def halved_for_20(config, scores):
    chosen, weights = TopK()(config, scores)
    return chosen, weights / 2 if len(chosen) == 20 else weights


def calling(function):
    def edit(value, at):
        outline = jax.ShapeDtypeStruct(value.shape, value.dtype)
        return jax.pure_callback(lambda *given: function(*map(np.asarray, given)), outline, value, *at[1:])

    return edit


@pytest.mark.parametrize(
    ("function", "length"),
    [
        (lambda v, at: jnp.asarray(SOURCE) if v.shape == SOURCE.shape else v, 20),
        (lambda v, at: jnp.where(len(v) == 20, v + 1, v), 20),
        (lambda v, at: jnp.where(jnp.asarray(len(v)) == 20, v + 1, v), 20),
        (lambda v, at: v * 0 if 1000 > len(v) > 140 else v, 150),
        (set_if_it_fits, 20),
        (calling(lambda x, p, t: x * (len(x) != 20)), 20),
        (calling(lambda x, p, t: np.where((p == 5)[:, None], x.mean(0), x)), 20),
        (calling(lambda x, p, t: np.where((p == 140)[:, None], x.mean(0), x)), 150),
        (calling(lambda x, p, t: x * (np.cumsum(t == 150) > 0)[:, None]), 150),
    ],
)
def test_an_edit_that_mixes_only_for_this_prompt_is_refused(model, function, length):
    with pytest.raises(K3Error, match=REFUSAL):
        model.logits(PROMPT[:length], edits=Edit("mlp_out@3", function))
    assert model.runtime.runner.traffic.total_bytes == 0


@pytest.mark.parametrize(
    "options",
    [
        {"edits": Edit("mlp_out@3", set_if_it_fits)},
        {"policy": halved_for_20},
        {"capture": Capture("mlp_out@3", reduce=set_if_it_fits)},
    ],
)
def test_every_call_checks_its_lengths(model, options):
    for prompt, max_tokens in (PROMPT[:20], 3), (PROMPT[:18], 3):
        with pytest.raises(K3Error, match=REFUSAL):
            model.generate(prompt, max_tokens=max_tokens, **options)
    if "capture" not in options:
        with pytest.raises(K3Error, match=REFUSAL):
            model.gradients(PROMPT[:20], metric=lambda logits: logits[-1, 0], wrt="embedding", **options)


def test_a_reduction_is_checked_for_the_number_of_its_positions(model):
    with pytest.raises(K3Error, match=REFUSAL):
        model.logits(PROMPT, capture=Capture("mlp_out@3", positions=slice(20), reduce=set_if_it_fits))


def test_studies_check_their_documents(tmp_path):
    (corpus := tmp_path / "corpus.jsonl").write_text(f'{{"ids": {PROMPT[:20]}}}\n{{"ids": {PROMPT[:31]}}}\n')
    options = {"model": K3, "corpus": corpus, "out": tmp_path / "out", "progress": False}
    with pytest.raises(K3Error, match=f"'mine'.*{REFUSAL}"):
        ablate(arms={"mine": halved_for_20}, **options)
    with pytest.raises(K3Error, match=REFUSAL):
        capture(sites=Capture("mlp_out@3", reduce=set_if_it_fits), **options)


@pytest.mark.parametrize(
    "function",
    [
        lambda v, at: v * 0 if len(v) > 50_000 else v,
        lambda v, at: jnp.where(len(v) == 100_000, v + 1, v),
        lambda v, at: v * (2.0 if len(v) > 50_000 else 3.0),
        lambda v, at: v.at[:, 3 if len(v) > 50_000 else 4].set(0),
        lambda v, at: jnp.roll(v, 1, axis=1) if len(v) > 50_000 else v,
        lambda v, at: v * (at.positions == (5 if len(v) > 50_000 else 6))[:, None],
    ],
)
def test_a_long_prompt_is_checked_too(model, function):
    with pytest.raises(K3Error, match=REFUSAL):
        check(model, function, 100_000)


def test_of_many_lengths_few_are_traced_and_those_that_the_function_names_are_among_them(model):
    traced = []
    check(model, lambda v, at: traced.append(len(v)) or 2 * v, *range(2, 3000))
    assert len(traced) < 100
    source = np.ones((777, 56), np.float32)
    for function in (lambda v, at: source if v.shape == source.shape else v), (lambda v, at: v * (len(v) != 1234)):
        with pytest.raises(K3Error, match=REFUSAL):
            check(model, function, *range(2, 3000))


@pytest.mark.parametrize(
    "function",
    [
        lambda v, at: v + np.tile(SOURCE[0], (len(v), 1)),
        lambda v, at: v - v[np.arange(len(v)), v.argmax(1)][:, None],
        lambda v, at: lax.map(lambda row: row - row.mean(), v, batch_size=24),
        calling(lambda x, p, t: np.where(((p == 5) | (t == 7))[:, None], np.tanh(x), x)),
    ],
)
def test_a_function_of_each_token_is_taken_at_any_length(model, function):
    check(model, function, 2, 24, 96_000)


def test_a_value_kept_for_a_later_function_is_refused_with_the_cure(model):
    kept = {}

    def adding(value, at):
        return value + kept["x"]

    keeping = Edit("mlp_in@3", lambda value, at: kept.update(x=2 * value) or value)
    edits = [keeping, Edit("mlp_out@3", adding)]
    message = r"edit of mlp_out@3 reads a value that was kept.*first run.*at\.positions"
    with pytest.raises(K3Error, match=message):
        model.logits(ids(), edits=edits)
    with pytest.raises(K3Error, match=message):
        forward(*in_memory(), ids(), edits=edits)
