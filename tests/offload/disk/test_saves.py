"""Saves' arrays, which orbax writes and reads. `.ci/run` tries these on its oldest and newest versions too."""

import asyncio
import shutil
import subprocess
import sys
import tarfile
import textwrap
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kimi_k3 import K3Error
from kimi_k3.offload.disk import array_handlers
from kimi_k3.offload.disk.saves import Damaged, Saves, checksum

DATA = Path(__file__).parents[2] / "data"
ARRAYS = [np.arange(5), np.zeros((3, 2), np.float32), jnp.arange(90, dtype="bfloat16"), np.array([-0.0]), np.array(7)]


def checksums(arrays):
    return [checksum(array) for array in arrays]


@pytest.mark.parametrize("free_bytes", [10**12, 10**6])
def test_arrays_come_back_in_order_whether_or_not_room_is_short(tmp_path, monkeypatch, caplog, free_bytes):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free_bytes))
    arrays = [*ARRAYS, *np.arange(24).reshape(12, 2)]
    Saves(tmp_path, 1).save({}, arrays)
    assert checksums(Saves(tmp_path, 1).arrays()) == checksums(arrays)
    assert caplog.text == ""


def test_saving_and_reading_inside_an_event_loop(tmp_path):
    async def notebook_cell():
        Saves(tmp_path, 1).save({}, ARRAYS)
        return checksums(Saves(tmp_path, 1).arrays())

    assert asyncio.run(notebook_cell()) == checksums(ARRAYS)


def test_a_save_copies_a_few_arrays_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(array_handlers, "BATCH_BYTES", 2_000_000)
    arrays = list(np.zeros((40, 1_000_000), np.uint8))
    tracemalloc.start()
    try:
        Saves(tmp_path, 1).save({}, arrays)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 10_000_000


def test_an_array_is_read_only_when_it_is_asked_for(tmp_path):
    Saves(tmp_path, 1).save({}, list(np.random.rand(2, 1000)))
    arrays = Saves(tmp_path, 1).arrays()
    next(arrays)
    shutil.rmtree(tmp_path / "1")
    with pytest.raises(Damaged):
        next(arrays)


@pytest.mark.parametrize("contents", ["", "[]", "{}", '{"tree_metadata": {"a": 1}}', '{"tree_metadata": []}'])
def test_any_damage_to_orbaxs_metadata_is_named(tmp_path, contents):
    Saves(tmp_path, 1).save({}, ARRAYS)
    (tmp_path / "1/arrays/_METADATA").write_text(contents)
    with pytest.raises(Damaged, match=f"{tmp_path} is damaged: ."):
        list(Saves(tmp_path, 1).arrays())


def test_a_released_save_of_jaxs_arrays_gives_numpys(tmp_path):
    with tarfile.open(DATA / "formats-20bc4ac.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    arrays = Saves(tmp_path / "unfinished/ablate/progress/state", 100).arrays()
    assert {type(array) for array in arrays} == {np.ndarray}


def test_a_process_for_which_orbax_writes_nothing_keeps_the_last_save(tmp_path, monkeypatch):
    Saves(tmp_path, 1).save({}, ARRAYS)
    with monkeypatch.context() as patch, pytest.raises(K3Error, match="Only process 0"):
        patch.setattr(jax, "process_index", lambda: 1)
        Saves(tmp_path, 1).save({}, [np.arange(2)])
    assert checksums(Saves(tmp_path, 1).arrays()) == checksums(ARRAYS)


def test_a_disk_that_fills_in_the_middle_of_a_save_prints_nothing(tmp_path):
    program = """
        import pathlib, resource, sys, time
        import numpy as np
        from kimi_k3 import K3Error
        from kimi_k3.offload.disk.saves import Saves

        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        try:
            Saves(pathlib.Path(sys.argv[1]), 1).save({}, [np.arange(3), *np.random.rand(30, 50_000)])
        except K3Error as error:
            print(error)
        time.sleep(0.5)  # for any write that is still under way
    """
    command = [sys.executable, "-P", "-c", textwrap.dedent(program), tmp_path]
    run = subprocess.run(command, capture_output=True, text=True)
    message = f"Cannot save in {tmp_path}: File too large. Make room, or choose a place on another drive.\n"
    assert (run.stderr, run.stdout, list(tmp_path.iterdir())) == ("", message, [])
