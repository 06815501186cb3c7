"""K3.1 on the paged model, on each back end. Without a GPU, its kernels are interpreted."""

import jax.numpy as jnp
import numpy as np
import pytest
from decoding import forced, forced_logits
from sited import assert_agree, true_gradients
from tiny import (
    K31,
    LAYER,
    PROMPTS,
    all_tensors,
    by_number,
    close,
    expected,
    ids,
    nvidia,
    on_instruction_set,
    quiet,
    single_file,
    squeezed,
)

from kimi_k3 import Capture, Edit, K3Error
from kimi_k3.kernels import library
from kimi_k3.offload.generation.drafts import Draft

NAME = "k31-tiny"
TRUTH = expected(NAME)
LAYERS = TRUTH["dsa_layers"].tolist()
IDS, LONG = ids("prompt37", NAME), ids("prompt600", NAME)
OTHERS = ["jax", *library.instruction_sets()[1:], *["cuda"] * bool(nvidia())]


@pytest.fixture(params=["auto", *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)])
def options(request, monkeypatch):
    if request.param in ("auto", "jax"):
        return {"kernels": request.param}
    on_instruction_set(request.param, monkeypatch)
    return {"gpu": "nvidia"} if request.param == "cuda" else {"device": "cpu"}


def stacked(result, site="index_ids"):
    return np.stack([result.captured[f"{site}@{layer}"] for layer in LAYERS])


@pytest.mark.parametrize("prompt", PROMPTS)
def test_logits_keys_and_greedy_decoding(options, prompt):
    model, tokens = squeezed(0, K31, **options), ids(prompt, NAME)
    result = model.logits(tokens)
    close(result.logits, TRUTH[f"{prompt}.logits"], 1e-3)
    np.testing.assert_array_equal(by_number(result.expert_ids, result.expert_weights)[0], TRUTH[f"{prompt}.router_ids"])
    generated = model.generate(tokens, max_tokens=16, ignore_eos=True, capture="index_ids")
    assert generated.token_ids == TRUTH[f"{prompt}.greedy_ids"].tolist()
    kept = np.concatenate([TRUTH[f"{prompt}.index_ids"], TRUTH[f"{prompt}.greedy_index_ids"]], axis=1)
    np.testing.assert_array_equal(stacked(generated), kept)
    model.runtime.run([request := forced(model, tokens, generated.token_ids)])
    close(forced_logits(request), TRUTH[f"{prompt}.greedy_logits"], 1e-3)


def test_a_prompt_of_several_chunks(options):
    result = quiet(K31, **options).logits(LONG, capture="index_ids")
    close(result.logits[-64:], TRUTH["prompt600.logits_last64"], 1e-3)
    np.testing.assert_array_equal(stacked(result), TRUTH["prompt600.index_ids"])


def test_the_same_bits_in_any_batch_and_capacity(options):
    assert_the_same_bits(**options)


@pytest.mark.slow
def test_the_same_bits_in_approx():
    assert_the_same_bits(numerics="approx", backbone="int8")


def assert_the_same_bits(**options):
    """With 140 keys, one prompt has no room for more, and another has room but too few."""
    model = quiet(K31, policy="index_k@3=140", **options)
    whole = model.logits(LONG[:530]).logits
    lengths = [20, 3, 150]
    for length, result in zip(lengths, model.logits_batch([LONG[:n] for n in lengths]), strict=True):
        np.testing.assert_array_equal(result.logits, whole[:length])
    np.testing.assert_array_equal(model.logits(LONG[:20]).logits, whole[:20])
    decoded = set()
    for others, room in (0, 0), (2, 0), (0, 1000):
        requests = [forced(model, LONG[: 139 - 50 * n], [7 + n, 100, 31, 9]) for n in range(1 + others)][::-1]
        requests[-1].max_tokens += room
        requests[-1].headroom += room
        with model.runtime.submitted(requests) as step:
            while len(requests[-1].token_ids) < 4:
                step()
        decoded.add(forced_logits(requests[-1]).tobytes())
    assert len(decoded) == 1


def test_a_capture_or_an_edit_that_changes_nothing_changes_no_bit(options):
    model = quiet(K31, **options)
    reordered = Edit("index_ids", lambda kept, at: kept[:, ::-1])
    result = model.logits(IDS, capture="index_scores,index_ids", edits=reordered)
    np.testing.assert_array_equal(result.logits, model.logits(IDS).logits)
    close(stacked(result, "index_scores"), TRUTH["prompt37.index_scores"], 2e-4)


def test_gradients_hold_the_keys_fixed(options):
    def metric(logits):
        return jnp.sin(logits[-3:]).sum()

    tokens = ids("prompt150", NAME)
    back = quiet(K31, **options).gradients(tokens, metric=metric, wrt="embedding,attn_in@7", policy="index_k@7=40")
    shapes = {key: value.shape for key, value in back.gradients.items()}
    assert_agree(back.gradients, true_gradients(NAME, tokens, metric, shapes, policy="index_k@7=40")[1])


