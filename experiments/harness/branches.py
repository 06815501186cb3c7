"""Token sequences as a tree, so that what they begin with in common is computed once."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

LEAST_SHARED = 32  # tokens; a shorter opening is not worth a chunk of its own, unless it is a whole context


class Pair(NamedTuple):
    """A context and its continuation."""

    tokens: NDArray[np.int32]  # of both
    context: int  # how many are the context's


@dataclass(eq=False)
class Branch:
    """Positions from `start` to `stop` of the pairs that have them in common."""

    members: list[int]
    start: int
    stop: int
    parent: "Branch | None"
    children: list["Branch"] = field(default_factory=list)

    def lineage(self) -> Iterator["Branch"]:
        branch: Branch | None = self
        while branch:
            yield branch
            branch = branch.parent


def grow(pairs: Sequence[Pair], kind: Callable[[Pair], Any] = lambda pair: 0, step: int = 1) -> list[Branch]:
    """The tree's branches, depth first. A pair's last token is only predicted, so it is on no branch.

    Only pairs of one `kind` share a branch. One that has children stops at a multiple of `step`.
    """
    inputs = [pair.tokens[:-1] for pair in pairs]
    branches: list[Branch] = []
    order = sorted(range(len(pairs)), key=lambda n: (kind(pairs[n]), inputs[n].tolist()))
    roots = itertools.groupby(order, lambda n: kind(pairs[n]))
    work: list[tuple[list[int], Branch | None]] = [(list(members), None) for _, members in roots]
    while work:
        members, parent = work.pop()
        start, first, last = parent.stop if parent else 0, inputs[members[0]], inputs[members[-1]]
        common = int(np.append(first[: len(last)] == last[: len(first)], False).argmin())
        stop = common if len(last) == common else common - common % step
        ends = any(len(inputs[n]) == common or start < pairs[n].context <= common for n in members)
        if stop - start >= (1 if ends else LEAST_SHARED):
            branches.append(branch := Branch(members, start, stop, parent))
            if parent:
                parent.children.append(branch)
            start, parent = stop, branch
        longer = [n for n in members if len(inputs[n]) > start]
        by_next_token = itertools.groupby(longer, lambda n: inputs[n][common : common + 1].tolist())  # noqa: B023
        work += reversed([(list(group), parent) for _, group in by_next_token])
    return branches
