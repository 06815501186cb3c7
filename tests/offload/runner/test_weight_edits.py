"""Reading and changing weights. The truth is a checkpoint that has the changed weights."""

from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest
from sited import in_memory
from studies import corpus, positions, undrawn
from tiny import DATA, K3, LAYER, all_tensors, close, decode_mxfp4, ids, quiet, single_file
from variants import draw, factors, lora, mean_kl, without_reads

from kimi_k3 import K3Error, LowRank, WeightEdit, forward
from kimi_k3.changes import AddFactors
from kimi_k3.experiments import Quantize, ablate
from kimi_k3.weight_names import short_name

slow = pytest.mark.slow
CONFIG = in_memory()[0]
OUTPUT = "layers.5.self_attn.o_proj"
NAMES = ["k3-tiny", "linear-tiny", "k31-tiny"]


def in_floats(name):
    """A checkpoint's tensors, with the experts decoded."""
    tensors = all_tensors(DATA / name)
    for key in [key.removesuffix("_packed") for key in tensors if key.endswith("_packed")]:
        tensors[key] = decode_mxfp4(tensors.pop(f"{key}_packed"), tensors.pop(f"{key}_scale"))
    return {key: array.astype(np.float32) for key, array in tensors.items()}


def checkpoint_with(folder, name, changes):
    tensors = in_floats(name)
    new = {key: changes[short_name(key)](array) for key, array in tensors.items() if short_name(key) in changes}
    assert len(new) == len(changes)
    return single_file(folder, tensors | new, DATA / name)


def tilted(weight, name):
    return weight * (1 + jnp.sin(len(name) + jnp.arange(weight.shape[1])) / 4)


def test_the_names_and_the_weights_are_the_checkpoints():
    model, tensors = quiet(), in_floats("k3-tiny")
    names = model.weight_names()
    matrices = {short_name(key) for key, array in tensors.items() if key.startswith("language") and array.ndim == 2}
    assert len(names) == len(set(names)) and set(names) == {
        name for name in matrices if not name.endswith(("embed_tokens", "res_proj"))
    }
    assert model.weight_names("layers.5.*.experts.3?.w2") == [
        f"layers.5.block_sparse_moe.experts.{n}.w2" for n in (30, 31)
    ]
    for name in (
        OUTPUT,
        "layers.5.block_sparse_moe.gate",
        "layers.5.block_sparse_moe.experts.7.w1",
        "layers.5.input_layernorm",
    ):
        found = model.weight(name)
        assert found.dtype == np.float32 and np.array_equal(found, tensors[f"{LAYER}{name[6:]}.weight"])
    assert np.array_equal(
        quiet(edits=WeightEdit(OUTPUT, lambda weight, name: -weight)).weight(OUTPUT), -model.weight(OUTPUT)
    )


@slow
@pytest.mark.parametrize("name", NAMES)
def test_edits_give_the_logits_of_a_checkpoint_with_those_weights(name, tmp_path):
    model, prompt = quiet(DATA / name), ids(name=name)
    mapped = ["layers.[03].*", "layers.2.*.experts.1?.w2", "layers.1.*.gate", "lm_head"]
    pairs = factors(
        model.config, "layers.[23].self_attn.*", "layers.2.*moe.[grs]*", "layers.2.*.experts.?2.*", "lm_head"
    )
    edits = [*(WeightEdit(pattern, tilted) for pattern in mapped), *lora(pairs)]
    is_mapped = {one for pattern in mapped for one in model.weight_names(pattern)}

    def change(one):
        added = pairs[one]["b"] @ pairs[one]["a"] if one in pairs else 0
        return lambda weight: np.asarray(tilted(weight, one) if one in is_mapped else weight) + added

    other = quiet(checkpoint_with(tmp_path / "new", name, {one: change(one) for one in {*is_mapped, *pairs}}))
    true = other.logits(prompt).logits
    assert abs(true - model.logits(prompt).logits).max() > 0.1
    close(model.logits(prompt, edits=edits).logits, true, 5e-4)
    close(forward(*in_memory(name), prompt, edits=edits).logits, true, 5e-4)
    options = {"max_tokens": 4, "ignore_eos": True}
    close(model.generate(prompt, edits=edits, **options).logprobs, other.generate(prompt, **options).logprobs, 5e-4)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("k3-tiny", {}),
        pytest.param("k3-tiny", {"numerics": "approx", "backbone": "int8"}, marks=slow),
        pytest.param("k3-tiny", {"kernels": "jax"}, marks=slow),
        pytest.param("k31-tiny", {"numerics": "approx"}, marks=slow),
        pytest.param("linear-tiny", {}, marks=slow),
    ],
    ids=str,
)
def test_an_adapter_that_starts_at_zero_changes_no_bit(name, options):
    model, prompt = quiet(DATA / name, **options), ids("prompt150", name)
    edits = lora(factors(model.config, "layers.[03].*", "layers.2.[sb]*[!0-9]", "lm_head", scale=0))
    assert np.array_equal(model.logits(prompt, edits=edits).logits, model.logits(prompt).logits)
    plain, adapted = (model.generate(prompt, max_tokens=4, ignore_eos=True, edits=own) for own in ([], edits))
    assert plain.logprobs == adapted.logprobs


