"""Edits that read other sites, edits for each prompt, and the sites inside an expert and inside KDA."""

import jax.numpy as jnp
import numpy as np
import pytest
from sited import assert_agree, in_memory
from studies import corpus, positions, undrawn
from tiny import K3, close, ids, quiet
from variants import draw, mean_kl, without_reads

from kimi_k3 import Capture, Edit, K3Error, forward, weigh
from kimi_k3.experiments import ablate

slow = pytest.mark.slow
CONFIG = in_memory()[0]
MATRIX = draw(CONFIG.width, CONFIG.width)


def mixing(value, at):
    return value + jnp.dot(at.values["mlp_in"], MATRIX, precision="highest")


def by_input(config, scores):
    shift = jnp.dot(scores.input, draw(config.width, config.moe.experts), precision="highest")
    chosen = jnp.argsort(-(scores.selection + shift))[:, : config.moe.top_k]
    return chosen, weigh(config, scores, chosen)


READING = [
    Edit("mlp_out@2-3", mixing, reads=["mlp_in"]),
    Edit("attn_out@4", lambda value, at: value * at.values["kda_beta"][:, :1], reads="kda_beta"),
    Edit("expert_hidden@2", lambda value, at: value * (at.values["expert_ids"] % 2)[..., None], reads="expert_ids"),
    Edit("latent_out@5", lambda value, at: value - at.values["expert_out"][:, 0] / 4, reads="expert_out"),
    Edit(
        "mlp_out@6", lambda value, at: at.values["shared_out"] + at.values["attn_in"], reads=["shared_out", "attn_in"]
    ),
]


def test_a_read_gives_what_a_capture_does_after_that_sites_edits():
    first = Edit("mlp_in@2", lambda value, at: 2 * value)
    run = forward(*in_memory(), ids("prompt5"), edits=first, capture="mlp_in@2,mlp_out@2").captured
    edits = [Edit("mlp_out@2", mixing, reads=["mlp_in"]), first]
    for found in (
        forward(*in_memory(), ids("prompt5"), edits=edits, capture="mlp_out@2"),
        quiet().logits(ids("prompt5"), edits=edits, capture="mlp_out@2"),
    ):
        close(found.captured["mlp_out@2"], run["mlp_out@2"] + np.asarray(run["mlp_in@2"]) @ MATRIX, 1e-4)


@slow
def test_reads_and_the_routers_input_in_prompts_in_decoding_and_as_an_arm(tmp_path, monkeypatch):
    model, options = quiet(), {"edits": READING, "policy": by_input}
    prompts = [ids("prompt150"), ids("prompt5")]
    for prompt, run in zip(prompts, model.logits_batch(prompts, **options), strict=True):
        close(run.logits, forward(*in_memory(), prompt, **options).logits, 5e-4)
    for run, prompt in zip(
        model.generate_batch(prompts, max_tokens=6, ignore_eos=True, **options), prompts, strict=True
    ):
        true = forward(*in_memory(), np.append(prompt, run.token_ids[:-1]), **options).logits
        assert true[len(prompt) - 1 :].argmax(axis=1).tolist() == run.token_ids
    undrawn(monkeypatch)
    result = ablate(K3, corpus(tmp_path, [ids()]), out=tmp_path / "out", arms={"mine": [*READING, by_input]})
    kl = mean_kl(forward(*in_memory(), ids()).logits, forward(*in_memory(), ids(), **options).logits)
    assert np.mean(positions(result, "mine")["kl"]) == pytest.approx(kl, rel=1e-3)


