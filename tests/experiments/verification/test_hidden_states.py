import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file
from studies import corpus, positions, undrawn
from tiny import K3, all_tensors, edit_json, expected, ids, quiet, single_file

from kimi_k3 import K3Error
from kimi_k3.experiments import verify
from kimi_k3.experiments.verification.opening import open_outside
from kimi_k3.offload.checkpoint.index import HEAD_ROWS
from kimi_k3.offload.installer.opening import open_checkpoint

HIDDEN = expected()["prompt37.final_hidden"]


@pytest.fixture(autouse=True)
def _undrawn(monkeypatch):
    undrawn(monkeypatch)


def run(tmp_path, path, model=K3, **options):
    return verify(model, out=tmp_path / "out", against=path, progress=False, **options)


def data_set(folder, contexts):
    """`contexts` has the contents of each JSON file, and its hidden states. Either may be None."""
    for name in ("tokens", "reference-hidden"):
        (folder / name).mkdir(parents=True)
    for number, (tokens, hidden) in enumerate(contexts):
        if tokens is not None:
            (folder / f"tokens/context-{number:04}.json").write_text(json.dumps(tokens))
        if hidden is not None:
            save_file({"hidden_states": hidden}, folder / f"reference-hidden/hidden_{number:04}.safetensors")
    return folder


@pytest.mark.parametrize(
    ("arrays", "count"),
    [
        ({"hidden_states": HIDDEN, "input_ids": ids()}, 37),
        ({"hidden_states": HIDDEN[:-1], "input_ids": ids()[None]}, 36),
        ({"hidden_states": np.stack([HIDDEN[:-1]] * 2), "input_ids": np.stack([ids()] * 2)}, 72),
        (
            {
                "hidden_states": np.pad(HIDDEN, ((3, 0), (0, 0)), constant_values=np.nan)[None],
                "input_ids": np.pad(ids(), (3, 0))[None],
                "attention_mask": np.arange(40)[None] >= 3,
            },
            37,
        ),
    ],
)
def test_the_oracles_hidden_states_give_its_logits(tmp_path, arrays, count):
    np.savez(tmp_path / "theirs.npz", **arrays)
    reference, theirs = run(tmp_path, tmp_path / "theirs.npz").summary["arms"]
    assert (theirs["positions"], theirs["logit_error_max"] < 1e-3, theirs["top1_agreement"]) == (count, True, 1)
    assert theirs["perplexity"] == pytest.approx(reference["perplexity"], rel=1e-4)


def test_hidden_states_go_with_a_corpus_and_an_error_in_one_shows_at_its_position(tmp_path):
    save_file({"hidden_states": np.where(np.arange(37)[:, None] == 9, -HIDDEN, HIDDEN)}, tmp_path / "theirs")
    result = run(tmp_path, tmp_path / "theirs", corpus=corpus(tmp_path, [ids()]))
    assert np.flatnonzero(np.array(positions(result, "against")["kl"]) > 1e-6).tolist() == [9]


def test_a_folder_of_contexts_with_a_head_of_several_slices(tmp_path):
    """The first context ends with a chunk of one token, which has no row. The last has not been downloaded."""
    tensors, vocabulary = all_tensors(K3), HEAD_ROWS + 32
    for name in (name for name in tensors if "embed_tokens" in name or "lm_head" in name):
        tensors[name] = np.random.default_rng(0).choice(tensors[name].ravel(), (vocabulary, 56))
    model = single_file(tmp_path / "model", tensors)
    edit_json(model / "config.json", lambda raw: raw["text_config"].update(vocab_size=vocabulary))
    texts = [ids("prompt150")[:129].tolist(), [*ids().tolist(), vocabulary - 1]]
    with quiet(model, kernels="jax") as loaded:
        hidden = [loaded.logits(text, capture=["final"]).captured["final"][:-1] for text in texts]
        rounded = [states.astype(ml_dtypes.bfloat16) for states in hidden]
        logits = loaded.unembed(np.concatenate(rounded).astype(np.float32)).astype(np.float64)
    folder = data_set(tmp_path / "set", [*zip(texts, rounded, strict=True), (texts[1], None)])
    result = run(tmp_path, folder, model)
    losses = np.logaddexp.reduce(logits, axis=1) - logits[np.arange(165), texts[0][1:] + texts[1][1:]]
    assert [loss for loss in positions(result, "against")["nll"] if loss is not None] == pytest.approx(losses, abs=1e-4)
    theirs = result.summary["arms"][1]
    assert (theirs["documents"], theirs["positions"], 0 < theirs["kl_max"] < 1e-3) == (2, 165, True)


def test_hidden_states_beside_logits_are_not_opened(tmp_path):
    logits = expected()["prompt37.logits"]
    np.savez(tmp_path / "theirs.npz", logits=logits, input_ids=ids(), hidden_states=np.array([{}]))
    assert open_outside(tmp_path / "theirs.npz", open_checkpoint(K3)).caveat() is None


def test_the_head_counts_against_the_budget(tmp_path):
    save_file({"hidden_states": HIDDEN, "input_ids": ids()}, tmp_path / "theirs")
    with quiet() as model:
        before = model.runtime.standing
        open_outside(tmp_path / "theirs", model.runtime.checkpoint).collectors(1, model.runtime)
        assert model.runtime.standing.host_bytes - before.host_bytes >= 2 * 288 * 56
        assert model.runtime.standing.workspace_bytes - before.workspace_bytes >= 2 * 288 * 56


TEXT = ids().tolist()


@pytest.mark.parametrize(
    "tokens", [TEXT, [TEXT], {"input_ids": [TEXT]}, {"tokens": 37, "token_ids": TEXT}, {"tokens": TEXT, "ids": TEXT}]
)
def test_the_shapes_of_a_file_of_tokens(tmp_path, tokens):
    outside = open_outside(data_set(tmp_path, [(tokens, HIDDEN[:-1])] * 3), open_checkpoint(K3))
    assert [document.ids.tolist() for document in outside.as_corpus(110)] == [TEXT] * 2


@pytest.mark.parametrize(
    ("tokens", "hidden", "cause"),
    [
        (TEXT, None, "must hold reference-hidden/hidden_0000.safetensors"),
        (None, HIDDEN, "context-0000.json is missing"),
        ({"text": "It was"}, HIDDEN, "must hold a list of two integers or more"),
        ({"ids": TEXT, "tokens": TEXT[::-1]}, HIDDEN, "different lists of ids"),
        ([*TEXT[1:], 288], HIDDEN, "integers from 0 to 287"),
        ([*TEXT[1:], 2**70], HIDDEN, "integers from 0 to 287"),
        (TEXT, HIDDEN[:-2], "has 37 ids"),
        (TEXT, HIDDEN[:36].reshape(2, 18, 56), "has 37 ids"),
        (TEXT, HIDDEN[:, :8].copy(), r"\[tokens, 56\]"),
        (TEXT, HIDDEN * np.inf, "not finite"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_folder_that_does_not_fit(tmp_path, tokens, hidden, cause):
    with pytest.raises(K3Error, match=cause):
        run(tmp_path, data_set(tmp_path / "set", [(tokens, hidden)]))
