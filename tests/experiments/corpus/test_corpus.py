import json
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from kimi_k3 import K3Error
from kimi_k3.experiments.corpus.documents import corpus_hash
from kimi_k3.experiments.corpus.reading import read_corpus
from kimi_k3.offload.checkpoint.places import SAMPLE
from kimi_k3.offload.installer.opening import open_checkpoint

MODEL = open_checkpoint("k3-nano")
ROWS = [{"text": "One line.\nAnother\u2028one.", "domain": "a"}, {"text": "你好", "domain": "b"}]


def read(path, seq_len=512, max_tokens=None):
    return read_corpus(path, MODEL, seq_len, max_tokens)


def test_every_way_of_saving_gives_the_same_documents(tmp_path):
    lines = [json.dumps({key.title(): value for key, value in row.items()}, ensure_ascii=False) for row in ROWS]
    (tmp_path / "c.JSONL").write_text("\r\n\r\n".join([*lines, '{"text": ""}', ""]), encoding="utf-8-sig")
    pq.write_table(
        pa.Table.from_pylist([{"ids": MODEL.tokenizer.encode(r["text"]), "domain": r["domain"]} for r in ROWS]),
        tmp_path / "c.parquet",
    )
    for row in ROWS:
        (folder := tmp_path / "texts" / row["domain"]).mkdir(parents=True)
        (folder / "page.txt").write_text(row["text"], encoding="utf-8-sig", newline="\r\n")
        (folder / ".DS_Store").write_bytes(b"\0\xff")
    assert [(MODEL.tokenizer.decode(d.ids), d.domain) for d in read(tmp_path / "texts")] == [
        tuple(r.values()) for r in ROWS
    ]
    assert len({corpus_hash(read(tmp_path / name)) for name in ("c.JSONL", "c.parquet", "texts")}) == 1


def test_a_long_row_is_cut_and_nothing_is_lost(tmp_path):
    (tmp_path / "c.jsonl").write_text('{"ids": [1, 2, 3, 4, 5, 6, 7]}')
    assert [d.ids.tolist() for d in read(tmp_path / "c.jsonl", seq_len=3)] == [[1, 2, 3], [4, 5, 6], [7]]


@pytest.mark.parametrize("tokens", [50, 5000])
def test_max_tokens_is_shared_between_the_domains(tokens):
    counts = Counter(d.domain for d in read(SAMPLE, max_tokens=tokens) for _ in d.ids)
    assert list(counts.values()) == [tokens // 5] * 5


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"{", "not valid JSON"),
        (b'{"body": "x"}', "`text` or `ids`"),
        (b'{"text": 5}', "must be a string"),
        (b'{"ids": [1, "2"]}', "list of integers"),
        (b'{"ids": [4096]}', "out of range"),
        (b'{"text": "caf\xe9"}', "not UTF-8"),
    ],
)
def test_a_bad_row_is_named_by_file_and_line(tmp_path, line, message):
    (tmp_path / "c.jsonl").write_bytes(b'{"text": "fine"}\n\n' + line)
    with pytest.raises(K3Error, match=f"c.jsonl, line 3: .*{message}"):
        read(tmp_path / "c.jsonl")


def test_an_empty_corpus_and_one_past_the_limit(tmp_path, monkeypatch):
    with pytest.raises(K3Error, match="no document"):
        read(tmp_path)
    monkeypatch.setattr("kimi_k3.experiments.corpus.reading.MAX_BYTES", 1000)
    with pytest.raises(K3Error, match="limit"):
        read(SAMPLE)
