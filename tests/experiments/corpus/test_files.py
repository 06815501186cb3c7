"""Files as people save them, and the domains that their names give."""

import csv
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from corpora import CORPORA, MODEL, read, save_lines, texts, tokens

from kimi_k3 import K3Error
from kimi_k3.experiments.corpus.options import Options
from kimi_k3.experiments.corpus.reading import Reading

TEXTS = ['"Come in," she said; he sat.', "Two\nlines\twith a tab", "Plain, at last"]


def domains(corpus, **options):
    return [document.domain for document in read(corpus, **options)]


@pytest.mark.parametrize(("name", "separator"), [("a.csv", ","), ("a.csv", ";"), ("a.csv", "\t"), ("a.tsv", "\t")])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("columns", [1, 2])
def test_any_separator(tmp_path, name, separator, quoting, columns):
    with (tmp_path / name).open("w", newline="", encoding="utf-8-sig") as file:
        rows = ([text, "x"][:columns] for text in ["Text", *TEXTS])
        csv.writer(file, delimiter=separator, quoting=quoting).writerows(rows)
    assert texts(tmp_path / name) == TEXTS


def test_a_space_after_each_separator(tmp_path):
    (tmp_path / "a.csv").write_text('id, text\n1, "Well, no"\n2, Yes\n')
    (tmp_path / "b.csv").write_text("id,text\n1, = Title =\n")
    assert texts(tmp_path) == ["Well, no", "Yes", " = Title ="]


def test_a_tsv_keeps_quotes_that_are_text(tmp_path):
    assert texts(CORPORA / "quotes.tsv") == ['"Come in," she said.', "He sat down."]
    (path := tmp_path / "a.tsv").write_text('id\ttext\n1\t"Come in."\n2\tHe sat down.\n')
    assert texts(path) == ['"Come in."', "He sat down."]
    path.write_text('id\ttext\n1\tHe sat down.\n2\t"Come in, do."\n')
    with pytest.raises(K3Error, match="line 3: the quotes around a value may or may not"):
        read(path)


def test_an_open_quote_and_a_short_row_are_named_by_their_lines(tmp_path):
    with pytest.raises(K3Error, match=r"open_quote.csv, line 3: a quote is left open"):
        read(CORPORA / "open_quote.csv")
    (path := tmp_path / "a.csv").write_text('id,text\n1,"Two\nlines"\n\n2,Well, no\n')
    with pytest.raises(K3Error, match="line 5: the row has 3 values, and the header has 2"):
        read(path)


@pytest.mark.parametrize("name", ["a.csv", "a.txt"])
def test_the_line_of_a_byte_that_is_not_utf8(tmp_path, name):
    (tmp_path / name).write_bytes(b"text\r\n" + b"A fine row.\r\n" * 5000 + b"caf\xe9\r\n")
    with pytest.raises(K3Error, match="line 5002: not UTF-8"):
        read(tmp_path / name)


def test_the_first_column_that_has_a_value():
    assert texts(CORPORA / "two_columns.csv", column="text,content") == ["first row", "second row"]


@pytest.mark.parametrize("name", ["pointer.txt", "train.parquet", "train.jsonl.gz"])
def test_a_pointer_is_refused_with_the_cure(tmp_path, name):
    (tmp_path / name).write_bytes((CORPORA / "pointer.txt").read_bytes())
    with pytest.raises(K3Error, match=r"Git LFS pointer.*git lfs pull"):
        read(tmp_path)


def test_names_that_differ_after_a_dot():
    assert domains([CORPORA / "news.en.txt", CORPORA / "news.es.txt"]) == ["news.en", "news.es"]


def test_each_split_is_a_domain(tmp_path):
    assert domains(CORPORA / "splits") == ["test", "train", "train", "train"]
    for name in ("one/en/train/0.jsonl", "one/en/test/0.jsonl", "one/data/train.jsonl", "two/data/train.jsonl"):
        save_lines(tmp_path / name, [{"text": "A row."}])
    assert domains([tmp_path / "one", tmp_path / "two"]) == ["one/data", "en/test", "en/train", "two/data"]
    for name in ("test_io.py", "train.py", "model.py"):
        save_lines(tmp_path / "code" / name, ["pass"])
    assert set(domains(tmp_path / "code")) == {"default"}


def test_rare_domains_are_pooled():
    assert domains(CORPORA / "hosts.jsonl") == ["other"] * 70
    rows = [{"ids": [1, 2, 3, 4], "domain": "big" if n % 2 else f"host{n}"} for n in range(2000)]
    assert Counter(domains(rows)) == {"big": 1000, "other": 1000}
    drawn = Counter(domains(rows, max_tokens=400))
    assert drawn.keys() == {"big", "other"} and drawn.total() == 100 and 40 <= drawn["big"] <= 60


def test_the_columns_that_were_not_used_are_listed():
    rows = [{"text": "One.", "Answer": "Two.", "domain": "a", "empty": None, "id": 1}, {"ids": [1, 2], "id": 2}]
    (reading := Reading(rows, MODEL, Options(ignore="id"))).documents()
    assert reading.account.summary()["unused_columns"] == ["answer"]
    assert "Columns not used: answer" in reading.account.listing()


def test_packed_rows_with_padding_and_labels():
    row = {"input_ids": [0, 1, 2, 3, 4, 5], "attention_mask": [0, 1, 1, 1, 1, 1], "position_ids": [1, 0, 1, 2, 0, 1]}
    assert tokens([row | {"labels": [-100, -100, -100, 3, 4, 5]}]) == [([1, 2, 3], [-1, -1, 3]), ([4, 5], [4, 5])]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"seq_lengths": [2, 3]}, "must add up"),
        ({"position_ids": [0, 1, 5, 6]}, "count up by one"),
        ({"position_ids": [0, 1, 0, 1], "seq_lengths": [3, 1]}, "divide the row differently"),
        ({"attention_mask": [1, 1, 2, 2]}, "`attention_mask` must be"),
        ({"cu_seqlens": [0, 2, 4]}, "--ignore cu_seqlens"),
        ({"response_mask": [0, 0, 1, 1]}, "--ignore response_mask"),
        ({"ids": [1, 2] + [MODEL.tokenizer.control["[PAD]"]] * 2}, "Add an `attention_mask`"),
    ],
)
def test_ids_that_would_be_misread(columns, message):
    with pytest.raises(K3Error, match=f"row 1: .*{message}"):
        read([{"ids": [1, 2, 3, 4]} | columns])


def test_what_pandas_writes_and_reads(tmp_path):
    pq.write_table(pa.table({"text": ["One.", None, "Two."]}), tmp_path / "a.parquet.gzip", compression="gzip")
    assert texts(tmp_path, join=True) == ["One.\n\n\n\nTwo."]
