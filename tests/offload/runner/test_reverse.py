"""`Model.gradients` against `jax.grad` of `forward`, and against finite differences."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sited import assert_agree, every_edit, in_memory, sites, true_gradients
from tiny import DATA, K3, close, expected, ids, one_item_a_wave, quiet

from kimi_k3 import Capture, Edit, K3Error, forward
from kimi_k3.compat import allow_float64
from kimi_k3.offload.api import reversal as planning
from kimi_k3.terms import parse_policy

slow = pytest.mark.slow
UNPROBED = ("expert_ids", "mla_pattern", "kda_state", "lens")


def metric(logits):
    return jax.nn.log_softmax(logits)[-1, 17] + jnp.sin(logits[3]).mean()


def shapes(back):
    return {key: array.shape for key, array in back.gradients.items()}


@slow
@pytest.mark.parametrize(
    ("name", "options", "edited"),
    [("k3-tiny", {}, False), ("linear-tiny", {}, False), ("k3-tiny", {"kernels": "jax"}, False), ("k3-tiny", {}, True)],
)
def test_every_site_on_a_prompt_of_several_chunks(name, options, edited):
    model, prompt = quiet(DATA / name, **options), ids("prompt150", name)
    edits, wrt = every_edit(model.config) * edited, sites(model.config, UNPROBED)
    back = model.gradients(prompt, metric=metric, wrt=wrt, edits=edits)
    value, true = true_gradients(name, prompt, metric, shapes(back), edits)
    assert back.value == pytest.approx(float(value), abs=1e-4)
    assert_agree(back.gradients, true)
    assert_agree(back.captured, model.logits(prompt, capture=wrt, edits=edits).captured, 1e-5)


@slow
@pytest.mark.parametrize("options", [{"gpu": "nvidia"}, {"devices": 2, "device": "cpu"}], ids=str)
def test_several_groups_and_a_policy_with_weights_of_zero(options):
    prompt, policy = np.resize(ids("prompt150"), 530) % 251, "k=6,share=0.8"
    back = quiet(**options).gradients(prompt, metric=metric, wrt="embedding,expert_weights@2", policy=policy)
    assert (back.captured["expert_weights@2"] == 0).any()
    assert_agree(
        back.gradients, true_gradients("k3-tiny", prompt, metric, shapes(back), policy=parse_policy(policy))[1]
    )


@slow
def test_finite_differences_in_float64():
    back = quiet().gradients(ids(), metric=metric, wrt="embedding,expert_weights@3")
    config, weights = in_memory()
    for key, gradient in back.gradients.items():
        step = np.random.default_rng(0).standard_normal(gradient.shape) * 1e-7
        with allow_float64(True):
            edits = (Edit(key, lambda value, at, own=own: value + own) for own in (step, -step))
            up, down = (
                metric(forward(config, weights, ids(), dtype=jnp.float64, edits=e).logits).item() for e in edits
            )
        assert (up - down) / 2 == pytest.approx((gradient * step).sum(), abs=1e-11 * float(np.linalg.norm(gradient)))


@slow
def test_the_pattern_and_the_lens():
    """A head's output is linear in its pattern, so scaling one is scaling the other."""
    wrt = [Capture("mla_pattern@3", positions=[149, 5, 7]), "attn_heads@3", "lens@4"]
    back = (model := quiet()).gradients(ids("prompt150"), metric=metric, wrt=wrt)
    of = {key: (back.gradients[key] * value).sum(axis=-1) for key, value in back.captured.items()}
    assert_agree({"sum": of["mla_pattern@3"]}, {"sum": of["attn_heads@3"][[149, 5, 7]]})
    assert not back.gradients["lens@4"].any()
    close(back.captured["lens@4"], model.logits(ids("prompt150"), capture="lens@4").captured["lens@4"], 1e-6)


@slow
def test_prompts_share_two_passes_or_go_in_waves():
    model, prompts, metrics = quiet(expert_cache=0), [ids(), ids("prompt5")], [metric, lambda logits: logits.sum()]
    alone = [model.gradients(p, metric=m, wrt="embedding") for p, m in zip(prompts, metrics, strict=True)]
    shared = model.gradients_batch(prompts, metric=metrics, wrt="embedding")
    with one_item_a_wave():
        waves = model.gradients_batch(prompts, metric=metrics, wrt="embedding")
    assert (shared[0].stats.passes, waves[0].stats.passes) == (2, 4)
    for first, *others in zip(alone, shared, waves, strict=True):
        for other in others:
            assert_agree(other.gradients, first.gradients, 1e-5)


@slow
def test_each_weight_is_read_twice_and_none_below_the_lowest_site(monkeypatch):
    model = quiet(expert_cache=0)
    arrange = model.runtime.runner.arrange
    monkeypatch.setattr(
        model.runtime.runner, "arrange", lambda plan, **kind: arrange(replace(plan, resident=frozenset()), **kind)
    )
    once = model.logits(ids()).stats.disk_bytes
    whole, top = (
        model.gradients(ids(), metric=metric, wrt=site).stats.disk_bytes for site in ("embedding", "mlp_in@8")
    )
    assert once < top < 1.3 * once and 1.95 * once < whole <= 2 * once


@slow
def test_images_int8_and_approx():
    prompt, images = expected()["image.input_ids"].tolist(), [K3 / "image.png"]
    exact = quiet().gradients(prompt, images=images, metric=metric, wrt="mlp_in@8")
    assert exact.value == pytest.approx(float(metric(expected()["image.logits"])), abs=1e-3)
    tuned, plain = (
        quiet(backbone="int8", kernels=k).gradients(ids(), metric=metric, wrt="embedding") for k in ("auto", "jax")
    )
    assert_agree(tuned.gradients, plain.gradients)
    rough, fine = (
        quiet(top_k=32).gradients(ids("prompt5"), metric=metric, wrt="mlp_in@7", numerics=n)
        for n in ("approx", "exact")
    )
    assert_agree(rough.gradients, fine.gradients, 0.3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": lambda logits: logits[-1]}, r"to a float scalar. It returns float32 \[288\]"),
        ({"metric": lambda logits: logits[-1].argmax()}, "It returns int32"),
        ({"metric": lambda logits: np.asarray(logits).sum()}, "must be a JAX function"),
        ({"metric": [metric, metric]}, "1 prompts and 2 metrics"),
        ({"wrt": "expert_ids"}, "have no gradient"),
        ({"wrt": []}, "names no site"),
        ({"wrt": Capture("mlp_in", reduce=lambda v, at: v)}, "no `reduce`"),
    ],
)
def test_mistakes_are_named_before_any_weight_is_read(options, message):
    model = quiet()
    with pytest.raises(K3Error, match=message):
        model.gradients(ids(), **{"metric": metric, "wrt": "embedding"} | options)
    assert model.runtime.runner.traffic.total_bytes == 0


def test_what_cannot_fit_and_a_metric_that_is_not_finite(monkeypatch):
    with pytest.raises(K3Error, match="NaN or infinite"):
        quiet().gradients(ids(), metric=lambda logits: jnp.log(logits.min()), wrt="embedding")
    monkeypatch.setattr(planning.footprint, "kept_bytes", lambda *_: 10**12)
    with pytest.raises(K3Error, match=r"Raise --memory. The reverse pass keeps .* for each of 37 tokens"):
        quiet().gradients(ids(), metric=metric, wrt="embedding")
