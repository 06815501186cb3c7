"""What `Hosts` does for its callers, with threads in place of processes."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from kimi_k3 import K3Error
from kimi_k3.offload.machine.hosts import ALONE, Hosts


@pytest.fixture
def on_three(monkeypatch):
    """Runs a function on each of three hosts, and gives their results."""
    barrier, rows = threading.Barrier(3, timeout=30), [b""] * 3

    def gather(hosts, data, size):
        rows[hosts.index] = data[:size].ljust(size)
        barrier.wait()
        gathered = list(rows)
        barrier.wait()
        return gathered

    def run(work):
        with ThreadPoolExecutor(3) as pool:
            return list(pool.map(work, [Hosts(index, 3) for index in range(3)]))

    monkeypatch.setattr(Hosts, "_gather", gather)
    return run


def test_the_first_does_the_work_and_may_share_its_result(on_three):
    assert on_three(lambda hosts: hosts.on_first(lambda: "done")) == ["done", None, None]
    assert on_three(lambda hosts: hosts.from_first(lambda: [hosts.index] * 999)) == [[0] * 999] * 3


def test_values_are_gathered_on_the_first_in_order(on_three):
    values = [[1, 2], [], [3]]

    def gather(hosts):
        return hosts.gather_on_first(values[hosts.index], lambda some: json.dumps(some).encode(), json.loads)

    assert on_three(gather) == [[1, 2, 3], [], []]


def test_the_first_goes_after_the_others_and_all_wait_for_it(on_three):
    events = []

    def slowly(event):
        threading.Event().wait(0.02)
        events.append(event)

    def save(hosts):
        hosts.others_then_first(lambda: slowly("other"), lambda: slowly(f"first, after {len(events)}"))
        events.append("returned")

    on_three(save)
    assert events == ["other", "other", "first, after 2", "returned", "returned", "returned"]


def test_facts_that_differ_are_refused_on_every_host(on_three):
    def disagree(hosts):
        with pytest.raises(K3Error) as refusal:
            hosts.agree(lambda: {"model": "k3", "unknown to one": 1 if hosts.index else None, "k": hosts.index // 2})
        return str(refusal.value)

    assert all("differ in k: process 0 has 0, and process 2 has 1" in message for message in on_three(disagree))


def test_a_process_that_is_alone_neither_finds_facts_nor_encodes():
    ALONE.agree(pytest.fail)
    assert ALONE.gather_on_first([1], pytest.fail, pytest.fail) == [1]
