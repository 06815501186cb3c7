"""Whether a function that treats each token of a chunk by itself does so for a call's own sequences too.

Python can test a shape, so the function is traced at the lengths that `forward` would give it. A callback can test a
position or a token, so it is called with the real ones.
"""

import contextlib
import functools
import hashlib
import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import islice, product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kimi_k3.symbolic import forms, per_token
from kimi_k3.symbolic.staged import Staged, differ

MOST_LENGTHS = 64  # that are traced, besides those that the function names
MOST_FOLLOWED = 4  # lengths at which a program is followed on symbols, unless it computes something else there
MOST_EQUATIONS = 10_000  # of a program that grows with its rows, as a loop in Python does
MOST_CONSTANT_BYTES = 1 << 26  # likewise, of the arrays that it makes in NumPy
MOST_NAMES = 2000  # objects that are searched for the lengths that a function names
MOST_WINDOWS = 1024  # runs of tokens that a callback is tried on
WHOLE_WINDOWS = 64  # the first are all tried; a later one only if it has a new position or token
WINDOWS_BY_ROW = 4  # of which each row is also run alone
MOST_NEW_TOKENS = 4096  # whose positions a callback is tried on

Stage = Callable[[int], Staged]
Window = tuple[NDArray[Any], NDArray[Any]]  # positions and tokens


class Inputs(NamedTuple):
    """The tokens of a call's prompts or a study's documents."""

    sequences: Sequence[NDArray[Any]]
    other_lengths: Collection[int] = ()  # such as with the new tokens

    @property
    def lengths(self) -> set[int]:
        return {*map(len, self.sequences), *self.other_lengths} - {0}


