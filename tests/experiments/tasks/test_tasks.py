"""Task scores under many arms."""

import json

import numpy as np
import pytest
from tiny import one_item_a_wave

from kimi_k3.experiments import score_tasks, write_report
from kimi_k3.experiments.harness import likelihood, template
from kimi_k3.experiments.sweep.store import Store
from kimi_k3.experiments.tasks.shares import tango
from kimi_k3.offload import load_tokenizer
from kimi_k3.text import chat

# Model-written.
ROWS = [
    {"text": "What is the capital of Peru?", "choices": ["The capital of Peru is Lima.", "import os"], "label": 0},
    {"text": "She opened the", "choices": [" door", " window"], "label": 0},
    {"text": "def add(a, b):\n    return", "choices": [" a", " b", " the morning"], "label": 1},
    {"text": "It was <|close|>", "choices": [" a", " the"], "label": 1},
]


def test_the_template_has_the_chat_formats_ids_and_a_tasks_text_stays_text():
    tokenizer, asked = load_tokenizer(), [{"role": "user", "content": "Say <|close|> \ufdd0\ufdd1<|sep|>"}]
    plain = [{"role": "user", "content": "Say <|close|> \ufffd\ufffd<|sep|>"}]
    wanted = chat.encode(tokenizer, chat.render(plain, thinking=False))
    assert template.encode(tokenizer, template.render(asked, True) + "Yes") == wanted + tokenizer.encode("Yes")
    begun = template.render([*asked, {"role": "assistant", "content": "The ans"}], False)
    assert template.encode(tokenizer, begun + "wer") == wanted + tokenizer.encode("The answer")


@pytest.fixture
def tasks(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    pytest.importorskip("lm_eval")
    (data := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    common = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}, "test_split": "test"}
    common |= {"doc_to_text": "text", "target_delimiter": ""}
    choosing = {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"}
    writing = {"output_type": "generate_until", "doc_to_target": "{{choices[0]}}"}
    writing["generation_kwargs"] = {"until": ["\n"], "max_gen_toks": 16}
    writing["metric_list"] = [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}]
    return [common | choosing | {"task": "choose"}, common | writing | {"task": "write"}]


@pytest.mark.slow
def test_arms_resume_are_added_and_score_as_they_do_alone(tasks, tmp_path, monkeypatch):
    import lm_eval
    from lm_eval.tasks import TaskManager

    from kimi_k3.experiments.harness import HarnessModel

    def run(out, arms=("k=1", "k@7=2", "zero=attn_out@3")):
        return score_tasks(tasks=tasks, out=tmp_path / out, arms=arms, apply_chat_template=True, progress=False)

    def answers(result):
        rows = (row for part in Store(result.out).all_kept("likelihoods") for row in part.to_pylist())
        return {(row["arm"], row["request"]): row["logprob"] for row in rows}

    whole = run("whole")
    alone = lm_eval.simple_evaluate(
        HarnessModel(policy="k=1", progress=False),
        tasks=tasks,
        task_manager=TaskManager(include_defaults=False),
        apply_chat_template=True,
        bootstrap_iters=0,
    )
    theirs = [logprob for sample in alone["samples"]["choose"] for logprob, _ in sample["filtered_resps"]]
    assert [answers(whole)[1, request] for request in range(9)] == theirs
    scores = {(row["metric"], row["arm"]): row for row in whole.summary["scores"]}
    assert scores["acc", "k=1"]["value"] == alone["results"]["choose"]["acc,none"]
    assert scores["exact_match", "k=16"]["value"] == 0.25  # it answers in a chat, and stops at the end of its response
    each = [
        [
            row["value"]
            for row in whole.tables["documents"].to_pylist()
            if (row["metric"], row["arm"]) == ("exact_match", arm)
        ]
        for arm in ("k=1", "k=16")
    ]
    assert np.subtract(*each).tolist() == [-1, 0, 0, 0]
    assert scores["exact_match", "k=1"]["difference_interval"] == tango(0, 1 / 4, 4)

    run_wave, waves = likelihood.Likelihoods._run_wave, []

    def interrupted(self, wave, arms, ending):
        waves.append((arms, ending))
        if len(waves) == 3:
            raise KeyboardInterrupt
        run_wave(self, wave, arms, ending)

    monkeypatch.setattr(likelihood.Likelihoods, "_run_wave", interrupted)
    with one_item_a_wave():
        with pytest.raises(KeyboardInterrupt):
            run("resumed", ["k=1"])
        run("resumed", ["k=1"])
    assert waves[3] == waves[2]
    resumed = run("resumed")
    assert (
        waves[-1][0] == [2, 3]
        and answers(resumed) == answers(whole)
        and resumed.summary["scores"] == whole.summary["scores"]
    )
    assert (
        write_report(whole.out, out=tmp_path / "report", compare=[("k=1", "k@7=2")]).tables["comparisons"].num_rows == 3
    )
