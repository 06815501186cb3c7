"""A sequence's results do not depend on its place among packed rows, with or without a researcher's functions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from decoding import ask
from programs import names_of_programs
from tiny import DATA, ids, nvidia, on_instruction_set, quiet

from kimi_k3 import Capture, Edit, K3Error, weigh
from kimi_k3.kernels import library
from kimi_k3.offload.generation.request import Sampling
from kimi_k3.offload.memory import footprint

TOKENS = np.random.default_rng(0).integers(250, size=2000).tolist()
PROMPT = TOKENS[:21]
# The lengths of the prompts before it. They move it within a group, and change the group's size.
NEIGHBOURS = [[3], [1] * 9, [100, 7, 128, 90]]


def mixing(width):
    matrix = np.random.default_rng(0).normal(0, 0.02, (width, width)).astype(np.float32)
    return lambda value, at: value + jnp.tanh(value @ matrix) / jnp.linalg.norm(value, axis=-1, keepdims=True)


def sharpened(config, scores):
    chosen = jax.lax.top_k(jax.nn.softmax(scores.selection * (1 + scores.positions[:, None])), 3)[1]
    return chosen, weigh(config, scores, chosen)


def functions(config):
    """They are in every layer, since each other set of them would be one more program to compile."""
    edits = [
        Edit("mlp_out", mixing(config.width)),
        Edit.project_out("attn_out", np.arange(config.width) - 7.0, positions=slice(-3, None)),
        Edit("attn_heads", lambda value, at: value - 0.1 * value.mean(axis=1, keepdims=True)),
    ]
    norms = Capture("block_sum", reduce=lambda value, at: jnp.linalg.norm(value, axis=-1))
    return {"edits": edits, "policy": sharpened, "capture": ["mlp_out", "attn_heads", norms]}


def among(lengths):
    return [*(TOKENS[100 + n :][:length] for n, length in enumerate(lengths)), PROMPT, TOKENS[50:54]]


def assert_same_results(ours, theirs):
    assert ours.captured.keys() == theirs.captured.keys()
    for key, values in theirs.captured.items():
        np.testing.assert_array_equal(ours.captured[key], values, key)


def assert_any_place_keeps_the_bits(model, options, neighbours):
    sampled = {"max_tokens": 3, "ignore_eos": True, "temperature": 1.0, "top_p": 0.9, "capture": "final"} | options
    read, continued = model.logits(PROMPT, **options), model.generate(PROMPT, **sampled)
    for lengths in neighbours:
        packed = model.logits_batch(among(lengths), **options)[-2]
        np.testing.assert_array_equal(packed.logits, read.logits)
        assert_same_results(packed, read)
        together = model.generate_batch(among(lengths), **sampled)[-2]
        assert together.token_ids == continued.token_ids
        assert_same_results(together, continued)
    for key, values in read.captured.items():  # the one had no state, and the other had
        np.testing.assert_array_equal(continued.captured[key][: len(PROMPT)], values, key)


@pytest.mark.slow
@pytest.mark.parametrize("kernels", [*library.instruction_sets(), "jax", "cuda"])
@pytest.mark.parametrize(("folder", "numerics"), [("k3-tiny", "exact"), ("linear-tiny", "approx")])
def test_any_place_on_each_back_end(monkeypatch, kernels, folder, numerics):
    on_instruction_set(kernels, monkeypatch)
    is_interpreted = kernels == "cuda" and nvidia()
    model = quiet(DATA / folder, numerics=numerics, device="auto" if kernels in ("cuda", "jax") else "cpu")
    assert_any_place_keeps_the_bits(model, functions(model.config), NEIGHBOURS[: 1 if is_interpreted else None])


@pytest.mark.slow
def test_plain_jax_decodes_in_full_stacks_as_on_a_gpu(monkeypatch):
    unstacked = quiet(kernels="jax").generate(PROMPT, max_tokens=3, ignore_eos=True, capture="final")
    monkeypatch.setattr("kimi_k3.offload.backends.plain.stacks_tokens", lambda: True)
    model = quiet(kernels="jax")
    with names_of_programs(names := []):
        alone = model.generate(PROMPT, max_tokens=3, ignore_eos=True, capture="final")
    assert "apply_expert" not in names
    np.testing.assert_allclose(alone.captured["final"], unstacked.captured["final"], atol=1e-4)
    assert_same_results(model.generate_batch(among([3, 1]), max_tokens=3, ignore_eos=True, capture="final")[-2], alone)


def test_capturing_an_edited_site_moves_no_bit():
    model, edit = quiet(), Edit("mlp_out", lambda value, at: 1.1 * value)
    captured = model.logits(PROMPT, edits=edit, capture="mlp_out")
    np.testing.assert_array_equal(captured.logits, model.logits(PROMPT, edits=edit).logits)


def test_many_prompts_attend_in_one_call_and_need_no_state():
    model = quiet()
    with names_of_programs(names := []):
        model.logits_batch([TOKENS[n : n + 8] for n in range(30)])
    assert (
        names.count("attention_half" if model.runtime.spec.backend.joins_stages(False) else "attend")
        == model.config.layers
    )
    assert "init_state" not in names


def test_the_plan_of_short_prompts_counts_their_tokens():
    model = quiet()

    def needs(prompts):
        plan, _ = model.runtime.engine.outlook([ask(model, prompt, 1) for prompt in prompts])
        return (plan.gpu or plan).needs

    short, long = needs([TOKENS[:32]] * 48), needs([TOKENS[:1536]])
    assert short.rows == long.rows == 1536
    assert short.state_bytes < 48 * footprint.state_bytes(model.config, 0)


def test_an_edit_that_fails_for_one_sequence_leaves_its_neighbours_alone():
    model = quiet(edits=Edit("attn_in@2", lambda value, at: jnp.where(at.tokens[:, None] == 279, jnp.nan, value)))
    alone, bad, good = ask(model, PROMPT, 3), ask(model, [5, 279, 6], 3), ask(model, PROMPT, 3)
    model.runtime.run([alone])
    with model.runtime.submitted([bad, good]):
        while model.runtime.engine.busy:
            model.runtime.engine.step()
        assert model.runtime.runner.traffic.passes == 3
    assert isinstance(bad.error, K3Error) and "The edit of attn_in@2 returned NaN" in str(bad.error)
    assert good.scores == alone.scores


def test_a_batch_is_sampled_in_one_call_with_each_requests_own_settings():
    model = quiet()
    samplings = [Sampling(1.0, 0.8, seed=1), Sampling(), Sampling(2.0, seed=2), Sampling(0.7, 0.5, seed=2)]

    def tokens(samplings):
        requests = [ask(model, ids("prompt5"), 4) for _ in samplings]
        for request, sampling in zip(requests, samplings, strict=True):
            request.sampling = sampling
        model.runtime.run(requests)
        return [request.token_ids for request in requests]

    with names_of_programs(names := []):
        together = tokens(samplings)
    assert names.count("_draw") == 4
    assert together == [tokens([sampling])[0] for sampling in samplings]
    assert len(set(map(tuple, together))) == 4
