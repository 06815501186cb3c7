"""The GPU's tier, with the CPU standing in for the GPU."""

import os
from dataclasses import replace
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from decoding import forced
from tiny import Driver, close, edit_tensor, expected, fitted_by, ids, on_instruction_set, quiet, squeezed

from kimi_k3 import K3Error
from kimi_k3.compat import put_like
from kimi_k3.offload import load
from kimi_k3.offload.machine import devices, limits
from kimi_k3.offload.paging import experts, gpu_experts, reader
from kimi_k3.offload.paging.reader import Reader

EXPERT_BYTES = 3 * 64 * 32 * 17 // 32
ROOMY = 10**8


@pytest.mark.slow
@pytest.mark.parametrize(("gpu", "kernels"), [("nvidia", "cuda"), ("apple", "jax")])
def test_the_oracle_through_both_tiers(monkeypatch, gpu, kernels):
    on_instruction_set(kernels, monkeypatch)
    model, truth = squeezed(0, gpu=gpu), expected()
    result = model.logits(ids("prompt150"))
    assert result.variant.kernels == kernels
    close(result.logits, truth["prompt150.logits"], 1e-3)
    np.testing.assert_array_equal(np.sort(result.expert_ids), truth["prompt150.router_ids"])
    assert model.generate(ids(), max_tokens=16, ignore_eos=True).token_ids == truth["prompt37.greedy_ids"].tolist()


@pytest.mark.parametrize("on_gpu", [0, ROOMY])
def test_a_warm_model_takes_each_weight_from_the_nearest_tier(on_gpu):
    model = squeezed(ROOMY, gpu_spare_bytes=on_gpu, gpu="nvidia")
    options = {"max_tokens": 3, "ignore_eos": True}
    model.generate([1], **options)
    stats, used = model.generate([1], **options).stats, 3 * 8 * 4
    assert (stats.expert_hits, stats.expert_bytes) == (used, 0)
    if on_gpu:
        assert (stats.expert_card_hits, stats.link_bytes, stats.backbone_bytes) == (used, 0, 0)
    else:
        kept, blocks = model.runtime.outlook()[1].gpu.resident, model.runtime.runner.weights.index.backbone
        paged = sum(block.nbytes for index, block in enumerate(blocks) if index not in kept)
        assert (stats.expert_card_hits, stats.link_bytes) == (0, 3 * paged + used * EXPERT_BYTES)


def test_only_the_routed_experts_cross_the_link():
    def without_experts_on_the_gpu(budget, work):
        plan = budget.require_fit(work)
        return replace(plan, gpu=replace(plan.gpu, cache_slots=0), stacks_experts=False)

    model = fitted_by(quiet(gpu="nvidia"), without_experts_on_the_gpu)
    model.logits(ids("prompt150"))
    stats = model.generate([1], max_tokens=20, ignore_eos=True).stats
    assert stats.link_bytes - stats.link_wasted_bytes == 20 * 8 * 4 * EXPERT_BYTES


def test_damage_in_decoding_names_the_first_layer(folder):
    """There the check is deferred to the end of the pass. The damage is in an expert that the prompt does not use."""
    routes = quiet().logits([1, 2]).expert_ids[4]
    edit_tensor(
        folder, 5, f"block_sparse_moe.experts.{min({*routes[1]} - {*routes[0]})}.w2.weight_scale", lambda a: a | 255
    )
    model = quiet(folder, gpu="nvidia")
    with pytest.raises(K3Error, match=r"non-finite.*layer 5"):
        model.runtime.run([request := forced(model, [1], [2, 3])])
    assert request.token_ids == [2]


