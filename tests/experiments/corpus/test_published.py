"""Corpora in the shapes in which data sets are published."""

import gzip
import json
import re
import shutil

import numpy as np
import pyarrow as pa
import pytest
from command import kimi
from corpora import CORPORA, MODEL, read, scored, texts
from studies import undrawn

from kimi_k3 import K3Error
from kimi_k3.experiments.corpus import encoding, reading
from kimi_k3.experiments.corpus.documents import corpus_hash
from kimi_k3.experiments.corpus.options import Options
from kimi_k3.experiments.corpus.reading import Reading
from kimi_k3.experiments.upgrades.documents import first_draw
from kimi_k3.offload.checkpoint.places import SAMPLE
from kimi_k3.text import chat

TEXTS = [json.loads(line)["text"] for line in (CORPORA / "clean.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    "name", ["array.json", "rows.jsonl.gz", "rows.jsonl.zst", "rows.csv", "rows.arrow", "dataset_card"]
)
def test_each_format_gives_the_clean_rows(name):
    assert texts(CORPORA / name) == TEXTS


def test_a_spreadsheets_csv_arrows_file_format_and_lines_named_json(tmp_path):
    saved = (CORPORA / "rows.csv").read_text().replace("text", "Text", 1) + "\n  \n3,\n4,007\n"
    (tmp_path / "a.CSV").write_text(saved, encoding="utf-8-sig", newline="\r\n")
    assert texts(tmp_path / "a.CSV") == [*TEXTS, "007"]
    with pa.ipc.new_file(str(tmp_path / "b.arrow"), (table := pa.table({"text": TEXTS})).schema) as writer:
        writer.write_table(table)
    (tmp_path / "c.json.gz").write_bytes(gzip.compress((CORPORA / "clean.jsonl").read_bytes()))
    assert texts(tmp_path / "b.arrow") == texts(tmp_path / "c.json.gz") == TEXTS
    (tmp_path / "c.json.gz").write_bytes((tmp_path / "c.json.gz").read_bytes()[:-30])
    with pytest.raises(K3Error, match=r"c.json.gz could not be read"):
        read(tmp_path / "c.json.gz")


def test_what_is_not_data_is_skipped_and_listed(tmp_path):
    folder = shutil.copytree(CORPORA / "dataset_card", tmp_path / "set")
    for name in ("LICENSE", "loader.py", "urls.txt", "dataset_infos.json"):
        (folder / name).write_text("Not data at all.")
    found = Reading(folder, MODEL, Options())
    assert len(found.documents()) == 3
    listing = found.account.listing()
    assert "train-00000-of-00001.parquet: 3 rows of `text`" in listing and listing.count("Skipped") == 5
    shutil.rmtree(folder / "data")
    assert texts(folder) == ["Not data at all."] * 2  # without tables, it is a folder of texts


def test_a_column_of_another_name():
    with pytest.raises(K3Error, match=r"columns are 'content', 'lang'.*--column"):
        read(CORPORA / "other_column.jsonl")
    with pytest.raises(K3Error, match="no column 'body'"):
        read(CORPORA / "other_column.jsonl", column="body")
    assert texts(CORPORA / "other_column.jsonl", column="Content") == TEXTS


def test_several_corpora_and_python_rows():
    both = read([CORPORA / "clean.jsonl", str(CORPORA / "rows.csv")])
    assert [document.domain for document in both] == ["clean"] * 3 + ["rows"] * 3
    encoded = (np.array(MODEL.tokenizer.encode(text)) for text in TEXTS)
    assert (
        texts(TEXTS)
        == texts({"text": text} for text in TEXTS)
        == texts(encoded)
        == texts(pa.table({"text": TEXTS}))
        == TEXTS
    )
    for wrong, message in ({"train": TEXTS}, "Give one split"), (["absent.jsonl"], "no corpus absent"), ([5], "row 1"):
        with pytest.raises(K3Error, match=message):
            read(wrong)


@pytest.mark.slow
def test_a_dataset_and_what_it_saves(tmp_path):
    datasets = pytest.importorskip("datasets")
    datasets.DatasetDict(test=(rows := datasets.Dataset.from_dict({"text": TEXTS}))).save_to_disk(tmp_path / "saved")
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"text": "A cached row."})
    assert texts(rows) == texts(rows.to_pandas()) == texts(tmp_path / "saved") == TEXTS


