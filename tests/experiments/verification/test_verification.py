import json

import ml_dtypes
import numpy as np
import pytest
from command import kimi
from decoding import forced_logits
from safetensors.numpy import save, save_file
from studies import corpus, positions, undrawn
from tiny import K3, expected, ids, quiet

from kimi_k3 import K3Error, TopK
from kimi_k3.experiments import verify
from kimi_k3.offload.generation.prompts import Prompt
from kimi_k3.offload.generation.request import Request, TeacherForcing
from kimi_k3.offload.upgrades import digests

ZEROS = np.zeros((2, 3, 288), np.float32)


@pytest.mark.slow
def test_every_arm(tmp_path):
    path = corpus(tmp_path, [ids("prompt150")[:131]])
    result = verify(K3, path, out=tmp_path / "all", progress=False)
    arms = {arm["name"]: arm for arm in result.summary["arms"]}
    for name in ("kernels", "float64", "decoding"):
        assert 0 < arms[name]["logit_error_max"] < 1e-3
        assert (arms[name]["routes_changed"], arms[name]["top1_agreement"]) == (0, 1)
    for name in ("approx", "int8", "mxfp4", "approx+int8"):
        free, replayed = arms[name], arms[f"{name} (replayed)"]
        assert replayed["routes_changed"] == 0 < free["routes_changed"]
        assert 1e-5 < replayed["kl_mean"] < free["kl_mean"]
    rows = [row for row in result.tables["margins"].to_pylist() if row["arm"] == "int8" and row["routes"]]
    assert sum(row["routes"] for row in rows) == 131 * 8
    assert rows[0]["routes_changed"] > rows[-1]["routes_changed"]

    fewer = verify(K3, path, out=tmp_path / "fewer", arms=["approx+int8"], progress=False)  # and so without float64
    for name in ("reference", "approx+int8", "approx+int8 (replayed)"):
        assert positions(fewer, name) == positions(result, name)


@pytest.mark.slow
def test_the_decoding_arm_has_the_bits_of_generation(tmp_path):
    """The engine is given the first token as if it had generated it, and is made to generate the others."""
    model, text = quiet(kernels="jax"), ids()[:12]
    request = Request(Prompt(text[:0]), model.runtime.spec, 13, TeacherForcing(text=tuple(text)), token_ids=[text[0]])
    model.runtime.run([request])
    save_file({"logits": forced_logits(request), "input_ids": text}, tmp_path / "generated")
    result = verify(K3, out=tmp_path / "out", arms=["decoding"], against=tmp_path / "generated", progress=False)
    errors = positions(result, "decoding")["logit_error"]  # exact, unlike KL, whose sums depend on a chunk's shape
    assert errors == positions(result, "against")["logit_error"] and max(errors) > 0


@pytest.mark.slow
def test_int8_in_memory_has_the_bits_of_the_stored_copy_and_goes_class_by_class(tmp_path):
    quiet(backbone="int8").logits(ids()).save(tmp_path / "stored")
    result = verify(
        K3, out=tmp_path / "out", arms=["int8", "int8:mla", "int8:head"], against=tmp_path / "stored", progress=False
    )
    assert positions(result, "int8") | {"arm": None} == positions(result, "against") | {"arm": None}
    errors = {(row["arm"], row["layer"]): row["hidden_error"] for row in result.tables["layers"].to_pylist()}
    assert errors["int8:mla", 2] < 1e-5 < 1e-3 < errors["int8:mla", 3]
    assert errors["int8:head", 8] < 1e-4 < min(positions(result, "int8:head")["logit_error"])


def test_mxfp4_in_memory_has_the_bits_of_the_stored_copy_beside_int8(tmp_path, monkeypatch):
    undrawn(monkeypatch)
    quiet(backbone="mxfp4").logits(ids()).save(tmp_path / "stored")
    result = verify(K3, out=tmp_path / "out", arms=["int8", "mxfp4"], against=tmp_path / "stored", progress=False)
    assert positions(result, "mxfp4") | {"arm": None} == positions(result, "against") | {"arm": None}


class Chosen(Exception):
    pass