@pytest.mark.parametrize(
    ("site", "reads", "message"),
    [
        ("mlp_in@2", "mlp_out", "reads mlp_out, which comes later"),
        ("mlp_in@2", "mlp_in", "its own value"),
        ("mlp_out@2", "mlp_in@1", "of the layer that it runs in"),
        ("mlp_out", "expert_ids", "layer 0 does not have"),
        ("mlp_out@1", "kda_state", "can only be captured"),
        ("mlp_out@2", "mlp_inn", "mlp_in"),
        ("mlp_out@2", "attn_in", "reads"),
    ],
)
def test_a_wrong_read_is_refused_before_any_weight_is_read(site, reads, message):
    with without_reads(model := quiet()), pytest.raises(K3Error, match=message):
        model.logits(ids(), edits=Edit(site, mixing, reads=reads))


def test_an_edit_that_mixes_the_rows_of_what_it_reads_is_refused():
    edit = Edit("mlp_out@2", lambda value, at: value + at.values["mlp_in"].mean(axis=0), reads="mlp_in")
    with pytest.raises(K3Error, match="by itself"):
        quiet().logits(ids(), edits=edit)


def test_each_prompt_has_its_own_edits_and_the_bits_that_it_has_alone():
    model, prompts = quiet(), [ids("prompt5"), ids(), ids("prompt5")]
    each = [[Edit.add("mlp_out@2", MATRIX[0], positions=-1)], [Edit.add("mlp_out@2", MATRIX[1], positions=-1)], []]
    together = model.logits_batch(prompts, edits=each)
    assert together[0].stats.passes == 1 and not np.array_equal(together[0].logits, together[2].logits)
    for prompt, edits, run in zip(prompts, each, together, strict=True):
        alone = model.logits(prompt, edits=edits)
        assert np.array_equal(run.logits, alone.logits) and run.variant == alone.variant
    for wrong, message in (each[:2], "3 prompts and 2 lists"), ([*each[:2], *each[0]], "both edits and lists"):
        with pytest.raises(K3Error, match=message):
            model.logits_batch(prompts, edits=wrong)


@slow
def test_each_prompts_edits_in_decoding_and_in_gradients():
    model, prompts = quiet(), [ids(), ids(), ids("prompt5")]
    each = [READING[:1], [Edit.zero("attn_out@1")], READING[2:3]]
    together = model.generate_batch(prompts, max_tokens=5, ignore_eos=True, edits=each)
    options = {"metric": lambda logits: logits[-1, 3], "wrt": "embedding"}
    backs = model.gradients_batch(prompts, edits=each, **options)
    for prompt, edits, run, back in zip(prompts, each, together, backs, strict=True):
        assert run.logprobs == model.generate(prompt, max_tokens=5, ignore_eos=True, edits=edits).logprobs
        assert_agree(back.gradients, model.gradients(prompt, edits=edits, **options).gradients, 1e-5)


def test_expert_hidden_is_the_input_of_the_down_projection():
    model = quiet()
    run = model.logits(ids("prompt5"), capture="expert_ids@3,expert_hidden@3,expert_out@3")
    assert np.array_equal(run.logits, model.logits(ids("prompt5")).logits)
    chosen, hidden, outputs = (run.captured[f"expert_{name}@3"] for name in ("ids", "hidden", "out"))
    for place in np.ndindex(chosen.shape):
        down = model.weight(f"layers.3.block_sparse_moe.experts.{chosen[place]}.w2")
        close(down @ hidden[place], outputs[place], 1e-5 * abs(outputs).max())


def test_kda_state_is_the_memory_after_each_position():
    model, prompt = quiet(), ids("prompt150")
    wanted = Capture("kda_state@2", positions=[0, 127, 128, 149])
    run = model.logits(prompt, capture=wanted)
    assert np.array_equal(run.logits, model.logits(prompt).logits)
    assert_agree(run.captured, forward(*in_memory(), prompt, capture=wanted).captured)
    model.generate(prompt, max_tokens=1, reuse=True)
    [prefix] = [one for one in model.runtime.engine.prefixes.kept if len(one.key) == 150]
    close(run.captured["kda_state@2"][-1], prefix.layers[2][0], 1e-5)
    with pytest.raises(K3Error, match="captured, and not edited"):
        model.logits(prompt, edits=Edit.zero("kda_state@2"))
