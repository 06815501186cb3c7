"""Plans for tasks, and plans for a machine that is somewhere else."""

import json

import pytest
from command import kimi
from tasks import TASKS, choices, task

from kimi_k3 import K3Error
from kimi_k3.experiments import ablate, score_tasks
from kimi_k3.experiments.bench import release_config, synthetic
from kimi_k3.offload.checkpoint.places import NANO_FOLDER
from kimi_k3.offload.generation.engine import Engine
from kimi_k3.offload.runner.runner import Runner

pytest.importorskip("lm_eval")

THINKING = {"thinking": True, "max_gen_toks": 2000, "plan": True, "progress": False, "backbone": "int8"}


@pytest.fixture(autouse=True)
def in_the_tasks_folder(monkeypatch):
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    monkeypatch.chdir(TASKS)


@pytest.fixture(scope="module")
def full_size(tmp_path_factory):
    """K3's config with k3-nano's tokenizer, and no weights."""
    folder = tmp_path_factory.mktemp("outline")
    (folder / "config.json").write_text(json.dumps(release_config.release_config(synthetic.K3)))
    for name in "tiktoken.model", "tokenizer_config.json":
        (folder / name).write_bytes((NANO_FOLDER / name).read_bytes())
    return folder


def test_the_plan_has_the_batch_the_steps_and_the_bytes_of_the_run(tmp_path, monkeypatch):
    options = {"tasks": [task("sampled"), choices()], "top_k": 8, "expert_cache": 0, "read_ahead": False}
    options |= {"progress": False, "out": tmp_path / "out"}
    with monkeypatch.context() as patch:
        patch.setattr(Runner, "run", None)
        plan = score_tasks(plan=True, **options).summary["plan"]
    assert not (tmp_path / "out").exists()
    step, batches = Engine.step, []
    monkeypatch.setattr(Engine, "step", lambda engine: step(engine) or batches.append(len(engine.running)))
    result = score_tasks(**options)
    assert (plan["batch"], plan["steps"], plan["waves"]) == (max(batches), len(batches), 1)
    assert plan["samples"] == len(result.tables["samples"])
    assert plan["disk_bytes"] == pytest.approx(result.summary["disk_bytes"], rel=0.25)
    assert "Nothing is left" in score_tasks(plan=True, **options).text
    with pytest.raises(K3Error, match="differs in: temperature"):
        score_tasks(plan=True, temperature=0.5, **options)


def test_a_plan_for_a_gpu_that_is_not_here(full_size):
    def plan(**machine):
        options = THINKING | {"device_memory": "80GB", "repeats": 128, "temperature": 1} | machine
        return score_tasks(full_size, tasks=[task("sums")], **options).summary["plan"]

    small = plan(memory="128GB", disk_rate="7GB")
    assert 200 < small["batch"] < 300 and 0 < small["batch"] - small["states_in_host"] < 100
    assert small["step_seconds"] == pytest.approx(1.43e12 / 7e9, rel=0.05)
    assert small["with_more_memory"][0]["batch"] > small["batch"] + 200
    large, slow = plan(memory="1.75TB"), plan(memory="1.75TB", link_rate="25GB")
    assert large["step_disk_bytes"] == 0 and 400 < large["batch"] < 700  # the experts keep their memory
    assert slow["step_seconds"] == pytest.approx(2 * large["step_seconds"], rel=0.1)
    assert plan(memory="1.75TB", cpu_experts=0.25, cpu_split="number")["seconds"] < 0.9 * large["seconds"]
    with pytest.raises(K3Error, match="on the GPU is too small"):
        plan(memory="128GB", device_memory="4GB")


def test_a_sweep_is_planned_for_another_machine_too(full_size):
    def plan(**machine):
        options = {"top_k": 8, "plan": True, "progress": False, "memory": "4TB", "disk_rate": "1TB"}
        return ablate(full_size, max_tokens=2000, **options, **machine).summary["plan"]

    fast = plan(device_memory="80GB")
    assert (fast["memory_bytes"], fast["device_memory_bytes"]) == (4 * 10**12, 80 * 10**9)
    assert fast["seconds"] == pytest.approx(fast["disk_bytes"] / 50e9, rel=0.1)
    assert plan(device_memory="80GB", gpu_tflops=10)["seconds"] > 3 * fast["seconds"]
    assert "give its --device_memory" in kimi("ablate", "--plan", "--device", "cpu", "--link_rate", "9GB").err
