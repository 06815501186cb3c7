"""Task scores through the real harness, against log-likelihoods taken directly from `logits`."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax
from tiny import add_tokenizer, close, ids, nvidia, on_instruction_set, quiet, with_room_for

from kimi_k3 import TopK, weigh
from kimi_k3.experiments.harness import likelihood
from kimi_k3.experiments.harness.branches import Pair, grow
from kimi_k3.experiments.harness.likelihood import Likelihoods

# Model-written.
QUESTIONS = [
    ("She opened the", [" door and went into the garden.", " door", " import os"], 0),
    ("def add(a, b):\n    return", [" a + b", " the morning was cold"], 0),
    ("She opened the door, and", [" said", " ="], 0),
]
OPENING = "The following are parts of sentences from old novels and from programs, each of which stops too soon. " * 2


def direct(model, tokens, context):
    rows = log_softmax(model.logits(tokens[:-1]).logits.astype(np.float64), axis=1)[context - 1 :]
    return rows[np.arange(len(rows)), tokens[context:]].sum(), bool((rows.argmax(axis=1) == tokens[context:]).all())


@given(
    st.lists(st.tuples(st.lists(st.integers(0, 1), min_size=2, max_size=45), st.integers(1, 44)), min_size=1),
    st.sampled_from([1, 2, 16]),
)
def test_each_pair_lies_whole_on_one_path_and_a_context_is_there_once(drawn, step):
    pairs = [Pair(np.array(tokens), min(context, len(tokens) - 1)) for tokens, context in drawn]
    branches, holders = grow(pairs, step=step), {}
    assert all(branch.start % step == 0 and branch.start < branch.stop for branch in branches)
    for number, (tokens, context) in enumerate(pairs):
        path = [branch for branch in branches if number in branch.members]
        assert path == list(path[-1].lineage())[::-1]
        spelled = np.concatenate([pairs[branch.members[0]].tokens[branch.start : branch.stop] for branch in path])
        assert spelled.tolist() == tokens[:-1].tolist()
        if shared := context - context % step:
            holder = next(branch for branch in path if branch.start < shared <= branch.stop)
            assert holders.setdefault(tuple(tokens[:context]), holder) is holder


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["auto", "jax", "cuda"])
@pytest.mark.parametrize("numerics", ["exact", "approx"])
def test_a_likelihood_has_the_same_bits_whatever_shares_its_opening(monkeypatch, backend, numerics):
    if backend != "auto":
        on_instruction_set(backend, monkeypatch)
    runtime, long = quiet(gpu=backend == "cuda" and nvidia(), numerics=numerics).runtime, ids("prompt150")
    endings = [[5], [5, 6, 7], [9, 8]]
    pairs = [Pair(np.array([*long[:stop], *ending]), stop) for stop in (37, 150) for ending in endings]

    def scores(pairs):
        sweep = Likelihoods(runtime, [runtime.spec], pairs)
        sweep.run()
        return sweep.logprobs[0].tolist()

    assert scores(pairs) == [scores([pair])[0] for pair in pairs]


@pytest.mark.parametrize("waves", ["one", "many"])
def test_shared_contexts_in_one_sweep_or_in_waves(monkeypatch, waves):
    model, long = quiet(), ids("prompt150")
    endings = [[5], [9], [5, 6, 7], [5, 6, 8], ids().tolist()]
    pairs = [Pair(np.array([*long[:stop], *ending]), stop) for stop in (1, 40, 150) for ending in endings]
    sweep = Likelihoods(model.runtime, [model.runtime.spec], pairs)
    if waves == "many":
        longest_path = max(sweep._rows_for(list(branch.lineage())[::-1]) for branch in grow(pairs))
        monkeypatch.setattr(likelihood, "plan_one_use", with_room_for(longest_path))
    sweep.run()
    assert (model.runtime.runner.traffic.passes == 1) == (waves == "one")
    assert sum(branch.stop - branch.start for branch in grow(pairs)) <= 150 + 3 * (2 + 36)
    logprobs, greedy = zip(*(direct(model, *pair) for pair in pairs), strict=True)
    close(sweep.logprobs[0], logprobs, 2e-3)
    assert sweep.greedy[0].tolist() == list(greedy)


@pytest.mark.slow
def test_tasks_through_the_harness(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    lm_eval = pytest.importorskip("lm_eval")
    from lm_eval.tasks import TaskManager

    from kimi_k3.experiments.harness import HarnessModel

    rows = [{"text": text, "choices": choices, "label": label} for text, choices, label in QUESTIONS]
    (data := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    common = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}, "test_split": "test"}
    choosing = {"doc_to_choice": "choices", "doc_to_target": "label", "target_delimiter": "", "description": OPENING}
    tasks = {
        "multiple_choice": choosing,
        "loglikelihood_rolling": {"doc_to_target": "text"},
        "generate_until": {"doc_to_target": "text", "generation_kwargs": {"until": ["e"], "max_gen_toks": 8}},
    }
    configs = [common | {"task": kind, "output_type": kind, "doc_to_text": "text"} | own for kind, own in tasks.items()]
    ours, manager = HarnessModel(top_k=4, progress=False), TaskManager(include_defaults=False)
    results = lm_eval.simple_evaluate(ours, tasks=configs, task_manager=manager, bootstrap_iters=0)
    assert results["config"]["variant"]["top_k"] == 4

    model, samples, right = ours.model, results["samples"], []
    encode = model.tokenizer.encode
    for sample, (text, choices, label) in zip(samples["multiple_choice"], QUESTIONS, strict=True):
        wanted = [direct(model, encode(OPENING + text + choice), len(encode(OPENING + text)))[0] for choice in choices]
        close([logprob for logprob, _ in sample["filtered_resps"]], wanted, 1e-3)
        right.append(np.argmax(wanted) == label)
    assert results["results"]["multiple_choice"]["acc,none"] == pytest.approx(np.mean(right))
    for rolled, generated, (text, _, _) in zip(*(samples[kind] for kind in list(tasks)[1:]), QUESTIONS, strict=True):
        close(rolled["filtered_resps"][0], direct(model, [ours.prefix_token_id, *encode(text)], 1)[0], 1e-3)
        assert generated["filtered_resps"] == [model.generate(text, max_tokens=8).text.partition("e")[0]]


def test_a_policy_whose_values_change_is_not_served_from_the_last_call(folder):
    from kimi_k3.experiments.harness import HarnessModel

    def policy(config, scores):
        chosen, _ = TopK()(config, scores)
        return chosen, weigh(config, scores, chosen, keep=np.arange(4) < keep)

    def results(harness):
        asked = [SimpleNamespace(args=("hello", second)) for second in (" there", {"max_gen_toks": 6, "until": []})]
        return harness.loglikelihood(asked[:1], disable_tqdm=True)[0][0], harness.generate_until(asked[1:])

    harness, keep = HarnessModel(add_tokenizer(folder), policy=policy, progress=False), 1
    one, keep = results(harness), 4
    four, own = results(harness), results(HarnessModel(folder, progress=False))
    assert four == (pytest.approx(own[0], abs=1e-3), own[1])
    assert abs(one[0] - own[0]) > 0.1 and one[1] != own[1]