def begin(tmp_path, monkeypatch, arms=None):
    """The free arms of a study that is stopped once it has taken its folder."""

    def stop(*_):
        raise Chosen

    monkeypatch.setattr("kimi_k3.experiments.sweep.study.ResumableRun", stop)
    with pytest.raises(Chosen):
        verify(K3, corpus(tmp_path, [ids("prompt5")]), out=tmp_path / "out", arms=arms, device="cpu", progress=False)
    return json.loads((tmp_path / "out/settings.json").read_text())["arms"][1::2]


def as_version_1(out):
    """No sample has the default arms. All of them route as the model does."""
    settings = json.loads((out / "settings.json").read_text())
    digest = digests.of_policy(quiet().config, TopK())
    settings |= {"version": 1, "arms": [arm | {"policy_sha256": digest} for arm in settings["arms"]]}
    del settings["history"], settings["evidence"]
    (out / "settings.json").write_text(json.dumps(settings))


def test_the_names_of_rounded_arms(tmp_path, monkeypatch):
    arms = begin(tmp_path, monkeypatch, ["approx+mxfp4", "int8:head", "mxfp4:each"])
    each = [f"mxfp4:{kind}" for kind in ("kda", "mla", "dense", "shared", "latent", "head")]
    assert [arm["backbone"] for arm in arms] == ["mxfp4", "int8:head", *each]
    assert [arm["numerics"] for arm in arms] == ["approx", *["exact"] * 7]


def test_a_study_keeps_the_default_arms_that_it_began_with(tmp_path, monkeypatch):
    earlier = ["kernels", "approx", "int8", "approx+int8", "float64", "decoding"]
    for name in ("old", "new", "other"):
        (tmp_path / name).mkdir()
    begun = begin(tmp_path / "old", monkeypatch, earlier)
    as_version_1(tmp_path / "old/out")
    for _ in range(2):
        assert begin(tmp_path / "old", monkeypatch) == begun
    for _ in range(2):
        assert {arm["name"] for arm in begin(tmp_path / "new", monkeypatch)} == {*earlier, "mxfp4", "decoding+int8"}
    begin(tmp_path / "other", monkeypatch, ["int8:head"])
    with pytest.raises(K3Error, match="differs in: arms"):
        begin(tmp_path / "other", monkeypatch)


def test_thresholds_set_the_exit_status(tmp_path):
    save_file({"logits": expected()["prompt37.logits"], "input_ids": ids()}, tmp_path / "oracle")
    command = "verify", "--model", K3, "--against", tmp_path / "oracle", "--out", tmp_path / "out", "--json"
    passed, failed = kimi(*command, "--max_kl", 1e-6, "--min_top1", 1), kimi(*command, "--max_kl", 1e-20)
    assert (passed.status, failed.status) == (0, 1)
    assert [arm["name"] for arm in json.loads(passed.out)["arms"]] == ["reference", "against"]
    assert "against: mean KL" in failed.err


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"logits": np.zeros((3, 288), np.float32)}, "no `input_ids`"),
        ({"logits": np.zeros((3, 99), np.float32), "input_ids": np.arange(3)}, "tokens, 288"),
        ({"logits": np.zeros((2, 288), np.float32), "input_ids": np.arange(3)}, "an id and a mask for each row"),
        ({"logits": ZEROS, "input_ids": np.ones((3, 2), int)}, "an id and a mask for each row"),
        ({"logits": ZEROS, "attention_mask": np.array([[1, 0, 1], [1, 1, 1]])}, "one unbroken run"),
        ({"logits": ZEROS, "attention_mask": np.full((2, 3), 2)}, "1 for a token"),
        ({"logits": np.full((3, 288), np.nan, np.float32), "input_ids": np.arange(3)}, "not finite"),
    ],
)
def test_outside_logits_that_do_not_fit(tmp_path, tensors, message):
    save_file(tensors, tmp_path / "theirs")
    with pytest.raises(K3Error, match=message):
        verify(K3, out=tmp_path / "out", against=tmp_path / "theirs", progress=False)


def padded(side):
    """Two of the oracle's prompts, padded as an engine would, with NaN for the padding's logits."""
    batch = {"logits": np.full((2, 37, 288), np.nan, np.float32), "input_ids": np.full((2, 37), -100)}
    batch["attention_mask"] = np.zeros((2, 37), np.int64)
    for row, prompt in enumerate(["prompt5", "prompt37"]):
        place = slice(-len(ids(prompt)), None) if side == "left" else slice(len(ids(prompt)))
        for array, values in zip(batch.values(), (expected()[f"{prompt}.logits"], ids(prompt), 1), strict=True):
            array[row, place] = values
    return batch


