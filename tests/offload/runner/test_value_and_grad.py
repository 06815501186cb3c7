"""`Model.value_and_grad` against `jax.grad` of `forward`, and against finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sited import assert_agree, in_memory
from tiny import DATA, ids, nvidia, one_item_a_wave, quiet
from variants import (
    assert_true_gradients,
    by_path,
    draw,
    factors,
    favouring,
    in_forward,
    lora,
    loss,
    of_every_kind,
    without_reads,
)

from kimi_k3 import Edit, K3Error, StatefulPolicy, TokenMetric, WeightEdit
from kimi_k3.compat import allow_float64
from kimi_k3.experiments import Quantize
from kimi_k3.experiments.bench.synthetic import K3
from kimi_k3.offload.memory import footprint

slow = pytest.mark.slow
CONFIG = in_memory()[0]
LOSS = TokenMetric(lambda logits, target, position: -jax.nn.log_softmax(logits)[target])
VECTOR = draw(CONFIG.width)


def steering(vector):
    return [Edit.add("mlp_out@7", vector)]


@slow
def test_a_steering_vector_and_a_lora_of_the_last_layer():
    params = {"vector": VECTOR, "lora": factors(CONFIG, "layers.8.self_attn.o_proj")}
    assert_true_gradients(
        quiet(), "k3-tiny", lambda p: [*steering(p["vector"]), *lora(p["lora"])], params, [ids("prompt5")]
    )


@slow
@pytest.mark.parametrize(("name", "seed"), [("k3-tiny", 0), ("linear-tiny", 0), ("k31-tiny", 2000)])
def test_every_kind_of_parameter(name, seed):
    """Seed 0 puts K3.1 where it magnifies rounding tenfold, in `forward` too. The worst array is then off by 2e-4."""
    model = quiet(DATA / name, gpu=nvidia() if name == "k3-tiny" else None)
    params, variant = of_every_kind(model.config, seed)
    assert_true_gradients(model, name, variant, params, [ids("prompt150", name), ids("prompt37", name)])


@slow
def test_finite_differences_in_float64():
    params, variant = of_every_kind(CONFIG)
    _, grads = quiet().value_and_grad(variant, params, [ids()], metric=LOSS)
    rng = np.random.default_rng(0)
    for kind, of_kind in grads.items():
        step = jax.tree.map(lambda array: 1e-7 * rng.standard_normal(np.shape(array)), of_kind)

        def moved(sign, kind=kind, step=step):
            new = jax.tree.map(lambda array, by: np.float64(array) + sign * by, params[kind], step)
            made = jax.tree.map(jnp.asarray, params | {kind: new})
            return loss(ids())(in_forward("k3-tiny", variant, made, ids(), dtype=jnp.float64).logits).item()

        with allow_float64(True):
            difference = (moved(1) - moved(-1)) / 2
        gradient, step = (np.concatenate(list(map(np.ravel, jax.tree.leaves(tree)))) for tree in (of_kind, step))
        assert difference == pytest.approx(gradient @ step, abs=1e-11 * float(np.linalg.norm(gradient))), kind


@slow
def test_through_a_policys_state_from_chunk_to_chunk():
    def variant(p):
        policy = favouring(CONFIG, p["bonus"], p["decay"])
        return [StatefulPolicy(policy.step, policy.initial | {"recent": p["first"]})]

    first = abs(draw(CONFIG.moe.experts, scale=1))
    params = {"bonus": np.full_like(first, 0.1), "decay": np.float32(0.95), "first": first}
    assert_true_gradients(quiet(), "k3-tiny", variant, params, [np.resize(ids("prompt150"), 530), ids()])


@slow
def test_a_metric_of_tokens_waves_and_two_devices_give_the_same():
    model, prompts = quiet(), [ids("prompt150"), ids(), ids("prompt5")]
    params = factors(CONFIG, "layers.[78].self_attn.*", "layers.8.*.experts.[1-4].*", "lm_head")
    value, grads = model.value_and_grad(lora, params, prompts, metric=list(map(loss, prompts)))
    with one_item_a_wave():
        in_waves = model.value_and_grad(lora, params, prompts, metric=LOSS)
    for found, of_params in in_waves, quiet(devices=2, device="cpu").value_and_grad(lora, params, prompts, metric=LOSS):
        assert found == pytest.approx(value, rel=1e-5)
        assert_agree(by_path(of_params), by_path(grads))


def test_it_stops_at_the_lowest_layer_that_learns():
    model, reads = quiet(expert_cache=0), []
    for site in "mlp_out@7", "mlp_out@8":
        model.value_and_grad(lambda vector, site=site: Edit.add(site, vector), VECTOR, [ids("prompt5")], metric=LOSS)
        reads.append(model.runtime.runner.traffic.expert_bytes)
    assert reads[1] < reads[0]


def test_k3_keeps_under_three_megabytes_a_token():
    assert footprint.kept_bytes(K3, K3.moe.top_k, itemsize=2) < 3e6


@pytest.mark.parametrize(
    ("variant", "params", "metric", "message"),
    [
        (lambda _: steering(VECTOR), VECTOR, LOSS, "every gradient would be 0"),
        (steering, VECTOR[1:], LOSS, r"must have the shape \[56\]"),
        (steering, np.arange(56), LOSS, "only floats have a gradient"),
        (lambda vector: steering(np.asarray(vector)), VECTOR, LOSS, "JAX function of params"),
        (steering, VECTOR, lambda logits: logits[-1], "float scalar"),
        (steering, VECTOR, TokenMetric(lambda logits: logits[0]), "a target and a position"),
        (
            lambda p: [WeightEdit("lm_head", lambda w, _: w * p), Quantize("head", np.round)],
            VECTOR,
            LOSS,
            "rounding has",
        ),
    ],
)
def test_refusals_come_before_any_weight_is_read(variant, params, metric, message):
    with without_reads(model := quiet()), pytest.raises(K3Error, match=message):
        model.value_and_grad(variant, params, [ids()], metric=metric)


def test_a_gradient_that_is_not_finite_is_an_error():
    with pytest.raises(K3Error, match="NaN or infinite"):
        quiet().value_and_grad(lambda vector: steering(jnp.sqrt(vector)), 0 * VECTOR, [ids("prompt5")], metric=LOSS)
