import errno
import os
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors import safe_open
from tiny import K3, LAYER, all_tensors, close, edit_tensor, ids, quiet, shard, single_file

from kimi_k3 import K3Error
from kimi_k3.offload.checkpoint import int8

BUILD = """
import os, sys
from kimi_k3.offload import load
from kimi_k3.offload.checkpoint import int8

calls, quantize = [], int8.quantize_int8

def counted(weights):
    calls.append(None)
    if len(calls) == int(sys.argv[2]):
        os.kill(os.getpid(), 9)
    return quantize(weights)

int8.quantize_int8 = counted
load(sys.argv[1], backbone="int8", progress=False).logits([1])
"""


def build(folder, die_at=0):
    return subprocess.Popen([sys.executable, "-P", "-c", BUILD, folder, str(die_at)])


def copies(home):
    return {path.name: path.stat().st_ino for path in home.glob("int8-v1/*/*.safetensors")}


def logits(folder=K3):
    return quiet(folder, backbone="int8").logits(ids()).logits


def test_it_is_the_model_with_each_projection_rounded(tmp_path, monkeypatch):
    monkeypatch.setattr(int8, "PIECE_WEIGHTS", 500)
    tensors = all_tensors(K3)
    for name, array in tensors.items():
        untouched = ("embed_tokens", "_res_proj", "moe.gate.", ".experts.")
        if array.ndim == 2 and not any(part in name for part in untouched):
            values = array.astype(np.float32)
            scales = np.abs(values).max(axis=1, keepdims=True) / np.float32(127)
            tensors[name] = np.rint(values / scales) * scales
    close(logits(), quiet(single_file(tmp_path / "rounded", tensors)).logits(ids()).logits, 1e-3)


def test_it_is_versioned_safetensors_and_built_once(home):
    logits()
    first = copies(home)
    logits()
    assert len(first) == 10
    assert copies(home) == first
    with safe_open(next(home.glob("int8-v1/*/layer-003.*")), "numpy") as file:
        assert (file.metadata()["format"], file.metadata()["version"]) == ("kimi-k3-int8", "1")
        assert file.get_tensor(f"{LAYER}.3.self_attn.o_proj.weight_int8").dtype == np.int8


def test_a_changed_source_is_never_served_stale_even_with_its_time_put_back(folder, home, tmp_path):
    before, first = logits(folder), copies(home)
    status = shard(folder, 2).stat()
    edit_tensor(folder, 2, "self_attn.o_proj.weight", lambda values: -values)
    os.utime(shard(folder, 2), ns=(status.st_atime_ns, status.st_mtime_ns))
    after = logits(folder)
    assert len(copies(home)) == 10
    assert len(copies(home).items() & first.items()) == 9
    assert np.abs(after - before).max() > 1
    np.testing.assert_array_equal(after, logits(shutil.copytree(folder, tmp_path / "fresh")))


def test_a_truncated_copy_is_rebuilt(home):
    before = logits()
    os.truncate(next(home.glob("int8-v1/*/layer-003.*")), 5000)
    np.testing.assert_array_equal(logits(), before)


def test_a_kill_loses_at_most_a_layer_and_two_builders_do_no_harm(home, tmp_path, monkeypatch):
    assert build(K3, die_at=45).wait() == -signal.SIGKILL  # within layer 3
    kept = copies(home)
    assert len(kept) == 3
    assert [builder.wait() for builder in [build(K3), build(K3)]] == [0, 0]
    finished = copies(home)
    assert kept.items() < finished.items()
    assert not list(home.rglob("*.partial"))
    resumed = logits()
    assert copies(home) == finished
    monkeypatch.setenv("KIMI_K3_HOME", str(tmp_path / "other"))
    np.testing.assert_array_equal(resumed, logits())


def test_free_space_is_checked_first(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(K3Error, match=r"Not enough disk space.*KIMI_K3_HOME"):
        logits()


def test_a_disk_that_fills_leaves_nothing_partial(home, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(K3Error, match="No space left"):
        logits()
    assert [path.name for path in home.glob("int8-v1/*/*")] == ["lock"]
