"""Schedulers, containers and GPUs that cannot be had here. The bindings of NVIDIA's driver are faked."""

import os
import shutil
import socket
import subprocess
import sys
from types import SimpleNamespace

import jax
import psutil
import pytest

from kimi_k3 import K3Error
from kimi_k3.offload.api.settings import make_settings
from kimi_k3.offload.machine import cuda, devices, hosts, limits

GB = 10**9


class Machine:
    """Answers for NVIDIA's driver, for JAX's devices and for the system's count of memory."""

    def __init__(self, monkeypatch, count=1, visible="all", version=13_000, gpu_bytes=80 * GB, **attributes):
        self.count, self.version, self.gpu_bytes, self.asked = count, version, gpu_bytes, set()
        self.attributes = {"MAJOR": 9} | attributes
        self.config = {"jax_platforms": None, "jax_num_cpu_devices": 8, devices.VISIBLE: visible}
        config = SimpleNamespace(values=self.config, update=self.config.__setitem__)
        memory = psutil.virtual_memory()._replace(available=500 * GB, total=512 * GB)
        monkeypatch.setattr(devices, "jax", SimpleNamespace(config=config, local_devices=self.local_devices))
        self.fake_driver(monkeypatch)
        monkeypatch.setattr(cuda.metadata, "entry_points", lambda group: [SimpleNamespace(name="xla_cuda13")])
        monkeypatch.setattr(devices, "find_driver", cuda.find_driver.__wrapped__)
        monkeypatch.setattr(devices, "_local_rank", devices._local_rank.__wrapped__)
        monkeypatch.setattr(devices, "_integrated", {})
        monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
        monkeypatch.setattr(limits, "cgroup_room", lambda: [])
        monkeypatch.setattr(limits, "resident_bytes", lambda: 0)
        monkeypatch.setattr(os, "environ", {**os.environ, "SLURM_LOCALID": visible} if visible != "all" else {})

    def local_devices(self, backend):
        if backend == "cpu" or self.config["jax_platforms"] == "cpu":
            return jax.local_devices(backend="cpu")
        arena = int(float(os.environ[devices.ARENA_SETTINGS[0]]) * self.gpu_bytes)
        visible, stats = self.config[devices.VISIBLE], {"bytes_limit": arena, "bytes_in_use": 0, "pool_bytes": 0}
        ids = range(self.count) if visible == "all" else map(int, visible.split(","))
        return [SimpleNamespace(platform="gpu", local_hardware_id=n, memory_stats=lambda: stats) for n in ids]

    def fake_driver(self, monkeypatch):
        driver = pytest.importorskip("cuda.bindings.driver")
        done, no_such_gpu = driver.CUresult.CUDA_SUCCESS, driver.CUresult.CUDA_ERROR_INVALID_DEVICE

        def attribute(which, device):
            name = which.name.removeprefix("CU_DEVICE_ATTRIBUTE_").removeprefix("COMPUTE_CAPABILITY_")
            return done, self.attributes.get(name, 0)

        answers = {
            "cuInit": lambda flags: (done,),
            "cuDeviceGetCount": lambda: (done, self.count),
            "cuDeviceGet": lambda ordinal: (done, ordinal) if ordinal < self.count else (no_such_gpu, None),
            "cuDriverGetVersion": lambda: (done, self.version),
            "cuDeviceGetAttribute": attribute,
            "cuDevicePrimaryCtxRetain": lambda device: (done, self.asked.add(device)),
            "cuCtxPushCurrent": lambda context: (done,),
            "cuCtxPopCurrent": lambda: (done, None),
            "cuMemGetInfo": lambda: (done, self.gpu_bytes, self.gpu_bytes),
        }
        for name, answer in answers.items():
            monkeypatch.setattr(driver, name, answer)


@pytest.mark.parametrize(
    ("visible_gpus", "each", "taken"), [(4, 1, [2]), (1, 1, [0]), (8, 2, [4, 5])], ids=["all", "its own", "two each"]
)
def test_under_slurm_the_driver_is_asked_about_the_gpu_that_jax_takes(monkeypatch, visible_gpus, each, taken):
    machine = Machine(monkeypatch, count=visible_gpus, visible="2")  # as `jax.distributed` leaves it for local task 2
    settings = make_settings(devices=each)
    settings.gpu.driver.memory_bytes()
    assert ([device.local_hardware_id for device in settings.devices], machine.asked) == (taken, {taken[0]})


@pytest.mark.parametrize(("count", "given", "used"), [(1, None, "1"), (1, "0", "0"), (2, None, None)])
def test_one_gpu_gets_asynchronous_dispatch_unless_the_user_has_chosen(monkeypatch, count, given, used):
    Machine(monkeypatch, count=2)
    os.environ.update({devices.ASYNC_DISPATCH: given} if given else {})
    make_settings(devices=count)
    assert os.environ.get(devices.ASYNC_DISPATCH) == used


