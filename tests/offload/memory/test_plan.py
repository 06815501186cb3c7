import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kimi_k3 import K3Error, attnres, init_state
from kimi_k3.experiments.bench.synthetic import K3, Pool
from kimi_k3.kernels import library
from kimi_k3.offload.checkpoint.index import WeightIndex
from kimi_k3.offload.disk.sizes import parse_size
from kimi_k3.offload.machine import limits
from kimi_k3.offload.machine.settings import CHUNK_ROWS, DECODING_STACKS, PROMPT_STACKS
from kimi_k3.offload.memory import footprint
from kimi_k3.offload.memory.plan import Needs, plan_memory
from kimi_k3.offload.paging.cache import by_recency, retain
from kimi_k3.offload.runner import stages
from kimi_k3.offload.runner.reverse import pullbacks
from kimi_k3.sites import Hooks

size = st.integers(1, 1000)
any_needs = st.builds(
    Needs,
    size,
    size,
    size,
    size,
    st.integers(1, 9),
    st.lists(size, min_size=1, max_size=30).map(tuple),
    st.integers(1, 30),
    st.integers(1, 40),
    st.integers(0, 9),
)


@given(any_needs, st.integers(0, 30_000), st.none() | size)
def test_a_plan_fits_and_spends_in_order(needs, spare, cache_limit):
    plan = plan_memory(needs, needs.minimum_bytes + spare, cache_limit)
    assert plan.total_bytes <= plan.budget_bytes
    assert plan.cache_bytes <= (cache_limit or plan.budget_bytes)
    assert plan.chunks_per_pass == needs.chunks or spare < plan.chunks_per_pass * needs.chunk_bytes
    if len(plan.resident) < len(needs.block_bytes):
        assert plan.cache_bytes < max(needs.block_bytes)


@given(any_needs)
def test_the_stated_minimum_is_enough(needs):
    with pytest.raises(K3Error) as refusal:
        plan_memory(needs, needs.minimum_bytes - 1)
    assert parse_size(re.findall(r"minimum is (\S+B)", str(refusal.value))[0]) >= needs.minimum_bytes


def test_resident_blocks_are_spread_through_the_stack():
    resident = sorted(plan_memory(Needs(0, 0, 0, 1, 1, (100,) * 90, 0, 1, 0), 1201).resident)
    assert len(resident) == 10
    assert np.diff([0, *resident, 90]).max() <= 13


def stage_bytes(backbone, kernels, rows, chunk_rows, dtype=jnp.float32):
    """What XLA holds in each stage, beside the stream and the state."""
    short = replace(K3, layers=4, moe_layers=(1,), moe=replace(K3.moe, experts=16))
    weights = [block.outline(kernels) for block in WeightIndex(short, Pool(short, backbone).source).backbone]
    x, place = jax.ShapeDtypeStruct((rows, K3.width), dtype), jax.ShapeDtypeStruct((2,), jnp.int32)
    stream, state = jax.eval_shape(lambda x: (attnres.begin(K3, x, kernels), init_state(K3, 4096, dtype)), x)

    def temporary(stage, *arguments):
        return stage.lower(K3, *arguments).compile().memory_analysis().temp_size_in_bytes

    for own, past in (weights[0], state[0]), (weights[6], state[3]):
        _, projected, heads = stages.before_attention.eval_shape(K3, own, stream)
        held = sum(array.size * array.dtype.itemsize for array in jax.tree.leaves((projected, heads)))
        yield held + temporary(stages.before_attention, own, stream)
        yield held + temporary(stages.attend, own.mixer, projected, place, chunk_rows, heads, past)
        yield held + temporary(stages.after_attention, own, stream, heads)
    yield temporary(stages.dense, weights[1], stream, x)
    yield temporary(stages.prepare, weights[3], x)


@pytest.mark.parametrize("rows", [1, CHUNK_ROWS])
def test_the_workspace_covers_what_xla_asks_for_at_full_width(rows):
    assert max(stage_bytes("original", "jax", rows, rows)) < footprint.workspace_bytes(K3, rows)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize(("rows", "chunk_rows"), [(DECODING_STACKS[-1], 1), (PROMPT_STACKS[-1], CHUNK_ROWS)])
