"""Each private hook into JAX works on this version, and is refused by name on one that has changed it."""

import importlib
import logging
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src import compilation_cache, distributed, xla_bridge

from kimi_k3 import K3Error, compat

several_processes = pytest.mark.skipif(not compat.has_heartbeat(), reason="this jax runs only one process")


def serve_cache():
    compat.serve_compilation_cache("folder", object())


def listen():
    compat.listen_for_collectives_at("127.0.0.1")


def quiet_callbacks():
    with compat.quiet_callbacks():
        pass


def refused(hook):
    return pytest.raises(K3Error, match=f"jax {re.escape(jax.__version__)}: .*{hook}.*Upgrade")


@pytest.fixture(autouse=True)
def hooks_put_back(monkeypatch):
    monkeypatch.setattr(compilation_cache, "get_file_cache", compilation_cache.get_file_cache)
    if compat.has_heartbeat():
        extension = importlib.import_module("jaxlib._jax")
        monkeypatch.setattr(extension, "make_gloo_tcp_collectives", extension.make_gloo_tcp_collectives)


@pytest.mark.parametrize(
    ("hook", "use"),
    [
        ("jax._src.interpreters.pxla.batched_device_put", lambda: compat.put_like(np.zeros(1), None)),
        ("jax._src.callback.logger", quiet_callbacks),
        ("jax._src.compilation_cache.get_file_cache", serve_cache),
        ("jax._src.compilation_cache._initialize_cache", serve_cache),
        ("jax._src.distributed.global_state", compat.distributed_state),
        pytest.param("jaxlib._jax.make_gloo_tcp_collectives", listen, marks=several_processes),
    ],
)
def test_a_hook_that_is_gone_is_named(monkeypatch, hook, use):
    monkeypatch.delattr(hook)
    with refused(f"{hook} is gone"):
        use()


@pytest.mark.parametrize(
    ("module", "function", "use", "problem"),
    [
        (compilation_cache, "_initialize_cache", serve_cache, "no longer calls get_file_cache"),
        (compilation_cache, "get_file_cache", serve_cache, "get_file_cache takes other arguments"),
        pytest.param(xla_bridge, "make_cpu_client", listen, "no longer calls make_gloo", marks=several_processes),
    ],
)
def test_a_hook_that_would_do_nothing_is_named(monkeypatch, module, function, use, problem):
    monkeypatch.setattr(module, function, lambda path, more: None)
    with refused(problem):
        use()


def test_a_field_of_the_distributed_state_that_is_gone_is_named(monkeypatch):
    assert compat.distributed_state() is distributed.global_state
    with monkeypatch.context() as patch, refused("coordinator_address is gone"):
        patch.setattr(distributed, "global_state", object())
        compat.distributed_state()


def test_a_tracer_without_its_trace_is_named(monkeypatch):
    monkeypatch.setattr(jax.core, "Tracer", np.ndarray)
    with refused("Tracer._trace is gone"):
        compat.trace_of(np.zeros(1))


def test_only_an_old_version_may_lack_the_limit_on_constants(monkeypatch):
    monkeypatch.delattr("jax._src.config.embedded_constants_max_bytes", raising=False)
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 0))
    with compat.embedding_constants():
        pass
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 1))
    with refused("embedded_constants_max_bytes is gone"):
        compat.embedding_constants()


def test_a_programs_text_has_its_arrays():
    def text(values):
        with compat.embedding_constants():
            return jax.jit(lambda x: x + values).lower(jnp.zeros(1000)).as_text()

    assert text(jnp.arange(1000.0)) != text(jnp.arange(1000.0) + 1)


def test_our_cache_is_served_for_its_folder_alone(tmp_path):
    cache = object()
    compat.serve_compilation_cache("folder", cache)
    assert compilation_cache.get_file_cache("folder") == (cache, "folder")
    assert compilation_cache.get_file_cache(str(tmp_path))[0] is not cache


def test_tracers_of_two_traces_are_told_apart():
    traces = []
    for _ in range(2):
        jax.make_jaxpr(lambda x: traces.append([compat.trace_of(x), compat.trace_of(x + 1)]))(1.0)
    assert traces[0][0] is traces[0][1] is not traces[1][0]
    assert compat.trace_of(jnp.zeros(1)) is None


def test_a_failed_callback_is_not_logged_while_they_are_quiet(caplog):
    def fail():
        caplog.clear()
        with pytest.raises(Exception, match="division by zero"):
            jax.pure_callback(lambda: 1 / 0, jax.ShapeDtypeStruct((), np.float32)).block_until_ready()
        return [record for record in caplog.records if record.levelno >= logging.ERROR]

    with compat.quiet_callbacks():
        assert not fail()
    assert fail()
