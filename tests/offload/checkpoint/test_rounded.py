import errno
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import zlib
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from command import kimi
from safetensors import safe_open
from tiny import (
    K3,
    LAYER,
    all_tensors,
    close,
    decode_mxfp4,
    edit_tensor,
    flip,
    ids,
    quiet,
    shard,
    single_file,
    squeezed,
)

from kimi_k3 import K3Error
from kimi_k3.kernels.quantize import quantize_mxfp4
from kimi_k3.offload.checkpoint import checked, rounded
from kimi_k3.offload.disk.files import CHECKED_BYTES

BUILD = """
import dataclasses, os, sys
from kimi_k3.offload import load
from kimi_k3.kernels.quantize import ROUNDINGS

calls, quantize = [], ROUNDINGS["int8"].quantize

def counted(weights):
    calls.append(None)
    if len(calls) == int(sys.argv[2]):
        os.kill(os.getpid(), 9)
    return quantize(weights)

ROUNDINGS["int8"] = dataclasses.replace(ROUNDINGS["int8"], quantize=counted)
load(sys.argv[1], backbone="int8", progress=False).logits([1])
"""


def build(folder, die_at=0):
    return subprocess.Popen([sys.executable, "-P", "-c", BUILD, folder, str(die_at)])


def copies(home):
    return {path.name: path.stat().st_ino for path in home.glob("*-v1/*/*.safetensors")}


def logits(folder=K3, backbone="int8"):
    return quiet(folder, backbone=backbone).logits(ids()).logits


@pytest.mark.parametrize("backbone", ["int8", "mxfp4"])
def test_it_is_the_model_with_each_projection_rounded(tmp_path, monkeypatch, backbone):
    monkeypatch.setattr(rounded, "PIECE_WEIGHTS", 500)
    tensors = all_tensors(K3)
    for name, array in tensors.items():
        untouched = ("embed_tokens", "_res_proj", "moe.gate.", ".experts.")
        if array.ndim == 2 and not any(part in name for part in untouched):
            values = array.astype(np.float32)
            scales = np.abs(values).max(axis=1, keepdims=True) / np.float32(127)
            tensors[name] = np.rint(values / scales) * scales
            if backbone == "mxfp4" and values.shape[1] % 32 == 0:
                packed = jax.device_get(jax.jit(quantize_mxfp4)(values))
                tensors[name] = decode_mxfp4(packed.codes, packed.scales)
    close(logits(backbone=backbone), quiet(single_file(tmp_path / "rounded", tensors)).logits(ids()).logits, 1e-3)


def test_it_is_versioned_safetensors_and_built_once(home):
    logits()
    first = copies(home)
    logits()
    assert len(first) == 10
    assert copies(home) == first
    with safe_open(next(home.glob("int8-v1/*/layer-003.*.safetensors")), "numpy") as file:
        assert (file.metadata()["format"], file.metadata()["version"]) == ("kimi-k3-int8", "1")
        assert file.get_tensor(f"{LAYER}.3.self_attn.o_proj.weight_int8").dtype == np.int8


def test_the_mxfp4_copy_is_stored_beside_the_int8_copy(home):
    logits()
    logits(backbone="mxfp4")
    assert [len(list(home.glob(f"{name}/*/*.safetensors"))) for name in ("int8-v1", "mxfp4-v1")] == [10, 10]
    with safe_open(next(home.glob("mxfp4-v1/*/layer-003.*.safetensors")), "numpy") as file:
        assert (file.metadata()["format"], file.metadata()["version"]) == ("kimi-k3-mxfp4", "1")
        suffixes = {name.partition(".weight")[2] for name in file.offset_keys()}
    assert suffixes == {"", "_packed", "_scale", "_int8", "_row_scale"}  # k3-tiny's width of 56 is no multiple of 32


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
    os.truncate(next(home.glob("int8-v1/*/layer-003.*.safetensors")), 5000)
    np.testing.assert_array_equal(logits(), before)


@pytest.mark.slow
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


def damage(home):
    path = next(home.glob("*-v1/*/layer-003.*.safetensors"))
    flip(path, path.stat().st_size // 2, 0x40)
    return path


@pytest.mark.parametrize("backbone", ["int8", "mxfp4"])
def test_damage_is_found_by_doctor_and_rebuilt_by_the_next_run(home, caplog, backbone):
    def damaged():
        run = kimi("doctor", "--model", K3, "--backbone", backbone, "--json")
        found = json.loads(run.out)["damaged"]
        assert run.status == bool(found)
        return found

    before, first, path = logits(backbone=backbone), copies(home), damage(home)
    assert damaged() == [str(path)]
    np.testing.assert_array_equal(logits(backbone=backbone), before)
    assert f"{path} is damaged, and is being rebuilt" in caplog.text
    assert (damaged(), len(copies(home).items() & first.items())) == ([], 9)


def test_a_copy_without_checksums_is_used_and_its_damage_is_not_blessed(home):
    """As the first release left it."""
    before, first, path = logits(), copies(home), damage(home)
    for checksums in home.glob("int8-v1/*/*.json"):
        checksums.unlink()
    np.testing.assert_array_equal(logits(), before)
    assert {name for name, inode in copies(home).items() if inode != first[name]} == {path.name}
    assert len(list(home.glob("int8-v1/*/*.json"))) == 10


@pytest.mark.parametrize("seen", ["by its change time", "by a later check"])
def test_damage_under_a_running_model(home, monkeypatch, seen):
    monkeypatch.setattr(checked, "RECHECK", 1 if seen == "by a later check" else 10**6)
    before = (model := squeezed(0, backbone="int8")).logits(ids()).logits
    path = damage(home)
    if seen == "by a later check":
        model.runtime.runner.weights.index.backbone[6].extents[0].file._changed_at = path.stat().st_ctime_ns
    np.testing.assert_array_equal(model.logits(ids()).logits, before)


def test_a_piece_is_checked_once_and_then_rarely(monkeypatch):
    checks, checksum = [], checked.CheckedFile.checksum
    monkeypatch.setattr(checked.CheckedFile, "checksum", lambda *given: checks.append(1) or checksum(*given))
    squeezed(0, backbone="int8").generate([1], max_tokens=10, ignore_eos=True)
    assert 10 <= len(checks) <= 20  # of 10 files, each of which is read 20 times


def test_checksums_span_pieces_of_any_size():
    data, summer = np.random.default_rng(0).bytes(5 * CHECKED_BYTES // 2), checked.Summer()
    for start, stop in itertools.pairwise([0, 7, 7, CHECKED_BYTES, 2 * CHECKED_BYTES + 1, len(data)]):
        summer.add(memoryview(data)[start:stop])
    assert summer.checksums == [zlib.crc32(data[at : at + CHECKED_BYTES]) for at in range(0, len(data), CHECKED_BYTES)]
