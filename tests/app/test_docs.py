"""The worked examples run as they are written."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from command import EXECUTABLE, kimi

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_studies(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    commands = [
        shlex.split(line)
        for block in blocks("docs/studies.md", "sh")
        for line in block.replace("\\\n", "").splitlines()
    ]
    assert {"ablate", "verify", "routing", "capture", "attribute"} <= {command[1] for command in commands}
    for command in commands:
        if "--memory" in command:  # what this process already holds would count against it
            subprocess.run([EXECUTABLE, *command[1:]], check=True)
        else:
            run = kimi(*command[1:])
            assert run.status == 0, run.err
    [example] = blocks("docs/studies.md", "python")
    exec(example, names := {})
    assert names["result"].summary["arms"][1]["kl_mean"] > 0


def test_from_a_data_set_to_a_figure(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(blocks("docs/example.md", "python")[0], {})
    lines = [line for block in blocks("docs/example.md", "sh") for line in block.replace("\\\n", "").splitlines()]
    runs = [kimi(*shlex.split(line)[1:]) for line in lines]
    assert [run.err for run in runs if run.status] == []
    assert "Waves" in runs[0].out and "the schedule is" in runs[2].out and "arms are finished already" in runs[3].err
    arms = [json.loads(Path(f"out/{name}/summary.json").read_text())["arms"] for name in ("chats", "small")]
    masked, pruned = arms[0][2], arms[1][0]
    assert pruned["perplexity"] == pytest.approx(masked["perplexity"], rel=1e-3)
    assert Path("out/paper/chats-scan.pdf").read_bytes().startswith(b"%PDF")


def test_the_python_api():
    """In a process of its own, since what a process already holds counts against `memory`."""
    script = "\n".join([*blocks("README.md", "python"), *blocks("docs/api.md", "python"), "print(output.logits.shape)"])
    run = subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, text=True)
    assert run.stdout.endswith("(1, 4096)\n"), run.stderr


def test_the_recipes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks("docs/research.md", "python")), names := {})
    assert names["lens"][-1].argmax() == names["model"].logits(names["prompt"]).logits[-1].argmax()
    assert names["plain"] != names["steered"]
    assert names["shares"].max() > 0
    assert set((names["cheap"].captured["expert_weights@3"] != 0).sum(axis=1)) == {2, 16}
    assert names["reads"]["plain"] > names["reads"]["bonus 0.05"] > names["reads"]["bonus 0.2"]
    free, held = (divergence.mean() for divergence in names["divergences"])
    assert free > held > 0


def test_the_recipes_that_change_weights(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks("docs/training.md", "python")), names := {})
    assert sum(map(str.isupper, names["steered"])) > len(names["steered"]) / 3
    _, plain, gained = (arm["kl_mean"] for arm in names["gained"].summary["arms"])
    assert gained != plain and gained == pytest.approx(plain, rel=0.1)
    _, dropped, merged = (arm["kl_mean"] for arm in names["merging"].summary["arms"])
    assert 0 < dropped < merged
    assert names["load"]("out/merged").config.moe.experts_in(3) == names["model"].config.moe.experts - 1


def test_a_lora_wins_back_some_of_a_lower_k(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    [script] = blocks("docs/training.md", "sh")
    runs = [kimi(*shlex.split(line)[1:]) for line in script.replace("\\\n", "").splitlines()]
    assert [run.err for run in runs if run.status] == []
    overall = json.loads(Path("out/distilled/summary.json").read_text())["held_out"]["comparisons"][0]
    assert (overall["arm"], overall["other"]) == ("trained", "k=4") and overall["kl_mean_difference_interval"][1] < 0
    assert kimi("report", "out/distilled", "--out", "out/paper").status == 0
    assert Path("out/paper/training.pdf").exists()


def test_the_tool_call(capsys):
    exec(*blocks("docs/chat.md", "python"), {})
    assert "sunny" in capsys.readouterr().out


def test_task_scores(tmp_path):
    script = blocks("docs/tasks.md", "python")[0]
    run = subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, text=True, cwd=tmp_path)
    assert run.stdout.startswith("16 1.0\n4 "), run.stderr


def test_a_reasoning_benchmark(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    [script] = blocks("docs/reasoning.md", "sh")
    path = f"{Path(EXECUTABLE).parent}{os.pathsep}{os.environ['PATH']}"
    run = subprocess.run(["sh", "-ec", script], capture_output=True, text=True, env=os.environ | {"PATH": path})
    assert run.returncode == 0, run.stderr
    baseline, _, fewest = (row["value"] for row in json.loads(Path("out/capitals/summary.json").read_text())["scores"])
    assert baseline > 0.8 > fewest
    exec(*blocks("docs/reasoning.md", "python"), {})


def test_a_sliding_window_on_k31(monkeypatch):
    monkeypatch.chdir(ROOT)
    exec(*blocks("docs/k31.md", "python"), names := {})
    assert names["run"].captured["index_ids@3"][-1].tolist() == list(range(39, 23, -1))