@slow
def test_as_arms_beside_a_rounding_in_their_order(tmp_path, monkeypatch):
    def coarse(weight):
        return np.round(weight * 1024) / 1024

    pairs = factors(CONFIG, "layers.3.self_attn.o_proj", scale=0.002)
    rounding, same = (
        Quantize("mla", coarse, layers=[3]),
        WeightEdit("layers.3.self_attn.*", lambda w, _: jnp.round(w * 1024) / 1024),
    )
    arms = {"before": [*lora(pairs), rounding], "after": [rounding, *lora(pairs)], "adapter": lora(pairs)}
    undrawn(monkeypatch)
    result = ablate(K3, corpus(tmp_path, [ids()]), out=tmp_path / "out", arms=arms)
    plain = forward(*in_memory(), ids()).logits
    for name, edits in arms.items():
        logits = forward(*in_memory(), ids(), edits=[same if edit is rounding else edit for edit in edits]).logits
        assert np.mean(positions(result, name)["kl"]) == pytest.approx(mean_kl(plain, logits), rel=2e-3)
    assert len({arm["kl_mean"] for arm in result.summary["arms"]}) == 4


def test_arrays_count_as_they_are_when_a_call_begins():
    model, [(name, pair)] = quiet(), factors(CONFIG, OUTPUT).items()
    edits, options = LowRank(name, pair["a"], pair["b"]), {"max_tokens": 1, "reuse": True}
    first = model.generate(ids(), edits=edits, **options)
    pair["b"] *= 0
    second = model.generate(ids(), edits=edits, **options)
    assert first.logprobs != second.logprobs == model.generate(ids(), max_tokens=1).logprobs
    assert not first.variant.as_released and OUTPUT in str(first.variant)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (WeightEdit("layers.5.self_attn.oproj", tilted), f"nearest names are {OUTPUT}"),
        (WeightEdit("o_proj", tilted), r"Did you mean '\*o_proj'"),
        (WeightEdit(f"language_model.model.{OUTPUT}.weight", tilted), f"Did you mean '{OUTPUT}'"),
        (WeightEdit("embed_tokens", tilted), "edit the site `embedding`"),
        (WeightEdit(OUTPUT, lambda weight, name: weight[1:]), "turned the shape"),
        (WeightEdit(OUTPUT, lambda weight: weight), "function of `weight` and `name`"),
        (WeightEdit(OUTPUT, lambda weight, name: np.sort(weight)), "must be a JAX function"),
        (WeightEdit(OUTPUT, lambda weight, name: None), "must return an array"),
        (LowRank(OUTPUT, draw(2, 7), draw(56, 2)), r"needs a \[rank, \d+\] and b \[56, rank\]"),
        (LowRank(OUTPUT, "a", "b"), "array of real numbers"),
    ],
)
def test_a_wrong_edit_is_refused_before_any_weight_is_read(edit, message):
    with without_reads(model := quiet()), pytest.raises(K3Error, match=message):
        model.logits(ids(), edits=edit)


def test_an_edit_that_makes_nan_is_an_error():
    with pytest.raises(K3Error, match="NaN"):
        quiet().logits(ids("prompt5"), edits=WeightEdit(OUTPUT, lambda weight, name: jnp.sqrt(weight)))


def test_factors_join_a_resident_matrix_once_and_stay_with_their_call():
    model = quiet()
    first, second = (lora(factors(CONFIG, OUTPUT, seed=seed)) for seed in (0, 1))

    def logprobs(model, edits):
        return model.generate([5], max_tokens=6, ignore_eos=True, edits=edits).logprobs

    with mock.patch.object(AddFactors, "apply", autospec=True, side_effect=AddFactors.apply) as joined:
        before = logprobs(model, first)
    assert joined.call_count <= 2  # for the prompt's kernels, and for those of decoding
    assert before != logprobs(model, second) == logprobs(quiet(), second)
