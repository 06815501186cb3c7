"""The baseline's perplexity on k3-nano for corpora in published shapes. Each figure is that of the plain shape."""

import json

import pytest
from command import kimi
from corpora import CORPORA
from studies import undrawn


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags", "perplexity"),
    [
        ("inline_think/rows.jsonl", "", 6.92),
        ("packed/position_ids.jsonl", "", 13.6),
        ("thinking_false.csv", "", 3.03),
        ("thinking_false.csv", "--ignore thinking", 3.03),
        ("line_rows/test-00000-of-00001.parquet", "--join", 397),
    ],
)
def test_the_command_gives_the_right_figure(tmp_path, monkeypatch, name, flags, perplexity):
    undrawn(monkeypatch)
    run = kimi("ablate", "--corpus", CORPORA / name, *flags.split(), "--top_k", 16, "--out", tmp_path / "out", "--json")
    assert json.loads(run.out)["arms"][0]["perplexity"] == pytest.approx(perplexity, rel=4e-3)