def test_the_arena_leaves_room_for_the_context(monkeypatch):
    driver = Driver()
    driver.memory_bytes, driver.problem = lambda: (79 * 10**9, 80 * 10**9), lambda: None

    def start_back_end(backend):
        limit = int(float(os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"]) * 80e9)
        stats = {"bytes_limit": limit, "bytes_in_use": 0}
        return [SimpleNamespace(platform="gpu", local_hardware_id=0, memory_stats=lambda: stats)]

    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(devices, "find_driver", lambda _: driver)
    config = SimpleNamespace(values={"jax_platforms": None, "jax_num_cpu_devices": 1, devices.VISIBLE: "all"})
    monkeypatch.setattr(devices, "jax", SimpleNamespace(config=config, local_devices=start_back_end))
    _, gpu = devices.open_devices("auto", 12 * 10**9, 1, 10**11)
    assert start_back_end(None)[0].memory_stats()["bytes_limit"] == pytest.approx(11e9, rel=1e-4)
    assert gpu.budget_bytes == pytest.approx(12e9, rel=1e-4)
    assert gpu.reserved_bytes > devices.CONTEXT_BYTES


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="there is a GPU")
@pytest.mark.parametrize(
    ("options", "cause"), [({"device": "gpu"}, "no GPU"), ({"device_memory": "12GB"}, "none is in use")]
)
def test_asking_for_a_gpu_that_is_not_there(options, cause):
    with pytest.raises(K3Error, match=cause):
        load(**options)


def test_the_quick_copy_gives_an_array_as_device_put_does():
    values = np.arange(12, dtype=np.uint8)
    ours, theirs = put_like(values, jax.numpy.zeros(1)), jax.device_put(values)
    np.testing.assert_array_equal(ours, values)
    assert (ours.dtype, ours.sharding, ours.committed) == (theirs.dtype, theirs.sharding, False)


@pytest.mark.parametrize("early", [0, 4, 10])
def test_no_read_buffer_is_refilled_under_a_copy(monkeypatch, early):
    """Here a copy ends only when somebody waits for it."""
    under_way = set()

    class Copy:
        def __init__(self, staged):
            self.address = staged.buffer.ctypes.data
            under_way.add(self)

        def is_ready(self):
            return self not in under_way

        def block_until_ready(self):
            under_way.discard(self)
            return self

    def start(reader, block, buffer, urgency, start=Reader.start):
        assert buffer.ctypes.data not in {copy.address for copy in under_way}
        read = start(reader, block, buffer, urgency)
        read.wait()
        return read

    source = quiet(gpu="nvidia").runtime.runner.weights
    monkeypatch.setattr(Reader, "start", start)
    monkeypatch.setattr(source.link, "send_experts", lambda staged: list(map(Copy, staged)))
    monkeypatch.setattr(experts, "EXPERT_BUFFERS", 4)
    for module in experts, gpu_experts:
        monkeypatch.setattr(module, "MAX_LEASED", 2)
    [cache], everyone = source.experts, list(range(source.config.moe.experts))
    on_gpu = SimpleNamespace(cache_slots=0, early_copies=100, needs=SimpleNamespace(experts=len(everyone)))
    cache.arrange(SimpleNamespace(cache_slots=0, early_copies=early, gpu=on_gpu))
    for layer in 1, 2:
        cache.request(layer, everyone, any_order=False)
        cache.send_ready(layer, cache.most_ahead)
        assert [expert for arrived in cache.take(layer) for expert in arrived] == everyone


@pytest.mark.parametrize("gpu", ["nvidia", "apple", None])
def test_only_memory_that_a_gpu_cannot_use_keeps_the_embedding(gpu):
    model = quiet(gpu=gpu, expert_cache=0)
    model.generate([1], max_tokens=1)
    assert (model.generate([2], max_tokens=1).stats.embedding_bytes == 0) == (gpu == "nvidia")


@pytest.mark.parametrize(("gpu", "in_memory", "threads"), [("nvidia", True, 12), ("nvidia", False, 4), (None, True, 4)])
def test_idle_cores_copy_from_a_file_system_in_memory(monkeypatch, gpu, in_memory, threads):
    monkeypatch.setattr(limits, "limit_threads", lambda _: 16)
    monkeypatch.setattr(reader, "is_in_memory", lambda _: in_memory)
    lane, sizes = reader._Lane, []
    monkeypatch.setattr(reader, "_Lane", lambda count: sizes.append(count) or lane(count))
    quiet(gpu=gpu).generate([1], max_tokens=1)
    assert sizes == [threads]