@pytest.mark.parametrize(
    ("name", "side", "dtype", "most"),
    [
        ("theirs.safetensors", "left", np.float32, 1e-6),
        ("theirs.safetensors", "right", ml_dtypes.bfloat16, 1e-3),
        ("theirs.NPZ", "right", np.float16, 1e-5),
        ("theirs.npz", "left", ml_dtypes.bfloat16, 1e-3),
    ],
)
def test_a_padded_batch_from_another_engine(tmp_path, monkeypatch, name, side, dtype, most):
    undrawn(monkeypatch)
    batch = padded(side)
    batch["logits"] = batch["logits"].astype(dtype)
    with (tmp_path / name).open("wb") as file:
        file.write(save(batch)) if "safe" in name else np.savez_compressed(file, **batch)
    summary = verify(K3, out=tmp_path / "out", against=tmp_path / name, max_kl=most, progress=False).summary
    assert (summary["failures"], summary["corpus"]["documents"], summary["corpus"]["tokens"]) == ([], 2, 42)


def test_a_batch_of_bare_logits_must_have_a_sequence_for_each_document(tmp_path, monkeypatch):
    undrawn(monkeypatch)
    np.save(path := tmp_path / "theirs.npy", [expected()[f"{name}.logits"][:5] for name in ("prompt5", "prompt37")])

    def run(documents):
        return verify(K3, corpus(tmp_path, documents), out=tmp_path / "out", against=path, max_kl=1e-6, progress=False)

    with pytest.raises(K3Error, match=r"sequences of \[5, 5\] tokens"):
        run([[*ids("prompt5"), *ids()[:5]]])
    assert run([ids("prompt5"), ids()[:5]]).summary["failures"] == []
    for array, message in (np.asfortranarray(ZEROS), "Fortran order"), (np.array([{}]), "not a NumPy file of numbers"):
        np.save(path, array)
        with pytest.raises(K3Error, match=message):
            run([ids()])


@pytest.mark.slow
def test_replayed_routes_keep_the_weights_of_a_policy(tmp_path):
    options = {"arms": ["kernels"], "policy": "share=0.6,renormalize=off", "progress": False}
    result = verify(K3, corpus(tmp_path, [ids()]), out=tmp_path / "out", **options)
    assert [arm["kl_mean"] < 1e-7 and not arm["as_released"] for arm in result.summary["arms"]] == [True] * 3


def test_a_sequence_that_the_file_holds_whole_is_not_cut(tmp_path, monkeypatch):
    undrawn(monkeypatch)
    quiet().logits(ids()).save(tmp_path / "ours")
    np.save(tmp_path / "bare.npy", expected()["prompt37.logits"])

    def run(name, documents, **options):
        path, out = corpus(tmp_path, documents), tmp_path / f"out-{name}"
        return verify(K3, path, out=out, against=tmp_path / name, max_kl=1e-6, progress=False, **options).summary

    with pytest.raises(K3Error, match=r"sequences of \[37\] tokens, and the corpus has documents of \[20, 17\]"):
        run("ours", [ids()[:20], ids()[20:]])
    with pytest.raises(K3Error, match="whole or in windows"):
        run("bare.npy", [ids()], seq_len=16)
    for summary in run("ours", [ids()], seq_len=16), run("bare.npy", [ids()]):
        assert (summary["failures"], summary["corpus"]["documents"]) == ([], 1)


def test_log_probabilities_are_as_good_as_logits_and_probabilities_are_refused(tmp_path, monkeypatch):
    undrawn(monkeypatch)
    logits = expected()["prompt37.logits"]
    normalised = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    normalised[5, normalised[5].argmin()] -= 0.5
    save_file({"logits": normalised, "input_ids": ids()}, tmp_path / "theirs")
    errors = positions(verify(K3, out=tmp_path / "out", against=tmp_path / "theirs", progress=False), "against")
    assert errors["logit_error"] == pytest.approx(0.5 * (np.arange(37) == 5), abs=1e-3)
    save_file({"logits": np.exp(normalised), "input_ids": ids()}, tmp_path / "theirs")
    with pytest.raises(K3Error, match="holds probabilities"):
        verify(K3, out=tmp_path / "other", against=tmp_path / "theirs", progress=False)
