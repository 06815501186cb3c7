"""K3.1 in `forward`, against llama.cpp and transformers' indexer."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sited import in_memory
from tiny import PROMPTS, by_number, close, expected, ids

from kimi_k3 import Edit, K3Error, forward, init_state

NAME = "k31-tiny"
TRUTH = expected(NAME)
LAYERS = TRUTH["dsa_layers"].tolist()
IDS = ids("prompt37", NAME)
pytestmark = pytest.mark.usefixtures("unoptimised")


def run(tokens=IDS, **options):
    return forward(*in_memory(NAME), tokens, **options)


def stacked(output, site):
    return np.stack([output.captured[f"{site}@{layer}"] for layer in LAYERS])


@pytest.mark.parametrize("prompt", ["prompt37", *(pytest.param(p, marks=pytest.mark.slow) for p in PROMPTS[::2])])
def test_logits_keys_and_routes(prompt):
    output = run(ids(prompt, NAME), capture="index_ids")
    close(output.logits, TRUTH[f"{prompt}.logits"], 1e-3)
    np.testing.assert_array_equal(stacked(output, "index_ids"), TRUTH[f"{prompt}.index_ids"])
    chosen, _ = by_number(*(np.stack([getattr(r, name) for r in output.routings]) for name in ("ids", "weights")))
    np.testing.assert_array_equal(chosen, TRUTH[f"{prompt}.router_ids"])


@pytest.mark.slow
def test_a_prompt_of_several_blocks_of_keys():
    output = run(ids("prompt600", NAME), capture="index_ids")
    close(output.logits[-64:], TRUTH["prompt600.logits_last64"], 1e-3)
    np.testing.assert_array_equal(stacked(output, "index_ids"), TRUTH["prompt600.index_ids"])


@pytest.mark.slow
def test_decoding_turns_sparse_with_the_oracles_tokens_and_keys():
    output, kept = run(ids("prompt5", NAME), state=init_state(in_memory(NAME)[0], 32)), []
    for token in TRUTH["prompt5.greedy_ids"][:-1]:
        assert output.logits[-1].argmax() == token
        output = run(np.int32([token]), state=output.state, capture="index_ids")
        kept.append(stacked(output, "index_ids"))
    np.testing.assert_array_equal(np.concatenate(kept, axis=1), TRUTH["prompt5.greedy_index_ids"])


def test_the_scores_the_cached_keys_and_the_pattern():
    output = run(capture="index_scores,mla_pattern")
    close(stacked(output, "index_scores"), TRUTH["prompt37.index_scores"], 2e-4)
    close([output.state[layer].index_keys.cache[:37] for layer in LAYERS], TRUTH["prompt37.index_keys"], 2e-4)
    is_kept = (TRUTH["prompt37.index_ids"][..., None] == np.arange(37)).any(axis=2)
    np.testing.assert_array_equal((stacked(output, "mla_pattern") > 0).any(axis=2), is_kept)


@pytest.mark.parametrize(
    ("terms", "key"),
    [("index_k=5", "index5"), ("index_k=1000", "dense"), ("index_k@0-8=5, index_k=9", "index5"), ("k=2", "top2")],
)
def test_another_number_of_keys(terms, key):
    close(run(policy=terms).logits, TRUTH[f"prompt37.logits_{key}"], 1e-3)


def test_index_k_in_one_layer():
    output = run(policy="index_k@7=5", capture="index_ids")
    assert [output.captured[f"index_ids@{layer}"].shape[1] for layer in LAYERS] == [16, 5, 16]
    np.testing.assert_array_equal(output.captured["index_ids@3"], TRUTH["prompt37.index_ids"][0])


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("index_k=0", "index_k must be from 1 to 1048576"),
        ("index_k=few", "index_k must be from 1"),
        ("index_k=4,index_k=5", "sets index_k twice"),
        ("index_k@4-6=4", "touches no layer. Sparse attention is in layers 3, 7-8"),
        ("index_k@3-9=4", "within 0-8"),
    ],
)
def test_a_bad_index_k_is_refused(terms, message):
    with pytest.raises(K3Error, match=message):
        run(policy=terms)


def test_a_dense_model_has_neither_the_term_nor_the_sites():
    with pytest.raises(K3Error, match="This model attends to every position"):
        forward(*in_memory(), ids(), policy="index_k=4")
    with pytest.raises(K3Error, match="No layer of this model has index_ids"):
        forward(*in_memory(), ids(), capture="index_ids")


def test_an_edit_gives_a_set_of_positions():
    """The best 5 of the 16 places, in any order, with repeats and gaps."""
    best = stacked(run(policy="index_k=5", capture="index_ids"), "index_ids")
    untidy = np.concatenate([np.full((3, 37, 6), -7), best[..., ::-1], best], axis=2)
    edits = [Edit.replace(f"index_ids@{layer}", rows) for layer, rows in zip(LAYERS, untidy, strict=True)]
    close(run(edits=edits).logits, TRUTH["prompt37.logits_index5"], 1e-3)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda: Edit("index_ids@3", lambda kept, at: kept + 1), "index_ids@3 left a token no position, or gave it"),
        (lambda: Edit("index_ids@7", lambda kept, at: 0 * kept - 1), "index_ids@7 left a token no position"),
        (lambda: Edit("index_ids", lambda kept, at: kept / 2), "must return integers"),
        (lambda: Edit("index_scores", lambda scores, at: scores), "not edited. Edit index_ids"),
        (lambda: Edit.zero("index_ids"), "put -1 in its place"),
    ],
)
def test_a_bad_edit_is_refused(edit, message):
    with pytest.raises(K3Error, match=message):
        run(edits=edit())


def with_indexer(**changes):
    config, weights = in_memory(NAME)
    layer = weights.layers[3]
    indexer = layer.attention.mixer.indexer
    changed = {name: jax.tree.map(change, getattr(indexer, name)) for name, change in changes.items()}
    mixer = replace(layer.attention.mixer, indexer=replace(indexer, **changed))
    layers = (*weights.layers[:3], replace(layer, attention=replace(layer.attention, mixer=mixer)), *weights.layers[4:])
    return config, replace(weights, layers=layers)


def test_ties_go_to_the_lower_position():
    output = forward(*with_indexer(query=jnp.zeros_like), IDS, capture="index_ids@3")
    np.testing.assert_array_equal(output.captured["index_ids@3"][15:], np.tile(np.arange(16), (22, 1)))


@pytest.mark.parametrize("name", ["query", "key_bias", "head_weights"])
def test_a_nan_in_the_indexer_reaches_the_logits(name):
    assert np.isnan(forward(*with_indexer(**{name: lambda array: jnp.nan * array}), IDS).logits[-1]).all()