def test_the_workspace_covers_the_largest_group(rows, chunk_rows, dtype):
    asked = max(stage_bytes("int8", library.instruction_sets()[0], rows, chunk_rows, dtype))
    packed = 6 * rows * K3.dense_inner_size  # three bf16 for each input of the widest product
    assert asked + packed < footprint.stacked_workspace_bytes(K3, chunk_rows, K3.moe.top_k)


@pytest.mark.slow
@pytest.mark.parametrize(("kernels", "rows"), [("jax", CHUNK_ROWS), (library.instruction_sets()[0], PROMPT_STACKS[-1])])
def test_the_workspace_covers_the_reverse_pass(kernels, rows):
    short = replace(K3, layers=4, moe_layers=(1,), moe=replace(K3.moe, experts=16))
    weights = [block.outline(kernels) for block in WeightIndex(short, Pool(short, "int8").source).backbone]
    x, place = jax.ShapeDtypeStruct((rows, K3.width), jnp.float32), jax.ShapeDtypeStruct((2,), jnp.int32)
    stream, state = jax.eval_shape(lambda x: (attnres.begin(K3, x, kernels), init_state(K3, 2048)), x)
    of_stream, asked = pullbacks.floats_of(stream), {}

    def measure(stage, *arguments):
        found = stage.lower(*arguments, Hooks()).compile().memory_analysis()
        asked[stage.__name__, len(asked)] = found.temp_size_in_bytes + found.output_size_in_bytes

    for own, past in (weights[0], state[0]), (weights[6], state[3]):
        _, projected, heads = stages.before_attention.eval_shape(K3, own, stream)
        measure(
            pullbacks.attend,
            (K3, CHUNK_ROWS),
            (own.mixer, place),
            (projected, past),
            (heads, pullbacks.floats_of(past)),
        )
        measure(pullbacks.before_attention, (K3,), (own,), (stream,), (of_stream, projected))
    measure(pullbacks.dense, (K3,), (weights[1],), (stream, x), of_stream)
    assert max(asked.values()) < footprint.reverse_workspace_bytes(K3, CHUNK_ROWS, rows, 2048, kernels != "jax")


@given(st.lists(st.lists(st.integers(0, 12), unique=True), max_size=8), st.integers(0, 14))
def test_the_cache_stays_full_and_keeps_its_hits(passes, slots):
    cached = []
    for wanted in passes:
        kept = retain(cached, wanted, slots)
        assert len(kept) == len(set(kept)) == min(slots, len({*cached, *wanted}))
        assert set(cached) & set(wanted) <= set(kept) <= {*cached, *wanted}
        cached = kept


def test_the_least_recent_expert_goes_first():
    assert by_recency(np.array([[1, 2], [3, 1]])) == [2, 1, 3]
    assert retain([1, 2, 3], [1, 4], 3) == [3, 1, 4]


@pytest.mark.parametrize(
    ("text", "size"), [("16GB", 16 * 10**9), (" 1.5 gib ", 3 << 29), ("500m", 5 * 10**8), ("0", 0), (123, 123)]
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "GB", "-1GB", "1,5GB", "nan", "16 gigs"])
def test_what_is_not_a_size(text):
    with pytest.raises(K3Error, match="not a size"):
        parse_size(text)


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/a/b",
            "sys/fs/cgroup/a/b/memory.max": "max",
            "sys/fs/cgroup/a/memory.max": "1000\n",
            "sys/fs/cgroup/a/memory.stat": "anon 300\nfile 600\nanon_thp 5\n",
        },
        {
            "proc/self/cgroup": "4:memory:/not/mounted\n3:cpu:/",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000",
            "sys/fs/cgroup/memory/memory.stat": "rss 1\ntotal_rss 300\n",
        },
    ],
)
def test_control_groups_bound_the_default_budget(tmp_path, monkeypatch, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    room = list(limits.cgroup_room(tmp_path))
    monkeypatch.setattr(limits, "cgroup_room", lambda: room)
    monkeypatch.setattr(limits, "resident_bytes", lambda: 50)
    assert limits.default_budget() == 50 + 560
