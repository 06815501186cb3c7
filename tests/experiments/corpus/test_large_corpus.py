"""Corpora that are large beside the memory, or that never end."""

import tracemalloc

import numpy as np
import pytest

from kimi_k3 import K3Error
from kimi_k3.experiments.corpus import reading
from kimi_k3.experiments.corpus.reading import read_corpus
from kimi_k3.offload.installer.opening import open_checkpoint

LINE = "It was 🙂 a dark and stormy night;\r\n"  # model-written


@pytest.fixture(scope="module")
def nano():
    return open_checkpoint("k3-nano")


@pytest.mark.slow
def test_a_text_is_read_a_slice_at_a_time_and_has_the_ids_of_the_whole(tmp_path, nano):
    (path := tmp_path / "book.txt").write_bytes((LINE * 25_000 + "x" * 30_000).encode("utf-8-sig"))
    ids = np.concatenate([document.ids for document in read_corpus(path, nano, 512, None)])
    assert ids.tolist() == nano.tokenizer.encode(path.read_text("utf-8-sig"))
    path.write_bytes(LINE.encode() * 1_000_000)
    tracemalloc.start()
    documents, (_, peak) = read_corpus(path, nano, 512, 2000), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(documents) == 4 and peak < path.stat().st_size / 2


def test_a_corpus_is_given_up_before_it_passes_the_budget(tmp_path, nano, monkeypatch):
    (path := tmp_path / "rows.jsonl").write_text('{"text": "A row."}\n' * 100)
    held = iter(range(10**9, 10**10, 10**7))
    monkeypatch.setattr(reading, "resident_bytes", lambda: next(held))
    monkeypatch.setattr(reading, "CHECK_SECONDS", -1)
    with pytest.raises(K3Error, match=r"does not fit in 1\.40 GB"):
        read_corpus(path, nano, 512, None, 1.4e9)
    assert next(held) < 1.4e9


def test_a_loop_of_links_is_read_once(tmp_path, nano, caplog):
    (folder := tmp_path / "corpus" / "prose").mkdir(parents=True)
    (folder / "a.txt").write_text(LINE)
    (folder / "up").symlink_to("..")
    (folder / "above").symlink_to("../..")
    (tmp_path / "outside.txt").write_text(LINE)
    assert len(read_corpus(folder.parent, nano, 512, None)) == 1 and "loop of symbolic links" in caplog.text
