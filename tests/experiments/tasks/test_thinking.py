"""Tasks that are answered after a thought. The questions are model-written."""

import json
import logging
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pyarrow.parquet as pq
import pytest
from studies import undrawn

from kimi_k3 import Edit, K3Error
from kimi_k3.experiments import score_tasks, write_report
from kimi_k3.offload import load, load_tokenizer
from kimi_k3.offload.generation.engine import Engine
from kimi_k3.offload.paging.reader import Read
from kimi_k3.text import chat

lm_eval = pytest.importorskip("lm_eval")

from kimi_k3.experiments.harness import HarnessModel, generating  # noqa: E402
from kimi_k3.experiments.harness.samples import ends_in_a_loop  # noqa: E402
from kimi_k3.experiments.harness.shape_of_reply import shape_of_reply  # noqa: E402
from kimi_k3.experiments.tasks import journal  # noqa: E402

CAPITALS = {"Peru": "Lima", "Spain": "Madrid", "Japan": "Tokyo", "<b>Mu</b>": "Atlantis"}
SAMPLED = {"thinking": True, "temperature": 1.0, "top_p": 0.95, "max_gen_toks": 40, "progress": False}


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    rows = [{"text": f"What is the capital of {land}?", "city": city} for land, city in CAPITALS.items()]
    (data := tmp_path_factory.mktemp("task") / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_DATASETS_OFFLINE", "1")
        yield {
            "task": "capitals",
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": str(data)}},
            "test_split": "test",
            "output_type": "generate_until",
            "doc_to_text": "text",
            "doc_to_target": "city",
            "generation_kwargs": {"until": ["."], "do_sample": False},
            "filter_list": [
                {
                    "name": "last",
                    "filter": [{"function": "regex", "regex_pattern": r"(\w+)$"}, {"function": "take_first"}],
                }
            ],
            "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
        }


@pytest.fixture(scope="module")
def whole(task, tmp_path_factory):
    return score_tasks(tasks=[task], out=tmp_path_factory.mktemp("whole"), top_k=[1], repeats=2, **SAMPLED)


def tokens_of(result):
    return {(r["arm"], r["document"], r["repeat"]): r["token_ids"] for r in result.tables["samples"].to_pylist()}


def test_a_sample_is_what_chat_gives_with_its_seed(whole):
    rows = pq.read_table(whole.out / "samples.parquet").to_pylist()
    assert [(row["arm"], row["repeat"], row["document"]) for row in rows] == [
        (arm, repeat, document) for arm in ("k=16", "k=1") for repeat in (0, 1) for document in range(4)
    ]
    assert [row["seed"] for row in rows[:8]] == [row["seed"] for row in rows[8:]]
    assert len({row["seed"] for row in rows}) == 8
    with load(progress=False) as model:
        for row in rows[::3]:
            options = {"seed": row["seed"], "top_k": int(row["arm"][2:]), "max_tokens": 40, "stop": ["."]}
            reply = model.chat(json.loads(row["messages"]), reuse=False, **options)
            assert (row["token_ids"], row["finish_reason"]) == (reply.token_ids, reply.finish_reason)
            assert (row["reasoning"], row["response"]) == (reply.reasoning, reply.text)
        first = rows[0]
        assert model.tokenizer.decode(first["token_ids"][: first["reasoning_tokens"]]) == first["reasoning"]
        assert first["response_tokens"] == len(model.tokenizer.encode(first["response"] + "."))


def test_until_ends_the_response_and_not_the_thought_and_the_filters_see_the_response(whole):
    first = whole.tables["samples"].to_pylist()[0]
    assert first["reasoning"] == "The user asks about Peru."
    assert (first["response"], first["target"], first["exact_match,last"]) == ("The capital of Peru is Lima", "Lima", 1)
    assert "capital of Peru?<|close|>" in first["prompt"]


def test_scores_are_means_over_repeats_and_the_report_has_the_lost_questions(whole, tmp_path):
    samples = whole.tables["samples"].to_pydict()
    right = np.reshape(samples["exact_match,last"], (2, 2, 4)).mean(axis=1)
    assert [row["value"] for row in whole.summary["scores"]] == right.mean(axis=1).tolist()
    assert whole.tables["documents"]["value"].to_pylist() == right.ravel().tolist()
    lost = np.flatnonzero(right[1] < right[0]).tolist()
    assert lost and [r["document"] for r in whole.tables["changes"].to_pylist() if r["change"] == "lost"] == lost
    ran_out = np.mean(np.reshape(samples["finish_reason"], (2, 8)) == "length", axis=1).tolist()
    assert [row["out_of_tokens"] for row in whole.summary["samples"]] == ran_out != [0, 0]
    write_report(whole.out, out=tmp_path)
    for page in (whole.out / "report.html").read_text(), (tmp_path / "report.html").read_text():
        assert f"k=1 lost {len(lost)} question" in page and "The capital of Peru is Lima" in page
        assert "<|close|>" not in page and "<b>Mu" not in page


def test_a_killed_run_goes_on_with_its_tokens_and_an_arm_can_be_added(task, whole, tmp_path, monkeypatch):
    undrawn(monkeypatch)
    monkeypatch.setattr(generating, "SAVE_SECONDS", 0)
    monkeypatch.setattr(journal, "MOST_FILES", 4)
    step, steps = Engine.step, []

    def killed(engine):
        steps.append([len(running.request.token_ids) for running in engine.running if running.request.max_tokens])
        if len(steps) == 14:
            monkeypatch.setattr(journal.Journal, "save", lambda *_: None)  # a kill saves nothing more
            raise KeyboardInterrupt
        step(engine)

    def run(**options):
        return score_tasks(tasks=[task], out=tmp_path, repeats=2, **SAMPLED, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Engine, "step", killed)
        patch.setattr(journal.Journal, "save", save := journal.Journal.save)
        with pytest.raises(KeyboardInterrupt):
            run()
    monkeypatch.setattr(journal.Journal, "save", save)
    assert len(list(tmp_path.glob("progress/later/tokens-*"))) <= 4
    assert run(plan=True, expected_tokens=40).summary["plan"]["tokens"] == 8 * 40 - sum(steps[-1])
    monkeypatch.setattr(Engine, "step", lambda engine: steps.append(None) or step(engine))
    longest = max(map(len, tokens_of(run()).values()))
    assert steps.count(None) <= longest - min(steps[13]) + 3
    assert tokens_of(run(top_k=[1])) == tokens_of(whole)


def test_damaged_tokens_are_generated_again(task, whole, tmp_path, monkeypatch, caplog):
    undrawn(monkeypatch)
    monkeypatch.setattr(generating, "SAVE_SECONDS", 0)
    wanted = tokens_of(score_tasks(tasks=[task], out=tmp_path, **SAMPLED))
    path = sorted(tmp_path.glob("progress/later/tokens-*"))[5]
    path.write_bytes(path.read_bytes()[:-9])
    assert tokens_of(score_tasks(tasks=[task], out=tmp_path, **SAMPLED)) == wanted
    assert "damaged" in caplog.text


def test_a_nan_ends_its_own_sample_and_is_counted(task, whole, tmp_path, monkeypatch, caplog):
    undrawn(monkeypatch)
    with load(progress=False) as model:
        [mark] = model.tokenizer.encode("<")
    poison = Edit("mlp_out@2", lambda value, at: jnp.where(at.tokens[:, None] == mark, jnp.nan, value))
    result = score_tasks(tasks=[task], out=tmp_path, arms={"nan": poison}, **SAMPLED)
    rows = result.tables["samples"].to_pylist()
    assert [row["finish_reason"] == "error" for row in rows] == [False] * 7 + [True]
    assert [row["token_ids"] for row in rows[4:7]] == [tokens_of(whole)["k=16", n, 0] for n in range(3)]
    assert [row["errors"] for row in result.summary["samples"]] == [0, 1]
    assert rows[7]["error"] and "1 of 8 samples failed" in caplog.text


def test_a_disk_that_fails_is_no_wrong_answer(task, whole, tmp_path, monkeypatch):
    def fail(read):
        raise K3Error("The disk is gone.")

    with monkeypatch.context() as patch, pytest.raises(K3Error, match="disk is gone"):
        patch.setattr(Read, "wait", fail)
        score_tasks(tasks=[task], out=tmp_path, **SAMPLED)
    undrawn(monkeypatch)
    assert tokens_of(score_tasks(tasks=[task], out=tmp_path, **SAMPLED)).items() <= tokens_of(whole).items()


def test_a_batch_that_runs_out_of_memory_stops_and_is_not_run_one_by_one(task, tmp_path, monkeypatch):
    run_pass, sizes = Engine._run_pass, []

    def failing(engine):
        sizes.append(len(engine.running))
        if len(sizes) == 4:
            raise MemoryError
        return run_pass(engine)

    monkeypatch.setattr(Engine, "_run_pass", failing)
    with pytest.raises(K3Error, match="lower --memory"):
        score_tasks(tasks=[task], out=tmp_path, **SAMPLED)
    assert sizes[3:] == [4] and any(tmp_path.glob("progress/later/tokens-*"))


def test_a_prompt_near_the_limit_has_less_room_and_is_not_cut(task, whole, tmp_path, monkeypatch):
    undrawn(monkeypatch)
    lengths = whole.tables["samples"]["prompt_tokens"].to_pylist()[:4]
    result = score_tasks(tasks=[task], out=tmp_path, max_length=lengths[3], **SAMPLED)
    rows = result.tables["samples"].to_pylist()
    assert [len(row["token_ids"]) for row in rows] == [lengths[3] - length for length in lengths]
    assert {row["finish_reason"] for row in rows} == {"length"} and "cuts" not in result.summary


def test_the_harness_model_thinks_and_keeps_its_samples(task, whole):
    from lm_eval.tasks import TaskManager

    model = HarnessModel(repeats=2, seed=5, **SAMPLED)
    manager = TaskManager(include_defaults=False)
    found = lm_eval.simple_evaluate(model, tasks=[dict(task)], task_manager=manager, bootstrap_iters=0)
    rows = model.samples.to_pylist()
    assert [row["prompt"] for row in rows[:4]] == whole.tables["samples"]["prompt"].to_pylist()[:4]
    assert [logged["resps"] for logged in found["samples"]["capitals"]] == [
        [[rows[n]["response"], rows[4 + n]["response"]]] for n in range(4)
    ]
    assert rows[0]["reasoning"] and found["config"]["thinking_effort"] == "max"


def test_gen_kwargs_reach_the_task_and_the_flags_override_them(task, tmp_path, monkeypatch, caplog):
    undrawn(monkeypatch)

    def lengths(name, **options):
        result = score_tasks(tasks=[task], out=tmp_path / name, thinking=True, limit=1, progress=False, **options)
        return list(map(len, tokens_of(result).values()))

    with caplog.at_level(logging.WARNING):
        assert lengths("a", gen_kwargs="max_gen_toks=3", repeats=2) == [3, 3]
    assert "allows 3 tokens" in caplog.text and "is greedy" in caplog.text
    assert lengths("b", gen_kwargs='{"max_gen_toks": 3}', max_gen_toks=5) == [5]
    with pytest.raises(K3Error, match="differs in: gen_kwargs"):
        lengths("b", max_gen_toks=5)


@pytest.mark.parametrize(
    ("changes", "options", "cause"),
    [
        ({"output_type": "loglikelihood", "metric_list": None}, {}, "capitals is scored by likelihoods"),
        ({"output_type": "loglikelihood", "metric_list": None}, {"thinking": False}, "No task generates"),
        ({"gen_prefix": "It is"}, {}, "gen_prefix"),
        ({"unsafe_code": True}, {}, "--confirm_run_unsafe_code"),
        ({}, {"max_gen_toks": 1_000_000, "memory": "2.5GB"}, "budget holds.*lower --max_gen_toks"),
        ({}, {"max_length": 41}, "No prompt leaves room"),
        ({}, {"thinking": False, "thinking_effort": "low"}, "Give --thinking too"),
        ({}, {"thinking_effort": "hard"}, "low, high or max"),
        ({}, {"repeats": 0}, "1 or more"),
        ({}, {"top_p": 0}, "top_p must be"),
        ({}, {"gen_kwargs": "top_k=5"}, "top_k is not supported"),
        ({}, {"gen_kwargs": "hot"}, "KEY=VALUE"),
        ({}, {"link_rate": "9GB"}, "for --plan"),
    ],
)
def test_what_cannot_be_done_is_refused_before_any_work(task, tmp_path, monkeypatch, changes, options, cause):
    monkeypatch.setattr(Engine, "step", None)
    with pytest.raises(K3Error, match=cause):
        score_tasks(tasks=[task | changes], out=tmp_path, **SAMPLED | options)
    assert not (tmp_path / "settings.json").exists()


def test_code_runs_with_consent(task, tmp_path, monkeypatch):
    undrawn(monkeypatch)
    options = SAMPLED | {"max_gen_toks": 2, "confirm_run_unsafe_code": True}
    assert len(score_tasks(tasks=[task | {"unsafe_code": True}], out=tmp_path, **options).tables["samples"]) == 4


def test_tokens_of_another_share_for_the_cpu_are_refused(whole):
    from kimi_k3.experiments.sweep.store import Store

    with pytest.raises(K3Error, match="the CPU multiplied no share"):
        journal.Journal(Store(whole.out), "tokens", "0.5 of the routed experts")


@pytest.mark.parametrize(
    ("tokens", "loops"),
    [
        ([*range(50), *[7] * 32], True),
        ([*range(50), *[7] * 31], False),
        ([99, *[*range(20)] * 4, 0, 1], True),
        ([*range(100, 150), *[*range(20)] * 3], False),
        ([*[7] * 99, 8], False),
        ([], False),
    ],
)
def test_a_loop_is_four_repeats_that_cover_32_tokens_at_the_end(tokens, loops):
    assert ends_in_a_loop(np.array(tokens, np.int32)) == loops


@pytest.mark.parametrize(
    ("reply", "thought", "is_malformed"),
    [
        ("a b]think|[response|c]response|]message|$", "a b", False),
        ("a b]think|[response|c", "a b", False),
        ("a b]", "a b", False),
        ("a b", "a b", False),
        ("a b$", "a b", True),
        ("a]b c d", "a]b c d", True),
        ("a|b]think|[response|c", "a|b", True),
        ("a]think|c d e", "a", True),
        ("a]think|[response|c[tools|d", "a", True),
    ],
)
def test_a_thought_lasts_until_its_own_tag_closes_it(reply, thought, is_malformed):
    tokenizer = load_tokenizer()
    markers = str.maketrans({"[": chat.OPEN, "]": chat.CLOSE, "|": chat.SEP, "$": chat.END_OF_MESSAGE})
    tokens, before = (tokenizer.encode(text.translate(markers), special=True) for text in (reply, thought))
    stop_ids = frozenset({tokenizer.control[chat.END_OF_MESSAGE]})
    assert shape_of_reply(tokenizer, tokens, stop_ids) == (len(before), is_malformed)


def test_what_a_damaged_arm_wrote_is_all_shown(whole):
    rows = whole.tables["samples"].to_pylist()
    assert [row["generated_tokens"] for row in rows] == [len(row["token_ids"]) for row in rows]
    sound, damaged = (row["malformed"] for row in whole.summary["samples"])
    assert sound < damaged == np.mean([bool(row["malformed"]) for row in rows[8:]])
    assert "It broke the chat format" in (whole.out / "report.html").read_text()


def test_a_folder_is_refused_for_other_prompts(task, tmp_path, monkeypatch):
    undrawn(monkeypatch)
    (data := tmp_path / "rows.jsonl").write_text('{"text": "Hi", "city": "a"}')
    options = {"tasks": [task | {"dataset_kwargs": {"data_files": {"test": str(data)}}}], "out": tmp_path / "out"}
    score_tasks(**options, **SAMPLED)
    data.write_text('{"text": "Thanks", "city": "a"}')
    with pytest.raises(K3Error, match="answers to other prompts"):
        score_tasks(**options, **SAMPLED)


def test_chat_batch_gives_each_conversation_its_own_reply():
    asked = [[{"role": "user", "content": f"What is the capital of {land}?"}] for land in CAPITALS]
    thoughts = [""] * 4

    def on_reasoning(index, text):
        thoughts[index] += text

    with load(progress=False) as model:
        replies = model.chat_batch(asked, seed=range(4), max_tokens=20, top_k=4, on_reasoning=on_reasoning)
        assert replies[0].stats.cached_tokens > 0
        for seed in 0, 3:
            alone = model.chat(asked[seed], seed=seed, max_tokens=20, top_k=4, reuse=False)
            assert replace(replies[seed], stats=alone.stats) == alone and len(alone.logprobs) == len(alone.token_ids)
        assert thoughts == [reply.reasoning for reply in replies]
        with pytest.raises(K3Error, match="4 conversations and 2 seeds"):
            model.chat_batch(asked, seed=[1, 2])
