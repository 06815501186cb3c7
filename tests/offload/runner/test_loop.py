import errno
import os

import jax
import numpy as np
import pytest
from decoding import ask
from programs import altering, compilations
from tiny import close, edit_tensor, expected, ids, quiet, replanned, shard, squeezed

from kimi_k3 import K3Error
from kimi_k3.offload.checkpoint import index as index
from kimi_k3.offload.checkpoint.shards import Tensor
from kimi_k3.offload.disk.files import File

EXPERT_BYTES = 3 * 64 * 32 * 17 // 32


def distinct_experts(prompt):
    return sum(len(np.unique(layer)) for layer in expected()[f"{prompt}.router_ids"])


def test_a_prompt_reads_each_weight_once_and_the_embedding_by_row():
    model = replanned(quiet(expert_cache=0), resident=frozenset())
    stats = model.logits(ids("prompt150")).stats
    assert (stats.expert_demand_reads, stats.expert_hits) == (distinct_experts("prompt150"), 0)
    assert stats.expert_bytes == distinct_experts("prompt150") * EXPERT_BYTES
    assert stats.backbone_bytes == sum(block.nbytes for block in model.runtime.runner.weights.index.backbone)
    assert stats.embedding_bytes <= 150 * 56 * 2


def test_a_prompt_that_does_not_fit_takes_more_passes():
    assert squeezed(0).logits(ids("prompt150")).stats.expert_demand_reads > distinct_experts("prompt150")


def test_a_batch_shares_its_reads():
    stats = quiet(expert_cache=0).logits_batch([ids(), ids()])[0].stats
    assert stats.expert_demand_reads == distinct_experts("prompt37")


def test_a_warm_model_reads_only_the_embedding():
    model = quiet()
    model.logits(ids())
    stats = model.logits(ids()).stats
    assert (stats.expert_hits, stats.disk_bytes) == (distinct_experts("prompt37"), stats.embedding_bytes)


@pytest.mark.parametrize("read_ahead", [False, True])
@pytest.mark.parametrize("cache", [0, 1_000_000])
def test_the_counters_add_up_to_what_was_read(monkeypatch, read_ahead, cache):
    model, reads, read = quiet(expert_cache=cache, read_ahead=read_ahead), [], File.read
    model.logits([1])
    monkeypatch.setattr(File, "read", lambda file, *args: reads.append(file.path.name) or read(file, *args))
    stats = model.generate([1], max_tokens=30, ignore_eos=True).stats
    assert stats.expert_hits + stats.expert_demand_reads + stats.expert_read_ahead == 30 * 8 * 4
    paid = stats.expert_demand_reads + stats.expert_read_ahead + stats.expert_read_ahead_wasted
    assert paid == sum("00010-of" not in name for name in reads)
    assert stats.expert_bytes == paid * EXPERT_BYTES
    assert (stats.expert_hits > 0, stats.expert_read_ahead > 0) == (cache > 0, read_ahead)


def test_compilation_grows_with_neither_depth_nor_tokens():
    model, compiled = quiet(), []
    with compilations(programs := set()):
        model.generate([1, 2], max_tokens=3, ignore_eos=True)
    assert sum(name == "attention_half" for name, _ in programs) == 4  # KDA and MLA, for a prompt and for decoding
    assert len(programs) <= 28

    model.generate(ids(), max_tokens=2)  # a prompt of another size
    jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: compiled.append(event))
    model.generate(ids(), max_tokens=150, ignore_eos=True)
    assert not [event for event in compiled if "compile" in event]
    jax.jit(lambda x: x + 1)(1)
    assert [event for event in compiled if "compile" in event]


def test_the_head_in_slices(monkeypatch):
    whole = quiet().logits(ids()).logits
    monkeypatch.setattr(index, "HEAD_ROWS", 100)
    np.testing.assert_array_equal(squeezed(0).logits(ids()).logits, whole)


def test_every_expert_at_once():
    result = squeezed(0).logits(ids("prompt5"), top_k=32)
    assert (np.sort(result.expert_ids) == np.arange(32)).all()
    close(result.expert_weights.sum(-1), 1, 1e-5)


def test_approx_is_near_exact_and_keeps_the_kda_state_wide():
    model = quiet(numerics="approx")
    assert 0.01 < np.median(np.abs(model.logits(ids()).logits - expected()["prompt37.logits"])) < 0.5
    with model.runtime.submitted([ask(model, [1])]) as step:
        step()
        state = model.runtime.engine.running[0].state.layers
    assert (state[0].memory.dtype.name, state[3].cache.dtype.name) == ("float32", "bfloat16")


def test_a_short_read_names_the_layer(folder, monkeypatch):
    monkeypatch.setattr("kimi_k3.offload.disk.files._is_same", lambda *_: True)  # as where NFS has cached its size
    model = quiet(folder)
    os.truncate(shard(folder, 4), 150_000)
    with pytest.raises(K3Error, match=r"layer 4.*short read"):
        model.logits(ids())


@pytest.mark.parametrize("backbone", ["original", "int8"])
@pytest.mark.parametrize("name", ["self_attn.o_proj.weight", "block_sparse_moe.gate.e_score_correction_bias"])
def test_a_non_finite_value_names_the_layer(folder, backbone, name):
    def poison(values):
        values.flat[3] = -np.nan
        return values

    edit_tensor(folder, 5, name, poison)
    with pytest.raises(K3Error, match=r"non-finite.*layer 5"):
        quiet(folder, backbone=backbone).generate(ids())


def test_the_model_is_sound_after_an_interrupt():
    model, calls = squeezed(0), iter(range(10**6))
    bits = model.logits(ids()).logits

    def interrupted(expert, *args):
        if next(calls) == 10:
            raise KeyboardInterrupt
        return expert(*args)

    with altering("apply_experts", interrupted), pytest.raises(KeyboardInterrupt):
        model.generate(ids())
    np.testing.assert_array_equal(model.logits(ids()).logits, bits)


def test_ordinary_reads_where_uncached_ones_are_refused(monkeypatch):
    real_open, refused = os.open, []

    def picky_open(path, flags, *args, **kwargs):
        if flags & getattr(os, "O_DIRECT", 0):
            refused.append(path)
            raise OSError(errno.EINVAL, "Invalid argument")
        return real_open(path, flags, *args, **kwargs)

    monkeypatch.setattr(os, "open", picky_open)
    close(quiet().logits(ids()).logits, expected()["prompt37.logits"], 1e-3)
    assert refused or not hasattr(os, "O_DIRECT")


def test_progress_is_reported_by_layer():
    model, seen = quiet(), []

    model.runtime.terminal.report = lambda task, done, total: seen.append((task, done, total))
    model.generate([1], max_tokens=2, ignore_eos=True)
    for task in ("Reading the prompt", "Decoding"):
        assert [event[1:] for event in seen if event[0] == task] == [(done, 9) for done in range(10)]


def test_many_rows_of_the_embedding_are_read_in_bands(monkeypatch):
    model, read, reads = quiet(), Tensor.read, []
    tokens, weights = np.arange(3, 280, 5), model.runtime.runner.weights
    expected = weights.index.embedding.read()[tokens]
    monkeypatch.setattr(Tensor, "read", lambda self, buffer: reads.append(self.shape[0]) or read(self, buffer))
    for many, count in (1024, len(tokens)), (8, 5):
        monkeypatch.setattr("kimi_k3.offload.paging.embedding.MANY_ROWS", many)
        reads.clear()
        np.testing.assert_array_equal(weights.embedding.read(tokens), expected)
        assert len(reads) == count
