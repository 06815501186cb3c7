"""Closing a model, and several models in one process."""

import gc
import threading
import weakref
from dataclasses import replace

import psutil
import pytest
from tiny import K3, ids, quiet

from kimi_k3 import K3Error
from kimi_k3.experiments import ablate
from kimi_k3.experiments.bench import synthetic
from kimi_k3.offload.machine import limits
from kimi_k3.offload.memory.claims import Bytes, claimed
from kimi_k3.offload.paging import backbone, experts

FREE_BYTES = 64 * 10**9


@pytest.fixture
def no_collector():
    """What is freed here is freed at once, with no help from the collector of cycles."""
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def large(monkeypatch):
    """A checkpoint that is larger than a machine with FREE_BYTES free. Its weights are never read."""
    machine = psutil.virtual_memory()._replace(available=FREE_BYTES, total=FREE_BYTES)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: machine)
    monkeypatch.setattr(limits, "cgroup_room", lambda: [])
    return synthetic.Pool(replace(synthetic.K3, moe=replace(synthetic.K3.moe, experts=16)), "original").checkpoint


def planned_bytes(model):
    with model.runtime.turn():
        return model.runtime.outlook()[1].total_bytes - model.runtime.settings.process_bytes


def test_closing_gives_back_buffers_threads_and_files(folder, monkeypatch, no_collector):
    buffers, threads = [], set(threading.enumerate())

    def allocate(size, allocate=backbone.allocate):
        buffers.append(weakref.ref(buffer := allocate(size)))
        return buffer

    def in_use():
        files = [file for file in psutil.Process().open_files() if file.path.startswith(str(folder))]
        return any(buffer() is not None for buffer in buffers), bool(set(threading.enumerate()) - threads), bool(files)

    for module in (backbone, experts):
        monkeypatch.setattr(module, "allocate", allocate)
    with quiet(folder, draft=folder) as model:
        model.generate(ids(), max_tokens=4, reuse=True)
        assert in_use() == (True, True, True)
    assert in_use() == (False, False, False)


@pytest.mark.parametrize("method", ["generate", "logits", "chat", "save_state", "load_state", "preload"])
def test_a_closed_model_says_so(method):
    (model := quiet()).close()
    model.close()
    with pytest.raises(K3Error, match="is closed"):
        getattr(model, method)({} if method == "preload" else "folder" if "state" in method else [1])
    assert (model.config.layers, model.variant.top_k, "closed" in repr(model)) == (9, 4, True)


def test_a_callback_cannot_call_or_close_its_model():
    model = quiet()
    for callback in (lambda _: model.close(), lambda _: model.logits([1]), lambda _: model.generate([1])):
        with pytest.raises(K3Error, match="own callbacks"):
            model.generate([1], on_text=callback)
    assert len(model.generate([1], max_tokens=2, ignore_eos=True).token_ids) == 2


def test_a_second_model_plans_within_what_the_first_leaves(large, no_collector):
    first = quiet(large, device="cpu")
    alone, second = planned_bytes(first), quiet(large, device="cpu")
    assert alone == pytest.approx(0.8 * FREE_BYTES, rel=0.05)
    assert planned_bytes(second) == pytest.approx(0.8 * (FREE_BYTES - alone), rel=0.1)
    del first
    assert planned_bytes(second) == pytest.approx(alone, rel=0.02)


def test_a_stated_budget_bounds_all_the_models_together(large):
    first, second = (quiet(large, device="cpu", memory="16GB") for _ in "12")
    with pytest.raises(K3Error, match="other open models have planned: 1"):
        second.logits([1])
    first.close()
    assert planned_bytes(second) > 10e9


def test_weights_that_another_model_holds_are_counted_once(monkeypatch):
    monkeypatch.setattr(limits, "resident_bytes", lambda: 10**9)
    stats = (first := quiet(device="cpu")).logits(ids()).stats
    planned, held = claimed()
    assert stats.backbone_bytes + stats.expert_bytes <= held.host <= planned.host
    assert quiet(device="cpu").runtime.settings.process_bytes == first.runtime.settings.process_bytes - held.host


def test_a_study_closes_its_model(tmp_path, no_collector):
    (corpus := tmp_path / "corpus.jsonl").write_text('{"ids": [1, 2, 3]}')
    threads = threading.enumerate()
    ablate(K3, corpus, out=tmp_path / "out", top_k=4, generate=1, progress=False)
    assert claimed() == (Bytes(), Bytes())
    assert not [thread for thread in threading.enumerate() if "kimi-k3" in thread.name and thread not in threads]