def test_index_k_for_a_call_or_for_the_model():
    model = quiet(K31, policy="index_k=5")
    result = model.logits(IDS, capture="index_ids")
    close(result.logits, TRUTH["prompt37.logits_index5"], 1e-3)
    assert stacked(result).shape == (3, 37, 5)
    assert (result.variant.index_k, result.variant.as_released) == ("5@3+7-8", False)
    close(model.logits(IDS, policy="index_k=4096").logits, TRUTH["prompt37.logits_dense"], 1e-3)
    assert model.logits(IDS, policy="index_k=16").variant.as_released
    assert model.logits(IDS, top_k=2).variant.index_k == "5@3+7-8"


def test_scores_of_a_few_positions_while_the_state_grows():
    capture = Capture("index_scores@3", positions=[30, 520])
    scores = quiet(K31).generate(LONG[:500], max_tokens=30, ignore_eos=True, capture=capture).captured["index_scores@3"]
    np.testing.assert_array_equal(np.isfinite(scores), np.arange(529) <= np.array([[30], [520]]))
    np.testing.assert_array_equal(np.sort(np.argsort(-scores[0])[:16]), TRUTH["prompt600.index_ids"][0, 30])


def test_a_window_as_an_edit():
    window = Edit("index_ids", lambda kept, at: at.positions[:, None] - jnp.arange(16))
    result = quiet(K31).logits(IDS, edits=window, capture=Capture("mla_pattern@7", positions=[2, 36]))
    seen = (result.captured["mla_pattern@7"] > 0).any(axis=1)
    assert [np.flatnonzero(row).tolist() for row in seen] == [[0, 1, 2], list(range(21, 37))]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda kept, at: kept + 1, "gave it one after its own"),
        (lambda kept, at: jnp.where(kept > 5000, kept[:1], kept), "each token by itself"),
    ],
)
def test_a_bad_edit_is_refused(function, message):
    with pytest.raises(K3Error, match=message):
        quiet(K31).logits(IDS, edits=Edit("index_ids@3", function))


@pytest.mark.parametrize("site", ["index_scores", "index_ids"])
def test_the_choice_has_no_gradient(site):
    with pytest.raises(K3Error, match="held fixed"):
        quiet(K31).gradients(IDS, metric=jnp.sum, wrt=site)


def test_drafts_give_the_plain_tokens(monkeypatch):
    """The draft model keeps more keys, so it is right only sometimes."""
    monkeypatch.setattr(Draft, "width", lambda self, streak, most, cost: most)
    model, prompt = quiet(K31, draft=K31), ids("prompt5", NAME)
    result = model.generate(prompt, max_tokens=16, ignore_eos=True, policy="index_k=5")
    assert result.token_ids == quiet(K31).generate(prompt, max_tokens=16, ignore_eos=True, policy="index_k=5").token_ids
    assert 0 < result.stats.accepted_tokens < result.stats.draft_tokens


def test_the_prefix_cache_and_saved_state_keep_the_index_keys(tmp_path):
    prompt, greedy = ids("prompt150", NAME), TRUTH["prompt150.greedy_ids"].tolist()
    with quiet(K31, prefix_cache="100MB") as model:
        model.generate(prompt[:60], max_tokens=1, reuse=True)
        assert model.generate(prompt[:120], max_tokens=1, reuse=True).stats.cached_tokens == 60
        assert model.generate(prompt, max_tokens=1, reuse=True, policy="index_k=5").stats.cached_tokens == 0
        model.save_state(tmp_path / "state")
    with pytest.raises(K3Error, match="another variant"):
        quiet(K31, prefix_cache="100MB", policy="index_k=5").load_state(tmp_path / "state")
    model = quiet(K31, prefix_cache="100MB")
    model.load_state(tmp_path / "state")
    result = model.generate(prompt, max_tokens=16, ignore_eos=True, reuse=True)
    assert (result.token_ids, result.stats.cached_tokens) == (greedy, 120)


@pytest.mark.parametrize("backbone", ["int8", "mxfp4"])
def test_a_rounded_backbone_leaves_the_indexer_alone(backbone):
    """Given the original's input, it makes the original's keys."""
    original = quiet(K31).logits(IDS, capture="attn_in@3")
    edit = Edit.replace("attn_in@3", original.captured)
    with (model := quiet(K31, backbone=backbone, edits=edit)).runtime.submitted([forced(model, IDS, [1, 2])]) as step:
        step()
        keys = model.runtime.engine.running[0].state.layers[3].index_keys.cache[:37]
        close(keys, TRUTH["prompt37.index_keys"][0], 2e-4)


def test_an_unknown_tensor_of_the_indexer_is_refused_by_name(tmp_path):
    stray = {f"{LAYER}.7.self_attn.indexer.wk.bias": np.zeros(20, np.float32)}
    with pytest.raises(K3Error, match=r"7\.self_attn\.indexer\.wk\.bias is no tensor of"):
        quiet(single_file(tmp_path / "model", all_tensors(K31) | stray, K31))
