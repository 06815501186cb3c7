"""Dividing documents into waves, and a wave between the devices: a pure function of their sizes in chunks."""

from collections.abc import Sequence
from typing import NamedTuple


class Wave(NamedTuple):
    documents: range
    homes: list[int]  # the share that each document goes to


def next_wave(spans: Sequence[int], documents: range, shares: int, most_chunks: int) -> Wave:
    """As many of `documents`, from the first, as fit. Each goes to the share that has the least so far."""
    loads, homes = [0] * shares, list[int]()
    for document in documents:
        home = loads.index(min(loads))
        loads[home] += spans[document]
        if loads[home] > most_chunks:
            break
        homes.append(home)
    return Wave(documents[: len(homes)], homes)
