"""Experts divided between the devices of one process, and between real processes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from cluster import free_address, together
from command import kimi
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file
from tiny import K3, close, edit_tensor, expected, ids, quiet

from kimi_k3.offload import download
from kimi_k3.offload.machine.expert_parallel import ExpertParallel
from kimi_k3.offload.machine.hosts import Hosts

PROMPT = ",".join(map(str, ids()))


@given(st.integers(1, 16), st.integers(1, 8))
def test_shares_are_even_and_a_hosts_do_not_depend_on_its_devices(processes, devices):
    experts, shares = np.arange(896), ExpertParallel(Hosts(processes - 1, processes), (None,) * devices)
    counts = np.bincount(shares.owner(experts), minlength=shares.count)
    assert counts.max() - counts.min() <= 1
    assert (np.isin(shares.owner(experts), shares.ranks) == (experts % processes == processes - 1)).all()


@pytest.mark.slow
@pytest.mark.parametrize("gpu", [None, "nvidia"])
def test_the_oracle_on_several_devices(gpu):
    model, truth = quiet(devices=3, expert_cache=0, gpu=gpu), expected()
    result = model.logits(ids("prompt150"))
    close(result.logits, truth["prompt150.logits"], 1e-3)
    assert result.stats.expert_demand_reads == sum(len(np.unique(layer)) for layer in truth["prompt150.router_ids"])
    assert model.generate(ids(), max_tokens=16, ignore_eos=True).token_ids == truth["prompt37.greedy_ids"].tolist()
    np.testing.assert_array_equal(model.logits_batch([ids(), ids("prompt150")])[1].logits, result.logits)


ORACLE = """
import json, sys
from kimi_k3.offload import load
from tiny import K3, ids, np

address, count, index, out = sys.argv[1:]
model = load(K3, expert_cache=0, progress=False, coordinator=address, num_processes=int(count), process_id=int(index))
result = model.logits(ids("prompt150"))
result.save(f"{out}/{index}")
print(json.dumps([model.generate(ids(), max_tokens=16, ignore_eos=True).token_ids, result.stats.expert_bytes]))
"""


@pytest.mark.slow
@pytest.mark.parametrize("count", [2, 4])
def test_the_oracle_on_several_processes_that_each_read_their_share(tmp_path, count):
    start, truth = [sys.executable, "-P", "-c", ORACLE, free_address(), str(count)], expected()
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2] / "support")}
    processes = [subprocess.Popen([*start, str(n), tmp_path], stdout=subprocess.PIPE, env=env) for n in range(count)]
    whole = quiet(expert_cache=0).logits(ids("prompt150")).stats.expert_bytes
    tokens, read = zip(*(json.loads(process.communicate(timeout=400)[0]) for process in processes), strict=True)
    assert list(tokens) == [truth["prompt37.greedy_ids"].tolist()] * count
    assert sum(read) == whole
    assert list(read) == pytest.approx([whole / count] * count, rel=0.2)
    for index in range(count):
        close(load_file(tmp_path / str(index))["logits"], truth["prompt150.logits"], 1e-3)


@pytest.mark.slow
def test_hosts_that_store_only_their_shares(hub, tmp_path, monkeypatch):
    for index in range(2):
        found = download("someone/tiny", dir=tmp_path / str(index), num_processes=2, process_id=index, progress=False)
        assert (found.missing_experts, found.share) == (8 * 32 // 2, [2, index])
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    options = [
        "--ids",
        PROMPT,
        "--max_tokens",
        16,
        "--ignore_eos",
        "--backbone",
        "original",
        "--draft",
        "ngram",
        "--json",
    ]
    for run in together([["generate", "--model", tmp_path / str(index), *options] for index in range(2)]):
        assert json.loads(run.out)["token_ids"] == expected()["prompt37.greedy_ids"].tolist(), run.err


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["the model's backbone", "top_k", "prompts", "devices"])
def test_hosts_that_differ_are_refused_at_the_start(folder, cause):
    edit_tensor(folder, 5, "self_attn.o_proj.weight", lambda values: -values)
    own = {"top_k": ["--top_k", 2], "prompts": ["--ids", 7], "devices": ["--devices", 2]}.get(
        cause, ["--model", folder]
    )
    command = ["generate", "--model", K3, "--ids", PROMPT]
    for run in together([command, command + own]):
        assert (run.status, run.out) == (2, "")
        assert f"The processes differ in {cause}" in run.err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--num_processes", 2], "need --coordinator"),
        (["--coordinator", "localhost"], "HOST:PORT"),
        (["--coordinator", "localhost:1", "--num_processes", 2, "--process_id", 2], "from 0 to 1"),
        (["--coordinator", "127.0.0.1:1", "--num_processes", 2], "Give --process_id"),
        (["--devices", 0], "from 1 to"),
        (["--devices", 9], "JAX has 3"),
    ],
)
def test_bad_flags(flags, cause):
    quiet()
    run = kimi("generate", "--prompt", "A", *flags)
    assert (run.status, cause in run.err) == (2, True)