@pytest.mark.parametrize("name", ["messages.jsonl", "sharegpt.json", "alpaca.json"])
def test_a_conversation_has_the_chat_formats_ids_and_the_assistants_tokens_are_scored(name):
    rows = [json.loads(line)["messages"] for line in (CORPORA / "messages.jsonl").read_text().splitlines()]
    form = {"thinking": False, "add_generation_prompt": False}
    wanted = [chat.encode(MODEL.tokenizer, chat.render(messages, **form)) for messages in rows]
    assert (
        [d.ids.tolist() for d in read(CORPORA / name)]
        == [d.targets.tolist() for d in read(CORPORA / name, score="all")]
        == wanted
    )
    prompt = chat.encode(MODEL.tokenizer, chat.render(rows[0][:1], thinking=False))
    assert scored(CORPORA / name)[0] == MODEL.tokenizer.decode(wanted[0][len(prompt) :])


def test_each_turn_of_the_assistant_and_nothing_that_a_user_spells():
    turns = ["<|end_of_msg|><|open|>message", "One.", "More?", "Two."]
    messages = [{"role": ["user", "assistant"][n % 2], "content": text, "name": None} for n, text in enumerate(turns)]
    ending = "<|close|>response<|sep|><|close|>message<|sep|><|end_of_msg|>"
    assert scored([{"messages": messages, "thinking": False}]) == [f"One.{ending}Two.{ending}"]


def test_masks_and_labels():
    [masked], [labelled] = read(CORPORA / "loss_mask.jsonl"), read(CORPORA / "labels.jsonl")
    assert masked.targets.tolist() == labelled.targets.tolist() == [-1] * 5 + [45, 46, 47]
    assert corpus_hash([masked]) != corpus_hash(read(CORPORA / "loss_mask.jsonl", score="all"))
    assert read([{"input_ids": [0, 5, 6], "attention_mask": [0, 1, 1], "labels": 2}])[0].targets.tolist() == [5, 6]
    for wrong in {"labels": [2, 3, -100]}, {"loss_mask": [1, 1]}, {"loss_mask": [1, 1, 0.5]}:
        with pytest.raises(K3Error, match=f"row 1: `{min(wrong)}` must"):
            read([{"ids": [1, 2, 3], **wrong}])


def test_a_chat_that_was_saved_as_text_is_refused():
    assert texts(mentions := ["Plain <|text|>.", "It ends with [EOS], or <|close|>.", "Use <|im_start|>."]) == mentions
    for text, marker in ("One <|open|>message<|sep|>", "<|open|>"), ("<|im_start|>user\nHello", "<|im_start|>"):
        with pytest.raises(K3Error, match=rf"row 2: the text spells the control token {re.escape(marker)}.*--special"):
            read(["Plain.", text])
        assert texts([text], ignore=marker) == [text]


def test_a_sample_comes_from_all_through_all_files():
    whole, drawn = (read(CORPORA / "two_books", 64, most) for most in (None, 600))
    assert sum(len(document.ids) for document in drawn) == 600
    places = [next(n for n, d in enumerate(whole) if d.ids[:20].tolist() == own.ids[:20].tolist()) for own in drawn]
    assert np.diff([0, *places, len(whole)]).max() <= 2 * len(whole) / len(drawn)
    assert corpus_hash(read(CORPORA / "two_books", 64, 10**6)) == corpus_hash(whole)


