import json
import struct

import numpy as np
import pytest
from command import kimi
from studies import corpus, positions, undrawn
from tiny import DATA, K3, ids, one_item_a_wave, quiet

from kimi_k3 import K3Error
from kimi_k3.experiments import verify
from kimi_k3.experiments.verification.clipped import ClippedSlice, Position

SAMPLE = DATA / "outside/llama_kld/base.kld"
BOS = json.loads((K3 / "config.json").read_text())["text_config"]["bos_token_id"]


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits.astype(np.float64), axis=-1, keepdims=True)


def coded(logits):
    """A row's step, floor and codes."""
    values = log_softmax(logits)
    floor = max(values.min(), values.max() - 16)
    step = (values.max() - floor) / 65_535
    return np.float32(step), np.float32(floor), np.rint((values.clip(floor) - floor) / step).astype("<u2")


def write(path, tokens, logits):
    """`logits` is [chunks, tokens, vocabulary]."""
    chunks, length, vocabulary = logits.shape
    rows = map(coded, logits[:, length // 2 : -1].reshape(-1, vocabulary))
    contents = struct.pack("<8s3i", b"_logits_", length, vocabulary, chunks) + np.asarray(tokens, "<i4").tobytes()
    path.write_bytes(contents + b"".join(part.tobytes() for row in rows for part in row))
    return path


def run(tmp_path, path, **options):
    return verify(K3, out=tmp_path / "out", against=path, progress=False, **options)


def test_the_sample(tmp_path):
    done = kimi("verify", "--against", SAMPLE, "--out", tmp_path, "--max_kl", 1e-6, "--min_top1", 1)
    assert (done.status, "clips log-probabilities" in " ".join(done.out.split())) == (0, True)
    for arm in json.loads((tmp_path / "summary.json").read_text())["arms"]:
        assert (round(arm["perplexity"], 2), arm["positions"], arm["logit_error_max"] < 1e-3) == (18.53, 14, True)


@pytest.mark.parametrize("has_bos", [False, True])
def test_chunks_begin_with_bos_if_the_text_does(tmp_path, monkeypatch, has_bos):
    """The chunks are longer than the runner's, and have an odd length."""
    undrawn(monkeypatch)
    tokens = np.stack([ids("prompt150")[:141], ids("prompt150")[::-1][:141]])
    tokens[0, 0] = BOS if has_bos else 7
    given = np.where((np.arange(141) == 0) & has_bos, BOS, tokens)
    logits = np.stack([result.logits for result in quiet(kernels="jax").logits_batch(list(given))])
    with one_item_a_wave():
        result = run(tmp_path, write(tmp_path / "base", tokens, logits))
    reference, theirs = result.summary["arms"]
    assert (theirs["positions"], theirs["kl_max"] < 1e-6, theirs["top1_agreement"]) == (140, True, 1)
    losses = -np.take_along_axis(log_softmax(logits[:, 70:-1]), tokens[:, 71:, None], axis=2)
    assert reference["perplexity"] == pytest.approx(np.exp(losses.mean()))
    assert positions(result, "against")["position"] == [*range(141)] * 2


def test_an_engine_that_is_wrong_has_its_kl_and_its_clipped_targets_counted(tmp_path, monkeypatch):
    undrawn(monkeypatch)
    ours = quiet(kernels="jax").logits(ids()).logits
    theirs = ours + np.random.default_rng(0).normal(0, 0.5, ours.shape)
    theirs[20, ids()[21]] = -40
    path = write(tmp_path / "base", [ids()] * 2, np.stack([theirs] * 2))
    result = run(tmp_path, path, max_tokens=73)
    exact = (np.exp(log_softmax(ours)) * (log_softmax(ours) - log_softmax(theirs))).sum(axis=1)
    assert positions(result, "against")["kl"][21:36] == pytest.approx(exact[21:36], abs=2e-4)
    assert (result.summary["corpus"]["documents"], "1 scored token clipped" in result.summary["arms"][1]["caveat"]) == (
        1,
        True,
    )


def figures_at_full_size(ours, theirs):
    step, floor, codes = coded(theirs)
    position = Position()
    for first in range(0, len(ours), 16_384):
        some = codes[first : first + 16_384]
        position.add(
            first, ours[first : first + 16_384], ClippedSlice(floor + step * some.astype(float), some > 0, step), 3
        )
    return position.figures()


def test_clipping_adds_nothing_to_the_kl_at_k3s_vocabulary_and_hides_no_favourite():
    logits = np.random.default_rng(0).normal(0, 2, 163_840)
    logits[[100_000, 3]] = 24, 22
    step, floor, codes = coded(logits)
    at_the_floor = np.exp(log_softmax(logits)) @ (log_softmax(logits) - log_softmax(floor + step * codes))
    same = figures_at_full_size(logits, logits)
    assert same["kl"] < 1e-8 < 1e-2 < at_the_floor
    assert (same["top1"], same["logit_error"] < 2e-4) == (100_000, True)
    assert same["nll"] == pytest.approx(-log_softmax(logits)[3], abs=2e-4)
    favouring = np.where(np.arange(163_840) == 7, 30, logits)
    assert figures_at_full_size(favouring, logits)["kl"] > 8


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda whole: whole[:12], "ends within its header"),
        (lambda whole: whole[:-2], "Did llama-perplexity finish"),
        (lambda whole: whole + b"\0\0", "2 chunks of 16 tokens take"),
        (lambda whole: whole[:8] + struct.pack("<i", 2) + whole[12:], "scores no position"),
        (lambda whole: whole[:12] + struct.pack("<i", 288) + whole[16:], "vocabulary of 288"),
        (lambda whole: whole[:20] + struct.pack("<i", -1) + whole[24:], "must be integers from 0 to 4095"),
        (lambda whole: whole[:-8200] + bytes(8200), "position 14 of chunk 1 does not hold log-probabilities"),
        (lambda whole: whole[:-8192] + bytes(8192), "position 14 of chunk 1"),
        (lambda whole: whole[:148] + struct.pack("<f", np.nan) + whole[152:], "position 8 of chunk 0"),
    ],
)
def test_a_file_that_does_not_fit(tmp_path, change, cause):
    (tmp_path / "base").write_bytes(change(SAMPLE.read_bytes()))
    with pytest.raises(K3Error, match=cause):
        verify(out=tmp_path / "out", against=tmp_path / "base", progress=False)


def test_its_chunks_are_neither_replaced_nor_cut(tmp_path):
    with pytest.raises(K3Error, match="has its own tokens"):
        verify(corpus=corpus(tmp_path, [ids()]), out=tmp_path / "out", against=SAMPLE)
    with pytest.raises(K3Error, match="at least 16"):
        verify(out=tmp_path / "out", against=SAMPLE, max_tokens=15)
