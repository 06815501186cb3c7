import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kimi_k3 import K3Error
from kimi_k3.offload.disk.sizes import parse_size
from kimi_k3.offload.machine import limits
from kimi_k3.offload.memory.plan import Needs, plan_memory, plan_one_use
from kimi_k3.offload.paging.cache import by_recency, retain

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
    assert plan.rows_per_pass == needs.rows or spare < plan.rows_per_pass * needs.row_bytes
    if len(plan.resident) < len(needs.block_bytes):
        assert plan.cache_bytes < max(needs.block_bytes)


@given(any_needs)
def test_the_minimum_is_the_least_that_fits(needs):
    for spend in (plan_memory, plan_one_use):
        assert spend(needs, needs.minimum_bytes - 1) is None
        assert spend(needs, needs.minimum_bytes).total_bytes == needs.minimum_bytes


def test_resident_blocks_are_spread_through_the_stack():
    resident = sorted(plan_memory(Needs(0, 0, 0, 1, 1, (100,) * 90, 0, 1, 0), 1201).resident)
    assert len(resident) == 10
    assert np.diff([0, *resident, 90]).max() <= 13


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
