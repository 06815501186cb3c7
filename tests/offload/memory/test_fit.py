"""`fit` and `waves`, on machines and demands that are only numbers."""

import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kimi_k3 import K3Error
from kimi_k3.offload.backends import PLAIN_JAX
from kimi_k3.offload.disk.sizes import parse_size
from kimi_k3.offload.memory.claims import Bytes
from kimi_k3.offload.memory.demand import NO_DEMAND, Demand, WeightSizes
from kimi_k3.offload.memory.fit import fit, require_fit
from kimi_k3.offload.memory.machine import GPUMemory, Machine
from kimi_k3.offload.memory.waves import waves

GB = 10**9
WEIGHTS = Demand(WeightSizes((GB,) * 10, GB // 100, 20, 3))
WORK = WEIGHTS + Demand(state_bytes=GB, result_bytes=GB, workspace_bytes=GB, row_bytes=GB, rows=5)
AMPLE = 100 * GB

size = st.integers(0, 1000)
any_demand = st.builds(
    Demand, host_bytes=size, state_bytes=size, row_bytes=size, rows=st.integers(1, 9), saved=st.booleans()
)


def machine_with(host_bytes, gpu=None, **fields):
    return Machine(PLAIN_JAX, host_bytes, gpu=gpu, **fields)


@given(any_demand, any_demand, any_demand)
def test_demands_add_in_any_order(first, second, third):
    assert (first + second) + third == third + (second + first) + NO_DEMAND


@pytest.mark.parametrize("part", ["host_bytes", "result_bytes", "state_bytes", "workspace_bytes", "row_bytes"])
def test_a_demand_that_is_added_takes_its_bytes(part):
    least = fit(WORK, machine_with(AMPLE)).needs.minimum_bytes
    both = WORK + Demand(**{part: 7})
    assert fit(both, machine_with(least + 6)) is None
    assert fit(both, machine_with(least + 7)).total_bytes == least + 7


@given(
    st.lists(st.integers(1, 1000), min_size=1, max_size=30),
    st.integers(0, 40_000),
    st.none() | st.integers(0, 30_000),
    st.booleans(),
    st.sampled_from([0, 300]),
)
def test_both_budgets_hold_and_no_block_is_kept_twice(blocks, host_spare, gpu_spare, saved, stream_bytes):
    """Each budget has room for its buffers and one chunk, so there must be a plan."""
    weights = WeightSizes(tuple(blocks), 10, 20, 3)
    demand = Demand(weights, 0, 50, 200, 300, 400, stream_bytes, transit_bytes=stream_bytes, rows=5, saved=saved)
    least_on_gpu = 200 + 300 + 400 + 33 * 10 + 3 * max(blocks)
    least_on_host = 100 + 50 + 400 + 16 * 10 + 3 * max(blocks)
    if gpu_spare is None:
        host_bytes, gpu_bytes = least_on_host + least_on_gpu + max(blocks) + host_spare, None
    else:
        host_bytes, gpu_bytes = least_on_host + host_spare, 70 + least_on_gpu + gpu_spare
    plan = fit(demand, machine_with(host_bytes, GPUMemory(gpu_bytes, 70), process_bytes=100))
    assert plan.total_bytes <= host_bytes
    assert plan.gpu.total_bytes <= (gpu_bytes or host_bytes)
    assert not plan.resident & plan.gpu.resident
    assert all(plan.slot_bytes >= size for block, size in enumerate(blocks) if block not in plan.resident)
    if gpu_bytes is None:
        assert plan.gpu.total_bytes > plan.total_bytes + plan.gpu.resident_bytes + plan.gpu.cache_bytes


@pytest.mark.parametrize(
    ("flag", "machine_of"),
    [
        ("--memory", machine_with),
        ("--memory", lambda size: machine_with(size, GPUMemory())),
        ("--memory", lambda size: machine_with(size, GPUMemory(AMPLE))),
        ("--device_memory", lambda size: machine_with(AMPLE, GPUMemory(size))),
    ],
    ids=["no GPU", "one pool", "the host", "the GPU"],
)
def test_a_refusal_names_the_budget_that_is_short_and_a_minimum_that_is_just_enough(flag, machine_of):
    with pytest.raises(K3Error, match=rf"Raise {flag}\.$") as refusal:
        require_fit(WORK, machine_of(GB))
    minimum = parse_size(re.search(r"minimum is (\S+B)", str(refusal.value))[1])
    assert fit(WORK, machine_of(minimum))
    assert fit(WORK, machine_of(minimum - GB // 10)) is None


def test_other_models_take_their_part_and_are_named():
    machine = machine_with(20 * GB, GPUMemory(20 * GB), other_models=Bytes(2 * GB, 3 * GB))
    plan = fit(WORK, machine)
    assert (plan.budget_bytes, plan.gpu.budget_bytes) == (18 * GB, 17 * GB)
    with pytest.raises(K3Error, match=r"--device_memory.*have planned: 2\S* ?GB, and 19\S* ?GB on the GPU\. Close"):
        require_fit(WORK, replace(machine, other_models=Bytes(2 * GB, 19 * GB)))


def test_a_spare_slot_is_taken_only_if_it_fits():
    least = fit(WORK, machine_with(AMPLE)).needs.minimum_bytes
    demand = WORK + Demand(wants_spare_slot=True)
    slots = [fit(demand, machine_with(least + spare)).needs.backbone_slots for spare in (GB - 1, GB)]
    assert slots == [2, 3]


def waves_of(sizes, room, asked=None, **options):
    """Of items with so many rows, on a machine that holds `room` rows."""

    def demand_of(items):
        if asked is not None:
            asked.append(len(items))
        rows = sum(sizes[items.start : items.stop])
        return WEIGHTS + Demand(row_bytes=GB, rows=rows, least_rows=rows)

    empty = fit(WEIGHTS + Demand(row_bytes=1), machine_with(AMPLE)).needs.minimum_bytes - 1
    return waves(range(len(sizes)), demand_of, machine_with(empty + room * GB), **options)


@given(st.lists(st.integers(1, 5), max_size=60), st.integers(5, 80))
def test_each_wave_is_as_long_as_fits(sizes, room):
    found = list(waves_of(sizes, room))
    assert [item for wave in found for item in wave.items] == list(range(len(sizes)))
    for items, plan in found:
        assert plan.rows_per_pass == sum(sizes[items.start : items.stop]) <= room
        assert items.stop == len(sizes) or sum(sizes[items.start : items.stop + 1]) > room


def test_an_item_that_does_not_fit_alone_is_refused_by_its_number():
    with pytest.raises(K3Error, match=r"^Item 2: .*Raise --memory"):
        list(waves_of([1, 1, 9, 1], 5, refuse=lambda item: lambda shortfall: K3Error(f"Item {item}: {shortfall}")))


def test_long_waves_are_not_quadratic():
    asked = []
    assert len(list(waves_of([1] * 30_000, 10_000, asked))) == 3
    assert sum(asked) < 20 * 30_000
