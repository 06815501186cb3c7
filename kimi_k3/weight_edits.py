"""Weight edits: what a user writes to change matrices, and how that is checked and traced."""

import contextlib
import json
import uuid
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float

from kimi_k3.changes import AddFactors, Change, Map
from kimi_k3.config import Config
from kimi_k3.errors import K3Error, in_brief
from kimi_k3.ops import widen
from kimi_k3.symbolic.layers import staged_without_layer
from kimi_k3.symbolic.staged import Staged, stage
from kimi_k3.traced import Traced, digest_of, digest_of_array, distinct, kept_value, lowered, programs_in
from kimi_k3.weight_names import Named, matching

MOST_SHOWN = 3  # patterns in a variant


@dataclass(frozen=True, eq=False)
class WeightEdit:
    """`function(weight, name)` gives the new values of each matrix that matches. It is JAX, and keeps the shape.

    WeightEdit("layers.*.experts.*.w2", lambda weight, name: jnp.where(abs(weight) < 0.01, 0, weight))
    """

    pattern: str
    function: Callable[[Float[Array, "outputs inputs"], str], Float[Array, "outputs inputs"]]


@dataclass(frozen=True, eq=False)
class LowRank:
    """As if the matrix W were `W + b @ a`. `a` is [rank, inputs], and `b` is [outputs, rank].

    LowRank("layers.5.self_attn.o_proj", a, b)
    """

    name: str  # or a pattern, whose matrices then share the factors
    a: ArrayLike
    b: ArrayLike


@dataclass(frozen=True)
class Step:
    """What one edit does to one matrix."""

    place: int  # of the edit, among them all
    matrix: Named
    change: Any


@dataclass(frozen=True, eq=False)
class WeightEdits:
    """Some edits as they were at one moment. They are compared by what they do."""

    given: tuple[WeightEdit | LowRank, ...] = ()
    steps: Mapping[str, tuple[Step, ...]] = field(default_factory=dict)  # by the matrix's name
    alias: str = ""  # if given, it is known by this and not by its arrays, which saves reading them

    @staticmethod
    def of(config: Config, given: Sequence[WeightEdit | LowRank], dtype: DTypeLike = np.float32) -> "WeightEdits":
        """A function is given its weights in `dtype`."""
        steps = defaultdict(list)
        for place, edit in enumerate(given):
            matrices = matching(config, pattern_of(edit))
            changes = _factors(edit, matrices) if isinstance(edit, LowRank) else _maps(edit, matrices, dtype)
            for matrix, change in zip(matrices, changes, strict=True):
                steps[matrix.name].append(Step(place, matrix, change))
        return WeightEdits(tuple(given), {name: tuple(of_matrix) for name, of_matrix in steps.items()})

    def renewed(self, config: Config, given: Sequence[WeightEdit | LowRank]) -> "WeightEdits":
        """For these edits as they are now. Factors that are JAX's arrays cannot have changed."""
        is_fixed = all(
            isinstance(e, LowRank) and isinstance(e.a, jax.Array) and isinstance(e.b, jax.Array) for e in given
        )
        return self if is_fixed and tuple(given) == self.given else WeightEdits.of(config, given)

    def with_changes(self, changes: Sequence[Change], given: tuple[WeightEdit | LowRank, ...]) -> "WeightEdits":
        """With others in the place of `changes`, for one call. It equals no other."""
        new = dict(zip(map(id, self.changes), changes, strict=True))
        steps = {
            name: tuple(replace(one, change=new[id(one.change)]) for one in of_matrix)
            for name, of_matrix in self.steps.items()
        }
        return WeightEdits(given, steps, alias=uuid.uuid4().hex)

    def __bool__(self) -> bool:
        return bool(self.given)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, WeightEdits) and self.digest == other.digest)

    def __hash__(self) -> int:
        return hash(self.digest)

    def __str__(self) -> str:
        patterns = list(dict.fromkeys(map(pattern_of, self.given)))
        return f"{len(self.steps):,} matrices" if patterns[MOST_SHOWN:] else ", ".join(patterns)

    @cached_property
    def changes(self) -> list[Change]:
        """Each once."""
        return list({id(step.change): step.change for steps in self.steps.values() for step in steps}.values())

    @cached_property
    def by_layer(self) -> dict[int, list[Named]]:
        """The matrices that are changed."""
        by_layer = defaultdict(list)
        for first, *_ in self.steps.values():
            by_layer[first.matrix.layer].append(first.matrix)
        return dict(by_layer)

    @cached_property
    def kinds(self) -> frozenset[str]:
        return frozenset(steps[0].matrix.kind for steps in self.steps.values())

    @cached_property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in distinct(self.changes).values())

    @cached_property
    def digest(self) -> str:
        return self.digest_of(list(self.steps)) if self else ""

    def digest_of(self, names: Sequence[str]) -> str:
        """Of what is done to those matrices, however the edits were written."""
        by_name = {name: [self._digests[id(step.change)] for step in self.steps[name]] for name in names}
        return digest_of(json.dumps(by_name, sort_keys=True))

    @cached_property
    def _digests(self) -> dict[int, str]:
        if self.alias:
            return {id(change): f"{self.alias} {number}" for number, change in enumerate(self.changes)}
        arrays = {key: _digest_of_fixed(array) for key, array in distinct(self.changes).items()}

        def digest(change: Change) -> str:
            program = change.function.program.digest if isinstance(change, Map) else "low rank"
            return digest_of(repr([program, [arrays[id(array)] for array in jax.tree.leaves(change)]]))

        return {id(change): digest(change) for change in self.changes}

    @cached_property
    def functions(self) -> list[Traced]:
        return [change.function for change in self.changes if isinstance(change, Map)]

    @cached_property
    def programs(self) -> set[Any]:
        return programs_in(self.functions)

    @property
    def terms(self) -> str:
        """Like `digest`, but a function counts only by its place among `functions`."""
        places = {id(function): place for place, function in enumerate(self.functions)}

        def term(change: Change) -> Any:
            return places[id(change.function)] if isinstance(change, Map) else self._digests[id(change)]

        return digest_of(
            json.dumps({name: [term(step.change) for step in steps] for name, steps in self.steps.items()})
        )


