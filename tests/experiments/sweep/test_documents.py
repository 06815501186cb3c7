"""What a study keeps and shows of its documents."""

import json
import shutil

import pytest
from command import kimi
from corpora import CORPORA, MODEL, save_lines, turns
from studies import undrawn
from tiny import K3, ids

from kimi_k3 import K3Error
from kimi_k3.experiments import ablate, write_report
from kimi_k3.experiments.corpus import stored
from kimi_k3.experiments.corpus.documents import corpus_hash
from kimi_k3.experiments.corpus.options import Options
from kimi_k3.experiments.corpus.preview import preview
from kimi_k3.experiments.corpus.reading import Reading
from kimi_k3.experiments.report import first_document
from kimi_k3.experiments.sweep.documents import draw_documents
from kimi_k3.experiments.sweep.store import Store
from kimi_k3.offload.installer.opening import open_checkpoint

ROWS = [{"ids": [int(token) for token in ids()[n : n + 6]], "page": n // 2} for n in range(6)]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def as_a_release_left_it(folder, name, max_tokens, digest):
    """The digests are those that commit 20bc4ac stored."""
    (folder / "settings.json").write_text(json.dumps({"study": "ablate", "corpus": digest}))
    reading = Reading(CORPORA / name, MODEL, Options(max_tokens=max_tokens))
    return draw_documents("ablate", reading, Store(folder), lambda value: value).documents


@pytest.mark.parametrize(
    ("name", "max_tokens", "digest"),
    [
        ("inline_think/right.jsonl", None, "0292f274e3c214cf414be7d1a5d1822abb1d263256c0c549ac19a3fd4b3a32d1"),
        ("inline_think/right.jsonl", 290, "8a4c35b070ad4f49ea603c4bb36cd3edd664acf2df34cf3b29c3d399881b31a4"),
        ("two_books", 600, "242970fe3daeece87593570c136fdb2f4a6ed9dfb10485a321274516855365e4"),
    ],
)
def test_a_released_study_keeps_its_documents(tmp_path, name, max_tokens, digest):
    assert corpus_hash(as_a_release_left_it(tmp_path, name, max_tokens, digest)) == digest


@pytest.mark.parametrize(
    ("name", "max_tokens", "digest", "why"),
    [
        ("messages.jsonl", None, "035143aa8dd73d9cd06e65692fdb46bbb0ae459d53acf4a153dc4a6c76164978", "Thinking is off"),
        ("long_chats.jsonl", 1000, "03e190bab2d9e38341ad4881b4c31409cf2f26b2ae54e67af3987cb3265507d6", "misread"),
        (
            "packed/seq_lengths.jsonl",
            None,
            "4d07f2cbbddeeabaf261b4ff46d5a72dbd17d0780b06396c4c6aa6144b4064f9",
            "Packed",
        ),
        ("pointer.txt", None, "0becf10c0b0643d2ff37e3786f9ff5adf768b765ca1ce7695cb6aac49d831e08", "Git LFS"),
    ],
)
def test_one_that_misread_its_corpus_is_not_resumed(tmp_path, name, max_tokens, digest, why):
    with pytest.raises(K3Error, match=f"{why}.*not resumed, and its folder is left as it is"):
        as_a_release_left_it(tmp_path, name, max_tokens, digest)
    assert [path.name for path in tmp_path.iterdir()] == ["settings.json"]


@pytest.mark.parametrize("kind", ["file", "generator"])
def test_a_later_sampler_does_not_strand_a_study_and_another_corpus_is_refused(tmp_path, monkeypatch, kind):
    undrawn(monkeypatch)

    def run(rows, **options):
        corpus = save_lines(tmp_path / "rows.jsonl", rows) if kind == "file" else iter(rows)
        return ablate(K3, corpus, out=tmp_path / "out", top_k=2, progress=False, **{"max_tokens": 18} | options)

    first = run(ROWS).summary
    monkeypatch.setattr("kimi_k3.experiments.corpus.sampling.ROW_STEP", 0.27)
    again = run(ROWS).summary
    assert again["arms"] == first["arms"] and "tokens that it drew" in again["corpus"]["notes"][-1]
    before = contents(tmp_path / "out")
    for rows, options in (ROWS[1:], {}), (ROWS, {"max_tokens": 12}):
        with pytest.raises(K3Error, match="differs in: corpus"):
            run(rows, **options)
    assert contents(tmp_path / "out") == before


def test_stored_documents_keep_their_masks_groups_and_images(tmp_path):
    shutil.copy(K3 / "image.png", tmp_path)
    rows = [{"ids": ids("image"), "image": "image.png", "page": 1}, {"ids": [1, 2], "loss_mask": [0, 1], "page": 2}]
    path = save_lines(tmp_path / "rows.jsonl", [row | {"ids": list(map(int, row["ids"]))} for row in rows])
    reading = Reading(path, model := open_checkpoint(K3), Options(group_by="page"))
    stored.write_documents(tmp_path, documents := reading.documents(), stored.Origin.of(reading, documents))
    found = stored.read_documents((tmp_path / stored.FILE).read_bytes(), model)
    assert corpus_hash(found) == corpus_hash(documents) and [document.group for document in found] == ["1", "2"]
    assert stored.read_origin(tmp_path).is_given_again(reading)
    (tmp_path / "image.png").write_bytes(b"another")
    assert not stored.read_origin(tmp_path).is_given_again(reading)


def test_a_plan_shows_the_first_document_and_counts_later_stages(tmp_path):
    path = save_lines(tmp_path / "rows.jsonl", [{"messages": turns("Why?\x1b[2J", "So."), "rating": 5}] * 2)
    run = kimi("ablate", "--corpus", path, "--top_k", 4, "--plan")
    assert "Why?\\x1b[2J<|close|>" in run.out and "<|open|>response<|sep|>⟦So.<|close|>" in run.out
    assert "Columns not used: rating" in run.err
    options = {"scan": "k=4", "scan_layers": 9, "plan": True, "progress": False}
    sweep = ablate(corpus=path, **options).summary["plan"]
    longer = ablate(corpus=path, generate=100, budget="800kB", **options)
    plan = longer.summary["plan"]
    assert plan["disk_bytes"] == sweep["disk_bytes"] + plan["generate"]["disk_bytes"] + plan["budget"]["disk_bytes"]
    whole = sum(tensor.nbytes for tensor in MODEL.tensors.values())
    assert 0.5 * whole < plan["generate"]["disk_bytes"] < 3 * whole  # it all stays in memory
    paged = ablate(corpus=path, generate=100, expert_cache=0, **options).summary["plan"]
    assert paged["generate"]["disk_bytes"] > 100 * 8 * 16 * MODEL.index.expert_bytes
    assert "--generate" in longer.text


def test_the_first_document_stays_text_in_a_page():
    [document] = Reading([{"prompt": "<b>" + "word " * 600, "completion": "\n你好<i>"}], MODEL, Options()).documents()
    shown = first_document.as_html(preview(document, MODEL.tokenizer))
    assert "<pre>\n&lt;b&gt;word" in shown and "more tokens" in shown and "你好&lt;i&gt;</mark>" in shown


@pytest.mark.slow
def test_a_report_has_the_first_document_the_ratio_and_the_groups(tmp_path):
    result = ablate(K3, ROWS, out=tmp_path / "out", top_k=2, group_by="page", progress=False)
    base, arm = result.summary["arms"]
    assert arm["perplexity_ratio"] == pytest.approx(arm["perplexity"] / base["perplexity"])
    assert "Ratio" in result.text and (arm["resampled"], arm["resampled_count"]) == ("group", 3)
    for out in (result.out, write_report(result.out, out=tmp_path / "again").out):
        page = (out / "report.html").read_text()
        assert f"<mark>{ROWS[0]['ids'][1]} " in page and "over 3 groups" in page
    other = ablate(K3, ROWS, out=tmp_path / "ungrouped", top_k=1, progress=False)
    with pytest.raises(K3Error, match="same model, documents, --group_by"):
        write_report([result.out, other.out], out=tmp_path / "both", compare=[("k=2", "k=1")])
