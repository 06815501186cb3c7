"""Where in the next pass each prompt's state is copied to the prefix cache, within the room that the cache has."""

from collections.abc import Callable
from typing import NamedTuple

from kimi_k3.offload.generation.prefix_cache import Prefix, PrefixCache
from kimi_k3.offload.generation.running import RunningRequest


class Marks(NamedTuple):
    pieces: dict[RunningRequest, int]  # how many of each prompt's pending pieces the pass takes
    positions: dict[RunningRequest, list[int]]
    reserved_bytes: int  # for the new prefixes
    parents: list[Prefix]  # which stay cached: the new prefixes share their entries, and may never be made


def choose_marks(
    batch: list[RunningRequest], most_pieces: int, cache: PrefixCache, room: int, prefix_bytes: Callable[[int], int]
) -> Marks:
    """A prompt that the pass does not finish is also marked where the pass ends, so that a retry goes on from there."""
    pieces, positions, reserved, parents = {}, {}, 0, []
    for running in batch:
        pieces[running] = count = min(most_pieces, len(running.pending))
        most_pieces -= count
        reach = running.pending[count - 1].stop if count else 0
        wanted = [at for at in reversed(running.marks) if running.position < at <= reach]
        unfinished = running.request.reuse and 0 < count < len(running.pending) and reach not in wanted
        parent, held, positions[running] = running.parent, 0, list[int]()
        if count and parent and parent in cache.kept and prefix_bytes(len(parent.key)) <= room - reserved:
            parents.append(parent)
            held = len(parent.key)
            room -= prefix_bytes(held)
        for at in [*wanted, *[reach] * unfinished]:
            # One request's prefixes share MLA's entries.
            size = prefix_bytes(max(0, at - max([held, *positions[running]])))
            if reserved + size <= room:
                positions[running].append(at)
                reserved += size
    return Marks(pieces, positions, reserved, parents)
