"""The grammar of arms, and simulated quantisation."""

import json

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from studies import corpus, positions, undrawn
from tiny import K3, all_tensors, close, decode_mxfp4, ids, quiet, single_file

from kimi_k3 import Edit, K3Error, Scores, TopK
from kimi_k3.experiments import Quantize, ablate, verify
from kimi_k3.experiments.sweep.terms import make_arm
from kimi_k3.kernels import Dense
from kimi_k3.kernels.quantize import quantize_mxfp4_numpy
from kimi_k3.kernels.simulated import grid_named, simulate
from kimi_k3.roundings import formats_in
from kimi_k3.terms import parse_policy


@pytest.fixture(scope="module")
def runtime():
    return quiet().runtime


def spec_of(runtime, *parts):
    return make_arm("mine", parts, runtime.spec, runtime).spec


def int3g32(weights):
    groups = weights.astype(np.float32).reshape(-1, 32)
    scales = abs(groups).max(axis=1, keepdims=True) / np.float32(3)
    return (np.rint(groups / scales) * scales).reshape(weights.shape)


def test_the_formats():
    weights = np.random.default_rng(0).standard_normal((5, 64)).astype(ml_dtypes.bfloat16)

    def rounded(name, values=weights):
        return jax.jit(simulate, static_argnums=1)(Dense(jnp.asarray(values)), grid_named(name))

    np.testing.assert_array_equal(rounded("int3g32"), int3g32(weights))
    np.testing.assert_array_equal(rounded("mxfp4"), decode_mxfp4(*quantize_mxfp4_numpy(weights)))
    assert rounded("int3", np.float32([[3, 0.5, 1.5, -2.5], [0] * 4])).tolist() == [[3, 0, 2, -2], [0] * 4]
    assert rounded("int2g2", np.float32([[4, 1, 7]])).tolist() == [[4, 0, 7]]
    assert rounded("fp8", np.float32([[896, 34, 38, 2]])).tolist() == [[896, 32, 40, 2]]


def test_terms_by_layer(runtime, tmp_path):
    config, affinity = runtime.config, jnp.array([[0.8, 0.6, 0.4, 0.2] + [0.01] * 28])

    def routes(policy, layer):
        chosen, weights = policy(config, Scores(affinity, affinity, jnp.int32(layer)))
        return {e: round(w, 4) for e, w in zip(chosen[0].tolist(), weights[0].tolist(), strict=True) if w}

    mask = {"format": "kimi-k3-mask", "version": 1, "kept": {"4": [1, 2, 3, 9], "5": [1, 2, 3, 9]}}
    (tmp_path / "a@1.json").write_text(json.dumps(mask))
    policy = parse_policy(f"share@2=0.6,k=2@3,renormalize@3=off,mask@4={tmp_path}/a@1.json,keep=6:0+6:5+6:6+6:7")
    wanted = {2: {0: 0.5714, 1: 0.4286}, 3: {0: 0.4, 1: 0.3}, 5: routes(TopK(), 5)}
    assert {layer: routes(policy, layer) for layer in wanted} == wanted
    assert (list(routes(policy, 4)), list(routes(policy, 6))) == ([1, 2, 3, 9], [0, 5, 6, 7])
    for layer, plainest in list(enumerate(policy.each_layer(config)))[1:]:
        assert routes(plainest, layer) == routes(policy, layer)
        assert (plainest == TopK(4)) == (layer not in (2, 3, 4, 6))


def test_one_arm_crosses_precision_with_routing(runtime):
    spec = spec_of(
        runtime, "K=2, numerics=approx,backbone=int8,kernels=jax,quantize=kda+mla:int4@2-3,zero=shared_out@5"
    )
    assert str(spec.variant(runtime.config, "cpu")).startswith(
        "approx, int8 backbone, top-2, jax kernels on cpu, edits of shared_out@5-5, kda:int4@2, mla:int4@3 simulated"
    )


