import contextlib
import os
import shutil
import signal
import sys
import time
import weakref
from pathlib import Path

import jax
import pytest
from hub import Hub
from hypothesis import settings

HUB = Hub()  # before huggingface_hub is imported, so that no test can reach another
for variable in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
    del os.environ[variable]
os.environ |= {"HF_ENDPOINT": HUB.url, "HF_TOKEN": HUB.token, "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HOME": HUB.home.name}
os.environ.setdefault("JAX_PLATFORMS", "cpu")  # JAX_PLATFORMS=cuda,cpu runs the tests on a GPU
jax.config.update("jax_platforms", os.environ["JAX_PLATFORMS"])
jax.config.update("jax_num_cpu_devices", 3)
settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.register_profile("long", derandomize=False, database=None, deadline=20_000, max_examples=20_000)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and time.time() > float(os.environ.get("SLOW_TESTS_UNTIL", "inf")):
        pytest.skip("SLOW_TESTS_UNTIL has passed")


@pytest.fixture(scope="session", autouse=True)
def compiled(tmp_path_factory):
    """One compilation cache for the whole run, workers and subprocesses included."""
    base = tmp_path_factory.getbasetemp()
    folder = str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "compiled")
    for name, value in {"jax_compilation_cache_dir": folder, "jax_persistent_cache_min_compile_time_secs": 0}.items():
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)


@pytest.fixture(autouse=True)
def room_for_programs():
    """Each compiled program takes memory maps, and XLA crashes at Linux's limit of 65,530."""
    if (maps := Path("/proc/self/maps")).exists() and maps.read_bytes().count(b"\n") > 35_000:
        jax.clear_caches()


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("KIMI_K3_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(autouse=True)
def no_other_models(monkeypatch):
    """Models that earlier tests left open do not count against this one's budget."""
    monkeypatch.setattr("kimi_k3.offload.memory.claims._OPEN", weakref.WeakSet())


@pytest.fixture(autouse=True)
def no_cap_on_threads(monkeypatch):
    """A cap lasts as long as the process, and its children inherit XLA's."""
    monkeypatch.setattr("kimi_k3.offload.machine.limits._most_threads", sys.maxsize)
    yield
    for name in ("PJRT_NPROC", "NPROC"):
        os.environ.pop(name, None)


@pytest.fixture(scope="module")
def unoptimised():
    """Halves the time to compile, for tests that leave no program of the scheduler's behind."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture
def traced_with(monkeypatch):
    """Set something that is read while tracing. JAX would reuse a trace that another test made with another value."""

    def set_value(module, name, value):
        monkeypatch.setattr(module, name, value)
        jax.clear_caches()

    yield set_value
    jax.clear_caches()


@pytest.fixture
def folder(tmp_path):
    """A copy of k3-tiny that a test may damage."""
    return Path(shutil.copytree(Path(__file__).with_name("data") / "k3-tiny", tmp_path / "k3-tiny"))


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Serves k3-tiny as someone/tiny."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub-cache"))
    monkeypatch.setattr("kimi_k3.offload.hub.retry.FIRST_WAIT_SECONDS", 0.001)
    for name in ("FIRST_CONTACT_SECONDS", "RUN_SECONDS", "DOWNLOAD_SECONDS"):
        monkeypatch.setattr(f"kimi_k3.offload.hub.retry.{name}", 0.5)
    HUB.serve(Path(__file__).with_name("data") / "k3-tiny")
    return HUB


@pytest.fixture(scope="session")
def reference():
    """Other people's data, which is not in the repository."""
    if "KIMI_K3_REFERENCE" not in os.environ:
        pytest.skip("KIMI_K3_REFERENCE is unset; see BUILD_NOTES.md")
    return Path(os.environ["KIMI_K3_REFERENCE"])


@pytest.fixture(scope="session", autouse=True)
def hang_ups():
    """Under `nohup`, the processes that tests start would inherit an ignored SIGHUP. A handler is not inherited."""
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        with contextlib.suppress(ValueError):  # not the main thread
            signal.signal(signal.SIGHUP, lambda *_: None)