def test_a_task_without_a_gpu_is_told_so(monkeypatch):
    Machine(monkeypatch, count=2, visible="2")
    with pytest.raises(K3Error, match="needs GPU 2, and 2 are visible"):
        make_settings()


@pytest.mark.parametrize(
    ("facts", "message"),
    [({"MAJOR": 7}, "needs compute capability 7.5, and this GPU has 7.0"), ({"version": 12_040}, "up to CUDA 12")],
)
def test_a_gpu_that_cuda_13_cannot_use(monkeypatch, caplog, facts, message):
    Machine(monkeypatch, **facts)
    with pytest.raises(K3Error, match=rf"{message}.*jax\[cuda12\]"):
        make_settings(device="gpu")
    assert make_settings().gpu is None and message in caplog.text


@pytest.mark.parametrize(
    ("facts", "options", "host", "gpu"),
    [
        ({}, {}, 400, 76.5),
        ({"NUMA_CONFIG": 1}, {}, 0.8 * (500 - 80), 76.5),
        ({"INTEGRATED": 1, "gpu_bytes": 500 * GB}, {}, 10, 390),
        ({"INTEGRATED": 1, "gpu_bytes": 500 * GB}, {"memory": "100GB"}, 10, 90),
        ({"INTEGRATED": 1, "gpu_bytes": 500 * GB}, {"memory": "100GB", "device_memory": "30GB"}, 70, 30),
    ],
    ids=["discrete", "GH200", "GB10", "GB10 within a budget", "GB10 with both"],
)
def test_unified_memory_is_planned_once(monkeypatch, facts, options, host, gpu):
    Machine(monkeypatch, **facts)
    settings = make_settings(**options)
    assert [settings.budget_bytes / GB, settings.gpu.budget_bytes / GB] == pytest.approx([host, gpu], abs=0.01)


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"proc/self/cgroup": "0::/a/b", "a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000\n"}, 3),
        (
            {"proc/self/cgroup": "3:cpu,cpuacct:/", "cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"},
            1,
        ),
        ({"proc/self/cgroup": "3:cpu:/", "cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_a_cpu_quota_bounds_the_cores(tmp_path, monkeypatch, files, cores):
    for name, text in files.items():
        (path := tmp_path / ("" if name.startswith("proc") else "sys/fs/cgroup") / name).parent.mkdir(0o777, True, True)
        path.write_text(text)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    assert limits.usable_cores(tmp_path) == cores


THREADS = """
import os, sys
from pathlib import Path
from kimi_k3.offload.api.settings import make_settings
from kimi_k3.offload.machine import limits
os.sched_getaffinity, limits.usable_cores = lambda _: range(64), lambda: 5
make_settings(device="cpu")
print(sum("XLAEigen" in path.read_text() for path in Path("/proc/self/task").glob("*/comm")))
"""


@pytest.mark.skipif(sys.platform != "linux" or jax.__version_info__ < (0, 10), reason="needs named threads in /proc")
@pytest.mark.slow
def test_xla_starts_as_many_threads_as_the_quota_allows():
    assert subprocess.run([sys.executable, "-P", "-c", THREADS], capture_output=True).stdout == b"5\n"


@pytest.mark.parametrize(
    ("route", "others", "address"),
    [
        ("10.0.0.7", "10.0.0.1", "10.0.0.7"),
        ("127.0.0.1", "10.0.0.1", "10.0.0.1"),
        ("127.0.0.1", "127.0.1.1", "127.0.0.1"),
    ],
    ids=["another host", "the coordinator's, whose name is a loopback address there", "all on one"],
)
def test_collectives_listen_where_the_other_hosts_can_reach(monkeypatch, route, others, address):
    told = {"kimi-k3/coordinator/1": others}
    client = SimpleNamespace(key_value_set=told.__setitem__, blocking_key_value_get=lambda key, _: told[key])
    monkeypatch.setattr(socket.socket, "getsockname", lambda _: (route, 1))
    state = SimpleNamespace(coordinator_address="127.0.1.1:7000", client=client, process_id=0, num_processes=2)
    assert hosts.own_address(state) == address


def test_the_plugin_on_a_machine_without_a_driver_finds_no_gpu(monkeypatch):
    pytest.importorskip("cuda.bindings.driver")
    if shutil.which("nvidia-smi"):
        pytest.skip("there is a driver")
    monkeypatch.setattr(cuda.metadata, "entry_points", lambda group: [SimpleNamespace(name="xla_cuda13")])
    assert cuda.find_driver.__wrapped__(0) is None