@pytest.mark.parametrize(
    "parts",
    [
        ["quantize=kda:int2@0-2,quantize=kda:int8"],
        ["quantize=kda:int8,quantize=kda:int2@0-2"],
        ["quantize=kda:int2@0-2", "quantize=backbone:int8"],
        ["quantize=kda:int4@0-1,quantize=kda:int2@0-2", Quantize("kda", np.sign)],
    ],
)
def test_a_range_wins_over_a_rounding_without_one(runtime, parts):
    formats = [formats_in(spec_of(runtime, *parts).simulated, layer)["kda"] for layer in (0, 1, 2, 4)]
    assert formats[:3] == ["int2"] * 3 and formats[3].startswith(("int8", "sign"))


@pytest.mark.parametrize(
    "parts",
    [
        [Quantize("head", np.sign), Quantize("head", np.round)],
        ["quantize=head:int3", Quantize("head", np.round)],
        ["quantize=kda:int3@0-2", Quantize("kda", np.round, layers=[2, 4])],
        [Quantize("dense", np.sign), "quantize=dense:int3@0"],
    ],
)
def test_a_rounding_function_neither_drops_another_rounding_nor_is_dropped(runtime, parts):
    with pytest.raises(K3Error, match=r"twice.*one function that does both"):
        spec_of(runtime, *parts)


def test_rounding_functions_of_other_layers_or_classes_go_together(runtime):
    parts = Quantize("kda", np.sign, layers=[0]), Quantize("kda", np.round, layers=[1]), Quantize("mla", np.sign)
    assert len(spec_of(runtime, *parts, "quantize=head:int3,quantize=head:int4").simulated) == 5


def test_a_rounding_function_names_its_classes_as_a_term_does(runtime):
    for classes in "kda+mla", "backbone":
        by_term, by_function = (
            spec_of(runtime, part) for part in (f"quantize={classes}:int3", Quantize(classes, np.sign))
        )
        assert [one[:2] for one in by_function.simulated] == [one[:2] for one in by_term.simulated]


def test_roundings_that_differ_only_on_large_weights_or_in_their_bits_are_told_apart(runtime):
    def name(outlier, bits=None):
        rounding = Quantize("kda", lambda weights: np.where(abs(weights) > outlier, weights, 0), bits=bits)
        return spec_of(runtime, rounding).simulated[0].format

    assert name(0.2) == name(0.2) and len({name(0.2), name(0.5), name(0.2, bits=2)}) == 3


def test_a_head_in_slices_takes_no_scale_of_the_whole_matrix(runtime, monkeypatch):
    by_matrix = Quantize("head", lambda weights: np.sign(weights) * abs(weights).mean())
    spec_of(runtime, by_matrix)
    monkeypatch.setattr("kimi_k3.offload.runner.spec.HEAD_ROWS", 128)
    spec_of(runtime, Quantize("head", int3g32))
    with pytest.raises(K3Error, match="slices of 128 rows"):
        spec_of(runtime, by_matrix)


def test_a_study_knows_a_callback_by_its_python(runtime):
    def described(scale):
        def scaled(value):
            return jax.pure_callback(lambda x: x * scale, jax.ShapeDtypeStruct(value.shape, value.dtype), value)

        def policy(config, scores):
            chosen, weights = TopK()(config, scores)
            return chosen, scaled(weights)

        parts = [policy, Edit("final", lambda value, at: scaled(value))]
        return make_arm("mine", parts, runtime.spec, runtime).describe(runtime.config)

    first, again, other = map(described, (2, 2, 3))
    assert first == again and all(first[key] != other[key] for key in ("policy_sha256", "edits_sha256"))


@pytest.mark.parametrize("term", ["k@0=4", "share@0=0.5", "quantize=dense:int4@3", "zero=shared_out@0", "mask@3=2:1"])
def test_a_term_that_touches_no_layer_gets_a_warning(runtime, caplog, term):
    spec_of(runtime, "k@0-1=3,quantize=dense:int4@0-3")
    assert not caplog.text
    spec_of(runtime, term)
    assert "touches no layer" in caplog.text


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ("quantize=experts", "CLASS:FORMAT"),
        ("quantize=experts:int9", "CLASS:FORMAT"),
        ("quantize=router:int4", "not a class"),
        ("quantize=kda:int4@9", "within 0-8"),
        ("numerics@3=approx", "whole model"),
        ("numerics=half", "exact or approx"),
        ("zero=resid", "not a site"),
        ("zero@1-5=mlp_out@3", "layers twice"),
        (Quantize("kda", np.sign, layers=[0, -1]), "numbers from 0"),
        (Quantize("kda", np.sign, layers=iter([0, 1])), "a list or a range"),
        ("bits=4", "quantize=CLASS:FORMAT"),
        (Quantize("kda", lambda weights: weights[:1]), "returns its shape"),
    ],
)
def test_mistakes(runtime, part, message):
    with pytest.raises(K3Error, match=message):
        spec_of(runtime, part)


