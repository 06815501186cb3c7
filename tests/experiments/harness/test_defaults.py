"""Seeds, lengths and the harness's caches: none gives another's answer without a word."""

import json
from types import SimpleNamespace

import lm_eval
import psutil
import pytest
from command import kimi
from lm_eval.tasks import TaskManager
from tasks import TASKS, choices, task

from kimi_k3 import K3Error
from kimi_k3.experiments.harness import HarnessModel, template


@pytest.fixture(autouse=True)
def among_the_tasks(monkeypatch):
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    monkeypatch.chdir(TASKS)


def evaluate(config, model=None, **options):
    model, manager = model or HarnessModel(progress=False), TaskManager(include_defaults=False)
    return lm_eval.simple_evaluate(model, tasks=[config], task_manager=manager, bootstrap_iters=0, **options)


def answers(config, model=None, **options):
    return [sample["resps"] for sample in evaluate(config, model, **options)["samples"][config["task"]]]


def asked(*arguments):
    return [SimpleNamespace(args=arguments)]


@pytest.mark.slow
def test_another_seed_gives_other_samples_and_a_rows_repeats_differ():
    def sampled(model, **seeds):
        return answers(task("sampled", repeats=2), model, limit=1, **seeds)

    model = HarnessModel(progress=False)
    [[(first, second)]] = usual = sampled(model)
    assert first != second and sampled(model) == usual
    assert sampled(model, numpy_random_seed=1) != usual != sampled(model, random_seed=1)
    one, other = (HarnessModel(seed=seed, progress=False) for seed in (1, 2))
    assert sampled(one) == sampled(one, numpy_random_seed=1) != sampled(other)


@pytest.mark.slow
def test_the_commands_seed(tmp_path, monkeypatch):
    def sampled(seed):
        out = tmp_path / seed
        assert (
            kimi("eval", "--tasks", "sampled.yaml", "--seed", seed, "--log_samples", "--output_path", out).status == 0
        )
        [path] = out.rglob("samples*.jsonl")
        return [json.loads(line)["resps"] for line in path.read_text().splitlines()]

    monkeypatch.chdir("seed")
    assert sampled("1") == sampled("2,2,1,2") != sampled("2")


@pytest.mark.slow
def test_our_flags_keep_the_model_args_of_a_config_file(tmp_path, monkeypatch):
    (config := tmp_path / "run.yaml").write_text("tasks: [sampled.yaml]\nmodel_args: {top_k: 2}")
    monkeypatch.chdir("seed")
    run = kimi("eval", "--config", config, "--model", "k3-nano", "--seed", 1, "--output_path", tmp_path)
    assert run.status == 0, run.err
    [results] = tmp_path.rglob("results*.json")
    assert json.loads(results.read_text())["config"]["variant"]["top_k"] == 2


@pytest.mark.slow
def test_a_long_prompt_is_scored_whole(caplog):
    river, candle = answers(task("long"))
    assert river != candle and "cuts" not in caplog.text
    cut = evaluate(task("long"), HarnessModel(max_length=4096, progress=False))
    river, candle = (sample["resps"] for sample in cut["samples"]["long"])
    assert river == candle and "A max_length of 4,096 cuts 4 of 4 requests" in caplog.text
    assert cut["config"]["cuts"]["cut_requests"] == 4


def test_each_kind_of_request_says_what_max_length_cuts(caplog):
    whole = HarnessModel(progress=False)
    assert whole.max_length == whole.model.config.max_positions
    text = "She opened the door and went into the garden"
    length = len(whole.tok_encode(text))
    requests = {
        "loglikelihood": (text.removesuffix(" garden"), " garden"),
        "loglikelihood_rolling": (text,),
        "generate_until": (text, {"until": [], "max_gen_toks": 1}),
    }
    for needed, (kind, arguments) in enumerate(requests.items(), length - 1):
        caplog.clear()
        getattr(HarnessModel(max_length=needed, progress=False), kind)(asked(*arguments))
        assert "cuts" not in caplog.text
        getattr(HarnessModel(max_length=needed - 2, progress=False), kind)(asked(*arguments))
        assert "cuts 1 of 1 requests, which lose up to 2 tokens" in caplog.text


def test_a_prompt_that_memory_cannot_hold_is_refused_with_the_cure():
    model = HarnessModel(memory=psutil.Process().memory_info().rss + 500_000_000, progress=False)
    with pytest.raises(K3Error, match="give max_length"):
        model.loglikelihood(asked("a b " * 400_000, "a"))
    with pytest.raises(K3Error, match="give max_length"):
        model.generate_until(asked("a b " * 400_000, {"until": []}))


def test_chat_prompts_from_the_cache_of_requests_score_as_they_first_did(tmp_path, monkeypatch):
    monkeypatch.setattr("lm_eval.caching.cache.PATH", str(tmp_path))
    first, second = (answers(choices(), apply_chat_template=True, cache_requests=True) for _ in "12")
    assert first == second and any(tmp_path.glob("requests-*"))


def test_only_a_chat_prompt_is_read_and_ended_as_a_chat():
    model = HarnessModel(progress=False)
    prompt = template.render([{"role": "user", "content": "Hi"}], True)
    assert model.generate_until(asked(prompt, {"until": [], "max_gen_toks": 20})) == ["Hello! How can I help?"]
    model.apply_chat_template([{"role": "user", "content": "Hi"}])
    plain = f"a{template.END}{template.SPECIAL}<|close|>"
    assert model.tok_encode(plain) == model.model.tokenizer.encode(plain)


def test_the_cache_of_answers_serves_one_variant(tmp_path):
    cache = str(tmp_path / "answers")
    assert answers(choices(), use_cache=cache) == answers(choices(), use_cache=cache)
    for options, differing in ({"top_k": 2}, "variant"), ({"max_length": 2}, "max_length"):
        with pytest.raises(K3Error, match=f"differ in: {differing}. Give --use_cache another"):
            answers(choices(), HarnessModel(progress=False, **options), use_cache=cache)