def treats_each_token(
    function: Any, stage: Stage, rows: int, ids: range, layers: Sequence[int], inputs: Inputs, programs: int = 1
) -> bool:
    """`stage` traces the function, which has passed for `rows`. That many `programs` share the bounds on the work."""
    one, chunk = stage(1), stage(rows)
    if per_token.is_too_wide(one):
        return True
    most_rows = per_token.most_rows(one)
    calls_back = forms.calls_back(chunk)
    chunk_form = forms.Form.of(chunk, rows)
    longest = _longest_to_trace(one, chunk, rows)
    lengths = {min(length, longest) for length in inputs.lengths} - {1, rows}
    second_form = functools.cache(functools.partial(_second_form, stage, chunk_form))
    followed = 0
    for length in _chosen(lengths, function, max(2, MOST_LENGTHS // programs)):
        try:
            staged = stage(length)
        except Exception:  # then `forward` has no result to differ from
            continue
        form = forms.Form.of(staged, length)
        if form.is_like(chunk_form) and not calls_back:
            continue
        is_too_long = length > most_rows or forms.largest(staged) > max(per_token.MOST_ELEMENTS, forms.largest(chunk))
        if is_too_long or followed >= MOST_FOLLOWED:
            if form.follows(chunk_form, second_form()):
                continue
            if is_too_long:
                return False
        followed += 1
        digest = None if calls_back else hashlib.sha256(repr([form, chunk_form]).encode()).hexdigest()
        if not per_token.passes_at(_knowing(stage, {1: one, length: staged}), length, digest, ids, layers):
            return False
    return not calls_back or _passes_on_tokens(stage, min(rows, most_rows), ids, layers, inputs, programs)


def _second_form(stage: Stage, first: forms.Form) -> forms.Form | None:
    """For another number of rows, to tell what follows the rows from what is fixed."""
    with contextlib.suppress(Exception):
        return forms.Form.of(stage(2 * first.rows + 1), 2 * first.rows + 1)
    return None


def _knowing(stage: Stage, known: dict[int, Staged]) -> Stage:
    return lambda rows: known.get(rows) or stage(rows)


def _longest_to_trace(one: Staged, chunk: Staged, rows: int) -> int:
    """Most programs cost the same to trace for any number of rows."""
    more_equations = len(chunk.jaxpr.eqns) - len(one.jaxpr.eqns)
    more_bytes = sum(array.nbytes for array in chunk.constants) - sum(array.nbytes for array in one.constants)
    by_bytes = MOST_CONSTANT_BYTES * rows // max(1, more_bytes)
    return min(by_bytes, MOST_EQUATIONS * rows // more_equations) if more_equations >= rows - 1 > 0 else by_bytes


def _chosen(lengths: set[int], function: Any, most: int) -> list[int]:
    """Those that the function names come first. The others are spread from the longest to the shortest."""
    ordered = sorted(lengths, reverse=True)
    if len(ordered) <= most:
        return ordered
    spread = [ordered[place] for place in np.linspace(0, len(ordered) - 1, most, dtype=int)]
    return list(dict.fromkeys([*sorted(lengths & _named_numbers(function))[:MOST_LENGTHS], *spread]))


def _named_numbers(function: Any) -> set[int]:
    """The integers and the arrays' lengths that it can reach through its code and its variables."""
    numbers, reached = set[int](), [function]
    for thing in islice(reached, MOST_NAMES):
        parts: Any = ()
        if isinstance(thing, int | np.integer):
            numbers.add(int(thing))
        elif isinstance(shape := getattr(thing, "shape", None), tuple):
            numbers.update(shape[:1])
        elif isinstance(thing, list | tuple | set | frozenset | dict):
            numbers.add(len(thing))
            parts = thing.values() if isinstance(thing, dict) else thing
        elif inspect.isfunction(thing):
            with contextlib.suppress(ValueError):  # of a variable that has no value yet
                found = inspect.getclosurevars(thing)
                parts = thing.__code__.co_consts, thing.__defaults__, found.nonlocals, found.globals
        elif not (inspect.ismodule(thing) or inspect.isclass(thing)):
            names = "__dict__", "__self__", "__func__", "func", "args", "keywords", "co_consts"
            parts = [getattr(thing, name) for name in names if hasattr(thing, name)]
        reached += islice(parts, MOST_LENGTHS)
    return numbers


def _passes_on_tokens(
    stage: Stage, rows: int, ids: range, layers: Sequence[int], inputs: Inputs, programs: int
) -> bool:
    """Each row must give the same in another place, and among other rows. The model's values are made up."""
    half = max(1, rows // 2)
    staged = stage(2 * half)
    compiled = {count: stage(count).compiled() for count in {2 * half, half, 1}}
    every = np.arange(2 * half)
    choices = [np.roll(every, 1), every[::2], every[1::2]]
    *made_up, _, _ = next(staged.probes(ids, layers, set()))
    most = max(WINDOWS_BY_ROW, MOST_WINDOWS // programs)
    trials = product(layers, islice(_windows(inputs, 2 * half), most))
    for number, (layer, window) in enumerate(islice(trials, most)):
        arguments = [*(array if array.shape else np.int32(layer) for array in made_up), *window]
        if (result := compiled[2 * half](arguments)) is None:
            continue
        for chosen in [*choices, *every[:, None]] if number < WINDOWS_BY_ROW else choices:
            if differ(per_token.rows_of(chosen, result), compiled[len(chosen)](per_token.rows_of(chosen, arguments))):
                return False
    return True


def _windows(inputs: Inputs, rows: int) -> Iterator[Window]:
    """The longest sequence comes first. Its own tokens stand for the new ones, which are not known yet."""
    first, *others = sorted(inputs.sequences, key=len, reverse=True)
    continued = np.resize(first, min(max(inputs.lengths), len(first) + MOST_NEW_TOKENS))
    seen, count = set[int](), 0
    for tokens in (continued, *others):
        for start in range(0, len(tokens), rows):
            positions = np.resize(np.arange(start, min(start + rows, len(tokens)), dtype=np.int32), rows)
            window = tokens[positions].astype(np.int32)
            if tokens is continued or count < WHOLE_WINDOWS or not seen.issuperset(window.tolist()):
                seen.update(window.tolist())
                count += 1
                yield positions, window