@pytest.mark.slow
@pytest.mark.parametrize("machine", [{}, {"kernels": "jax"}, {"devices": 2, "device": "cpu"}], ids=str)
def test_a_quantized_arm_is_the_model_with_those_weights(tmp_path, monkeypatch, machine):
    undrawn(monkeypatch)
    tensors = all_tensors(K3)
    for name in [name for name in tensors if name.endswith("_packed") and ("layers.2." in name or "layers.3." in name)]:
        stem = name.removesuffix("_packed")
        tensors[stem] = int3g32(decode_mxfp4(tensors.pop(name), tensors.pop(stem + "_scale")))
    head = tensors["language_model.lm_head.weight"].astype(np.float32)
    tensors["language_model.lm_head.weight"] = np.sign(head) / 8
    logits = quiet(single_file(tmp_path / "rounded", tensors), kernels="jax").logits(ids()).logits.astype(np.float64)
    nll = np.log(np.exp(logits).sum(axis=1))[:-1] - logits[np.arange(36), ids()[1:]]

    arms = {"own": ["quantize=experts:int3g32@2-3", Quantize("head", lambda weights: np.sign(weights) / 8, bits=1)]}
    result = ablate(
        K3, corpus(tmp_path, [ids()]), out=tmp_path / "out", arms=arms, generate=2, progress=False, **machine
    )
    close(positions(result, "own")["nll"][:-1], nll, 1e-3)
    base, own = result.tables["arms"].to_pylist()[::2]
    assert own["expert_bytes_per_token"] == 4 * 3 * 64 * 32 * (6 * 4.25 + 2 * 3.5) / 8
    saved = [row["bytes_per_token"] - row["expert_bytes_per_token"] for row in (base, own)]
    assert saved[0] - saved[1] == head.size * 15 / 8 and "experts:int3g32@2-3" in own["quantized"]
    assert result.tables["generations"]["token_ids"][1][0].as_py() == logits[31].argmax()


@pytest.mark.slow
def test_terms_give_the_bits_of_the_variants_and_a_double_expert_is_billed_once(tmp_path, monkeypatch):
    undrawn(monkeypatch)

    def twice(config, scores):
        return (jnp.tile(own, 2) for own in TopK(2)(config, scores))

    path, options = corpus(tmp_path, [ids()]), {"progress": False}
    arms = {"a": "k=2,numerics=approx,backbone=int8", "b": "zero=shared_out@2-3", "c": Edit.zero("shared_out@2-3")}
    crossed = ablate(K3, path, out=tmp_path / "1", arms=arms | {"d": lambda *given: tuple(twice(*given))}, **options)
    alone = ablate(K3, path, out=tmp_path / "2", top_k=2, numerics="approx", backbone="int8", **options)
    assert positions(crossed, "a")["nll"] == positions(alone, "k=2")["nll"]
    assert positions(crossed, "b")["nll"] == positions(crossed, "c")["nll"] != positions(crossed, "k=4")["nll"]
    assert crossed.summary["arms"][4]["expert_bytes_per_token"] == alone.summary["arms"][1]["expert_bytes_per_token"]

    checked = verify(K3, path, out=tmp_path / "3", arms=["decoding+int8,k=2,numerics=approx,backbone=int8"], **options)
    assert [arm["name"] for arm in checked.summary["arms"]][1:] == [
        "decoding+int8",
        "decoding+int8 (replayed)",
        arms["a"],
    ]
    assert positions(checked, arms["a"])["nll"] == positions(alone, "k=2")["nll"]
    decoding = checked.summary["arms"][1]
    assert (decoding["decoding"], decoding["backbone"], decoding["kernels"]) == (True, "int8", quiet().variant.kernels)