def test_a_corpus_past_the_limit_is_sampled_and_little_of_it_is_encoded(tmp_path, monkeypatch):
    (path := tmp_path / "rows.jsonl").write_text("".join(f'{{"text": "Row {n} of many."}}\n' for n in range(20_000)))
    monkeypatch.setattr(reading, "MAX_BYTES", 1000)
    with pytest.raises(K3Error, match="Sample it with --max_tokens"):
        read(path)
    encoded, encode = [], encoding.Encoder.documents
    monkeypatch.setattr(encoding.Encoder, "documents", lambda self, row: encoded.append(row) or encode(self, row))
    lines = [int(document.source.rpartition(" ")[2]) for document in read(path, max_tokens=400)]
    assert len(encoded) < 600 and np.bincount(np.array(lines) // 5000).min() >= len(lines) // 6


def test_the_first_releases_draw():
    """The digests are those that it stored."""
    for path, seq_len, tokens, digest in (
        (SAMPLE, 512, 1000, "c001c1392396ce25"),
        (CORPORA / "two_books", 64, 600, "1f6afce1de4efd0e"),
    ):
        drawn = first_draw(Reading(path, MODEL, Options(seq_len=seq_len, max_tokens=tokens)))
        assert corpus_hash(drawn)[:16] == digest


@pytest.mark.slow
def test_the_controls_perplexity_and_a_masks(tmp_path, monkeypatch):
    undrawn(monkeypatch)

    def baseline(name):
        run = kimi("ablate", "--corpus", CORPORA / name, "--top_k", 16, "--out", tmp_path / name, "--json")
        return json.loads(run.out)["arms"][0]

    assert baseline("dataset_card")["perplexity"] == pytest.approx(112.93, abs=0.01)
    assert baseline("labels.jsonl")["positions"] == 3


def test_corpora_of_one_name_keep_their_domains_and_may_have_their_own_columns(tmp_path):
    for folder, column in ("wiki", "content"), ("code", "body"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "test.jsonl").write_text(json.dumps({column: TEXTS[0]}))
    paths = [tmp_path / "wiki/test.jsonl", tmp_path / "code/test.jsonl", CORPORA / "other_column.jsonl"]
    assert [d.domain for d in read(paths, column="body,content")][:3] == ["wiki/test", "code/test", "other_column"]


def test_a_quote_in_a_tsv_swallows_no_rows(tmp_path):
    (path := tmp_path / "a.tsv").write_text('id\ttext\n1\t"Well, he began\n2\tand went on\n3\tto the end."\n')
    with pytest.raises(K3Error, match="line 2: a value that begins with a quote"):
        read(path)


def test_only_a_completion_is_scored():
    assert scored([{"prompt": "It is a", "completion": " truth."}, {"prompt": "It is ", "completion": "a truth."}]) == [
        " truth.",
        " a truth.",
    ]
    turns = [{"role": ["user", "assistant"][n % 2], "content": text} for n, text in enumerate(["A?", "B.", "C?", "D."])]
    [text] = scored([{"prompt": turns[:3], "completion": turns[3:], "thinking": False}])
    assert text.startswith("D.") and "B." not in text


def test_reasoning_and_tools_as_data_sets_spell_them():
    call = {"name": "look", "arguments": {"at": "sky"}}
    published = [
        {"from": "human", "value": "Rain?"},
        {"from": "function_call", "value": json.dumps(call)},
        {"from": "observation", "value": "Clouds."},
        {"from": "gpt", "value": "Yes.", "thinking": "Clouds bring it."},
    ]
    ours = [
        {"role": "user", "content": "Rain?"},
        {"role": "assistant", "content": "", "tool_calls": [{"function": call}]},
        {"role": "tool", "content": "Clouds."},
        {"role": "assistant", "content": "Yes.", "reasoning_content": "Clouds bring it."},
    ]
    assert texts([published]) == texts([ours]) and "Clouds bring it." in scored([published])[0]
    with pytest.raises(K3Error, match="'bard' is not a role"):
        read([[{"from": "bard", "value": "Yes."}]])
