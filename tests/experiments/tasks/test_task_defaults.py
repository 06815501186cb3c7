"""A study's seed, length and intervals, and the studies that the release with a length of 4,096 left."""

import csv
import json
import tarfile

import pyarrow.parquet as pq
import pytest
from command import kimi
from tasks import TASKS, choices, task

from kimi_k3 import K3Error
from kimi_k3.experiments import score_tasks, write_report
from kimi_k3.experiments.sweep.store import Store
from kimi_k3.offload.api.runtime import Runtime

NONE_OF_8 = pytest.approx([0, 0.3244], abs=1e-4)


@pytest.fixture(autouse=True)
def among_the_tasks(monkeypatch):
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    monkeypatch.chdir(TASKS)


def study(config, out, **options):
    return score_tasks(tasks=[config], out=out, progress=False, **options)


def generated(out):
    """By an arm's place and a document, from this release's samples or from the texts that an earlier one stored."""
    if (out / "samples.parquet").exists():
        samples = pq.read_table(out / "samples.parquet").to_pylist()
        arms = list(dict.fromkeys(row["arm"] for row in samples))
        return {(arms.index(row["arm"]), row["document"]): row["response"] for row in samples}
    rows = (row for part in Store(out).all_kept("generations") for row in part.to_pylist())
    return {(row["arm"], row["request"]): row["text"] for row in rows}


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def released(tmp_path, monkeypatch):
    """A study is tied to the times of the model's files, and to its kind of kernels. These become today's."""
    with tarfile.open(TASKS.parent / "tasks-v1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")

    def stop(store, settings, given):
        today.update(settings)
        raise KeyboardInterrupt

    today = {}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Store, "claim", stop)
        study(task("sums"), tmp_path / "never made", top_k=4)
    for path in tmp_path.glob("*/settings.json"):
        then = json.loads(path.read_text())
        for old, new in zip(then["arms"], today["arms"], strict=False):
            old["kernels"] = new["kernels"]
        path.write_text(json.dumps(then | {key: today[key] for key in ("model", "device")}))
    return tmp_path


def test_a_released_study_resumes_and_is_redrawn_with_right_intervals(released, monkeypatch):
    with (write_report(released / "sums", out=released / "redrawn").out / "scores.csv").open() as file:
        row = next(csv.DictReader(file))
    assert [float(row["Value low"]), float(row["Value high"])] == NONE_OF_8
    monkeypatch.setattr(Runtime, "run", None)  # every answer is stored
    baseline, arm = study(task("sums"), released / "sums", top_k=4).summary["scores"]
    assert (baseline["value"], baseline["value_interval"], baseline["difference_interval"]) == (0, NONE_OF_8, [0, 0])
    assert arm["difference_interval"] == pytest.approx([-0.3244, 0.3244], abs=1e-4)


def test_a_released_study_of_cut_prompts_is_left_alone_unless_they_are_asked_for(released):
    before = contents(released / "long")
    with pytest.raises(K3Error, match=r"cuts 4 of 4 requests.*another --out.*--max_length 4096"):
        study(task("long"), released / "long")
    assert contents(released / "long") == before
    result = study(task("long"), released / "long", max_length=4096)
    assert result.summary["cuts"]["cut_requests"] == 4 and "cuts 4 of 4 requests" in " ".join(str(result).split())


@pytest.mark.slow
def test_a_long_prompt_is_scored_whole(tmp_path):
    assert "cuts" not in study(task("long"), tmp_path).summary
    [part] = Store(tmp_path).all_kept("likelihoods")
    assert len(set(part["logprob"].to_pylist())) == 4


@pytest.mark.slow
def test_another_seed_gives_other_samples_and_the_arms_share_theirs(released, monkeypatch):
    def sampled(name, *flags):
        assert kimi("eval", "--tasks", "sampled.yaml", "--out", released / name, *flags).status == 0
        return generated(released / name)

    study(task("sampled"), released / "unseeded")
    assert generated(released / "unseeded") == generated(released / "sampled")
    monkeypatch.chdir("seed")
    one, other = sampled("one", "--seed", 1), sampled("other", "--seed", 2)
    assert all(one[place] != other[place] for place in one)
    with_an_arm = sampled("one", "--seed", 1, "--arm", "k@1=16")  # which routes as the baseline does
    assert [with_an_arm[1, number] for number in range(3)] == list(one.values())
    assert "differs in: seed" in kimi("eval", "--tasks", "sampled.yaml", "--out", released / "other").err


@pytest.mark.slow
@pytest.mark.parametrize(("by_size", "count"), [(True, 3 + 8), (False, 4 / (1 / 3 + 1 / 8))])
def test_a_group_counts_its_documents_as_it_weighs_them(tmp_path, by_size, count):
    """One choice is always the likelier, so the small task scores 1 and the large one 0, or both score 0."""
    large = {"dataset_kwargs": task("sums")["dataset_kwargs"], "doc_to_text": "question"}
    likelier = {"doc_to_choice": ["the", "zq xj vk qz jx"]}
    for target, value in (1, 0), (0, 3 / 11 if by_size else 1 / 2):
        tasks = [
            choices("small", doc_to_target=target, **likelier),
            choices("large", doc_to_target=1, **large, **likelier),
        ]
        group = {
            "group": "both",
            "task": tasks,
            "aggregate_metric_list": [{"metric": "acc", "weight_by_size": by_size}],
        }
        (tmp_path / "both.yaml").write_text(json.dumps(group))
        scores = study("both", tmp_path / str(target), include_path=tmp_path).summary["scores"]
        [row] = (row for row in scores if row["task"] == "both")
        low, high = row["value_interval"]
        assert row["value"] == pytest.approx(value) and low <= value
        assert (high - value) ** 2 == pytest.approx(1.959964**2 * high * (1 - high) / count)  # Wilson's equation
