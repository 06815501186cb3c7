"""Taking gradients from a block's changed matrices back to the arrays that they were made with."""

import contextlib
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import jax
from jaxtyping import Array

from kimi_k3.changes import Changes, without_factors
from kimi_k3.kernels import Matrix
from kimi_k3.kernels.formats import base_of
from kimi_k3.offload.machine.compiled import compiled
from kimi_k3.offload.paging.forms import LeasedBlock, Source
from kimi_k3.offload.runner.learned import Learned, Places, added, at_places, with_arrays
from kimi_k3.offload.runner.spec import RunSpec
from kimi_k3.stages import Inline


@contextlib.contextmanager
def learning(learned: Learned, block: LeasedBlock, specs: Iterable[RunSpec]) -> Iterator[None]:
    """Meanwhile the arrays that are made of learned ones are learned too. Plain factors are used as they are."""
    forms = {(spec.backend.kernels, spec.changes) for spec in specs if spec.weights}
    derived = []
    for matrix, source in (pair for form in forms for pair in block.sources(*form)):
        if learned.has_any(source.changes):
            is_fixed = not learned.has_any(without_factors(source.changes))
            known = set(map(id, jax.tree.leaves([source.changes, base_of(matrix) if is_fixed else None])))
            if made := {place: leaf for place, leaf in enumerate(jax.tree.leaves(matrix)) if id(leaf) not in known}:
                learned.watch(made)
                derived.append((made, source))
    yield
    for made, source in derived:
        gradients = {place: gradient for place, gradient in learned.pop(made).items() if gradient is not None}
        learned.run(source.changes, partial(pull_changes, *source, gradients))


@compiled(static_argnames=("first_row", "rows", "places"), donate_argnames="sums")
def pull_changes(
    matrix: Matrix,
    changes: Changes,
    first_row: int,
    rows: int,
    gradients: dict[int, Array],
    places: Places,
    sums: list[Array],
) -> tuple[None, list[Array]]:
    """`gradients` are by their arrays' places in the changed matrix."""

    def make(arrays: list[Array]) -> dict[int, Any]:
        leaves = jax.tree.leaves(Source(matrix, with_arrays(changes, places, arrays), first_row, rows).made(Inline()))
        return {place: leaves[place] for place in gradients}

    return None, added(sums, *jax.vjp(make, at_places(changes, places))[1](gradients))
