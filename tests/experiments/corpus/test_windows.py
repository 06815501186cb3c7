"""Joining rows and cutting texts, against the formulas that papers use."""

import numpy as np
import pytest
from corpora import CORPORA, read, texts, tokens, turns
from hypothesis import given
from hypothesis import strategies as st
from studies import undrawn
from tiny import K3, ids, quiet

from kimi_k3 import K3Error
from kimi_k3.experiments import ablate

LINES = CORPORA / "line_rows/test-00000-of-00001.parquet"


def hugging_face(count, length, stride):
    """Each window's start and stop, and its first scored token, as in transformers' guide to perplexity."""
    scored_to = 0
    for start in range(0, count, stride):
        stop = min(start + length, count)
        yield start, stop, max(start + 1, scored_to)
        if (scored_to := stop) == count:
            return


def llama_cpp(count, length):
    """Whole chunks only. The logits from the middle on are scored, each against the token after it."""
    return ((start, start + length, start + length // 2 + 1) for start in range(0, count // length * length, length))


def test_joined_rows_are_the_text_that_papers_score():
    assert tokens(LINES, join=True, seq_len=32) == tokens(CORPORA / "line_rows/joined.txt", seq_len=32)
    assert len(read(LINES)) == 5


def test_each_domain_and_group_is_joined_by_itself():
    rows = [{"text": f"Row {n}", "domain": "ab"[n % 2], "page": n // 4} for n in range(6)]
    assert texts(rows, join=True) == ["Row 0\n\nRow 2\n\nRow 4", "Row 1\n\nRow 3\n\nRow 5"]
    assert texts(rows, join=True, group_by="page") == ["Row 0\n\nRow 2", "Row 1\n\nRow 3", "Row 4", "Row 5"]


@given(st.lists(st.integers(1, 30), min_size=1, max_size=6), st.integers(2, 12), st.integers(1, 12), st.integers(2, 40))
def test_windows_do_not_depend_on_rows_or_slices(lengths, length, stride, slice_size):
    text = np.arange(sum(lengths) + 1)
    rows = [part.tolist() for part in np.split(text, np.cumsum(lengths)[:-1])]

    def windows(**options):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("kimi_k3.experiments.corpus.slices.MAX_SLICE", slice_size)
            found = [d for d in read(rows, length, join=True, **options) if len(d.ids) > 1]
        return [(d.ids[0], d.ids[-1] + 1, d.targets[1:][d.targets[1:] >= 0][0]) for d in found]

    expected = hugging_face(len(text), length, stride := min(stride, length))
    assert windows(stride=stride) == [(start, stop, first) for start, stop, first in expected if first < stop]
    if len(text) >= length > 2:
        assert windows(context=length // 2 + 1) == list(llama_cpp(len(text), length))


@pytest.mark.parametrize(
    ("options", "formula"),
    [({"stride": 6}, hugging_face(37, 16, 6)), ({"context": 9}, llama_cpp(37, 16))],
    ids=["Hugging Face", "llama.cpp"],
)
def test_perplexity_is_the_formulas(tmp_path, monkeypatch, options, formula):
    undrawn(monkeypatch)
    text, model, losses = list(ids()), quiet(), []
    for start, stop, first in formula:
        logits = model.logits(text[start:stop]).logits.astype(np.float64)
        losses += [
            np.logaddexp.reduce(logits[n - start - 1]) - logits[n - start - 1, text[n]] for n in range(first, stop)
        ]
    rows = [text[:20], text[20:]]
    [baseline, *_] = ablate(
        K3, rows, out=tmp_path / "out", top_k=4, join=True, seq_len=16, progress=False, **options
    ).summary["arms"]
    assert baseline["positions"] == len(losses)
    assert baseline["perplexity"] == pytest.approx(np.exp(np.mean(losses)), 1e-5)


def test_a_sample_has_whole_windows():
    drawn = read(CORPORA / "two_books", 64, 600, context=33)
    assert [(len(d.ids), d.scored.sum()) for d in drawn] == [(64, 31)] * 9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"join": True}, "--join is for plain texts"),
        ({"stride": 8}, "--stride and --context are for plain texts"),
        ({"stride": 513}, "stride must be from 1"),
        ({"context": 512}, "context must be from 0"),
        ({"group_by": "page"}, "no value of 'page' to group by"),
    ],
)
def test_flags_that_do_not_fit(options, message):
    with pytest.raises(K3Error, match=message):
        read([turns("Q", "A")], **options)
