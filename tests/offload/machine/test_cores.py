import os
import platform
import sys
from pathlib import Path

import numpy as np
import pytest
from tiny import ids, quiet

from kimi_k3.kernels import library
from kimi_k3.offload.disk import buffers, numa

on_linux = pytest.mark.skipif(sys.platform != "linux" or platform.machine() not in numa.SYSTEM_CALLS, reason="Linux's")


def test_a_cap_reaches_the_kernels_and_xla_and_lasts_and_changes_no_bit(monkeypatch):
    bits, told, set_threads = quiet().logits(ids()).logits, [], library.set_threads
    monkeypatch.setattr(library, "set_threads", lambda count: told.append(count) or set_threads(count))
    monkeypatch.setattr("kimi_k3.offload.machine.limits.allowed_cores", lambda: 4)
    np.testing.assert_array_equal(quiet(threads=1).logits(ids()).logits, bits)
    assert (quiet().runtime.settings.threads, told, os.environ["PJRT_NPROC"]) == (1, [1, 1], "1")


@on_linux
@pytest.mark.parametrize(("cores", "policy", "nodes"), [({0, 1, 2}, 0, (0, 3)), ({2}, 0, ()), ({0, 2}, 2, ())])
def test_pages_go_to_the_nodes_of_our_cores_unless_numactl_has_chosen(tmp_path, monkeypatch, cores, policy, nodes):
    for entry in ("node0/cpu0", "node0/cpu1", "node1/memory0", "node2/cpu9", "node3/cpu2"):
        (tmp_path / "sys/devices/system/node" / entry).mkdir(parents=True)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: cores)
    monkeypatch.setattr(numa, "_policy", lambda: policy)
    assert numa.spread_nodes(tmp_path) == nodes


@on_linux
def test_linux_takes_the_policy_for_a_buffer(monkeypatch):
    probe = buffers.allocate(buffers.PAGE)
    if not (maps := Path("/proc/self/numa_maps")).exists() or not numa.spread(probe.ctypes.data, len(probe), (0,)):
        pytest.skip("this kernel has no NUMA policies")
    del probe
    monkeypatch.setattr(numa, "spread_nodes", lambda: (0,))
    buffer = buffers.allocate(1 << 22)
    assert f"{buffer.ctypes.data:x} interleave:0" in maps.read_text()