NO_WEIGHT_EDITS = WeightEdits()

_known: dict[int, str] = {}  # the digests of JAX's arrays, which never change. An adapter of K3 has a gigabyte


def pattern_of(edit: WeightEdit | LowRank) -> str:
    return edit.name if isinstance(edit, LowRank) else edit.pattern


def _digest_of_fixed(array: Array) -> str:
    if id(array) not in _known:
        _known[id(array)] = digest_of_array(array)
        weakref.finalize(array, _known.pop, id(array)).atexit = False
    return _known[id(array)]


def _factors(edit: LowRank, matrices: list[Named]) -> list[Change]:
    a, b = (
        _as_floats(array, f"{letter} of the LowRank of {edit.name}")
        for letter, array in zip("ab", (edit.a, edit.b), strict=True)
    )
    for matrix in matrices:
        outputs, inputs = matrix.shape
        if a.ndim != 2 or not len(a) or (a.shape, b.shape) != ((len(a), inputs), (outputs, len(a))):
            raise K3Error(
                f"{matrix.name} is {list(matrix.shape)}, so its LowRank needs a [rank, {inputs}] and b [{outputs}, "
                f"rank], with a rank of 1 or more. They are {list(a.shape)} and {list(b.shape)}."
            )
    return [AddFactors(a, b)] * len(matrices)


def _as_floats(array: Any, title: str) -> Array:
    """NumPy's arrays are copied, since a user may change them."""
    if isinstance(array, jax.Array) and array.dtype in (np.float32, np.float64):
        return array
    with contextlib.suppress(TypeError, ValueError):
        if not jnp.iscomplexobj(copy := jnp.array(array)):
            return widen(copy)
    raise K3Error(f"{title} must be an array of real numbers, not {array!r:.60}.")


def _maps(edit: WeightEdit, matrices: list[Named], dtype: DTypeLike) -> list[Change]:
    """A function that has no use for the name is traced once for each shape."""
    by_shape: dict[tuple[int, ...], Change | None] = {}
    changes = []
    for matrix in matrices:
        trace = partial(_trace, edit, jax.ShapeDtypeStruct(matrix.shape, dtype))
        if matrix.shape not in by_shape:
            staged = staged_without_layer(trace)
            by_shape[matrix.shape] = staged and _checked(staged, matrix)
        try:
            changes.append(by_shape[matrix.shape] or _checked(trace(matrix.name), matrix))
        except K3Error:
            raise
        except jax.errors.UnexpectedTracerError as error:
            raise kept_value(f"The edit of {matrix.name}") from error
        except Exception as error:
            raise K3Error(
                f"The edit of {matrix.name} failed on a weight of shape {list(matrix.shape)}: {in_brief(error)}. It "
                "must be a JAX function of `weight` and `name`."
            ) from error
    return changes


def _trace(edit: WeightEdit, outline: jax.ShapeDtypeStruct, name: Any) -> Staged:
    def call(weight: Array) -> Array:
        if not isinstance(result := edit.function(weight, name), jax.Array | np.ndarray):
            raise K3Error(f"The edit of {edit.pattern} must return an array, not {result!r:.60}.")
        return jnp.asarray(result)

    return stage(call, outline)


def _checked(staged: Staged, matrix: Named) -> Map:
    if staged.reads_kept_value:
        raise kept_value(f"The edit of {matrix.name}")
    function = lowered(staged)
    if (shape := function.program.result.shape) != matrix.shape:
        raise K3Error(
            f"The edit of {matrix.name} turned the shape {list(matrix.shape)} into {list(shape)}. It must keep it."
        )
    if jnp.issubdtype(function.program.result.dtype, jnp.complexfloating):
        raise K3Error(f"The edit of {matrix.name} must return real numbers.")
    return Map(function)
