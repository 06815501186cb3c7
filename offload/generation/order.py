"""The order of a pass's chunks. It changes no bit, and decides how full the groups are and how many turns they take."""

from collections.abc import Hashable, Iterator
from itertools import groupby

from kimi_k3.offload.generation.running import RunningRequest
from kimi_k3.offload.machine.packing import MOST_MEMBERS
from kimi_k3.offload.runner.batch import Chunk

ByRequest = dict[RunningRequest, list[Chunk]]


def in_order(pending: ByRequest, decoding: ByRequest) -> dict[Chunk, RunningRequest]:
    """Each chunk with its request. Requests of one kind stand together, since only they can share a group."""
    ordered: dict[Chunk, RunningRequest] = {}
    for alike in _by_kind(pending):
        for start in range(0, len(alike), MOST_MEMBERS):
            placed = (entry for running in alike[start:][:MOST_MEMBERS] for entry in _places(running, pending[running]))
            ordered |= {chunk: running for _, chunk, running in sorted(placed, key=lambda entry: entry[0])}
    for alike in _by_kind(decoding):
        policies = {policy: place for place, policy in enumerate(dict.fromkeys(r.spec.policy for r in alike))}
        for running in sorted(alike, key=lambda r: (not r.host_state, r.capacity, policies[r.spec.policy])):
            ordered |= dict.fromkeys(decoding[running], running)
    return ordered


def _by_kind(requests: ByRequest) -> list[list[RunningRequest]]:
    kinds: dict[Hashable, list[RunningRequest]] = {}
    for running in requests:
        kinds.setdefault(running.kind, []).append(running)
    return list(kinds.values())


def _places(running: RunningRequest, chunks: list[Chunk]) -> Iterator[tuple[tuple[int, int], Chunk, RunningRequest]]:
    """Requests take turns with the tokens that they decode again, so that a group's tokens attend in one call."""
    runs = groupby(chunks, lambda chunk: chunk.is_decoding)
    for number, (is_decoding, run) in enumerate(runs, int(chunks[0].is_decoding)):
        for step, chunk in enumerate(run):
            yield (number, step * is_decoding), chunk, running
