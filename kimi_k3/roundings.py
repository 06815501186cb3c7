"""Simulated quantisation: weight edits that name their matrices by class and layer."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import combinations
from numbers import Integral
from typing import Any, NamedTuple

from absl import logging

from kimi_k3.config import Config
from kimi_k3.errors import K3Error, in_brief
from kimi_k3.fingerprint import fingerprint
from kimi_k3.kernels import simulated
from kimi_k3.weight_names import TENSOR_CLASSES, classes_in

CLASSES = (*TENSOR_CLASSES, "experts")

Rounded = frozenset[tuple[str, str]]  # classes of tensors, each with the packed format that it is rounded to


@dataclass(frozen=True)
class Quantize:
    """Simulated quantisation by a function of one's own, from a float32 NumPy matrix to the rounded one.

    Quantize("experts", lambda weights: np.sign(weights) * abs(weights).mean(), layers=range(10, 21), bits=1)
    """

    tensors: str  # classes, as in `quantize=`
    function: Callable[[Any], Any]
    _: KW_ONLY
    layers: Sequence[int] | None = None
    bits: float | None = None  # of a weight, for the bytes a token


class Simulated(NamedTuple):
    """A class of tensors whose quantisation is simulated in some layers. The head is the layer after the last."""

    kind: str  # one of CLASSES
    layers: frozenset[int]
    format: str
    after: int = 0  # how many other weight edits come before it


class Asked(NamedTuple):
    """A rounding as it was asked for, before it is known which one wins in a layer."""

    rounding: Simulated
    names_layers: bool
    is_term: bool


def winners_in(roundings: Sequence[Simulated], layer: int) -> dict[str, Simulated]:
    """By class. A later one wins."""
    return {rounding.kind: rounding for rounding in roundings if layer in rounding.layers}


def formats_in(roundings: Sequence[Simulated], layer: int) -> dict[str, str]:
    return {kind: rounding.format for kind, rounding in winners_in(roundings, layer).items()}


def of_classes(config: Config, classes: str, covers: Callable[[int], bool], name: str) -> list[Simulated]:
    """`classes` are joined by `+`."""
    parts = re.split(r"\s*\+\s*", classes)
    kinds = [kind for part in parts for kind in (TENSOR_CLASSES if part == "backbone" else [part])]
    if unknown := [kind for kind in kinds if kind not in CLASSES]:
        raise K3Error(f"{unknown[0]!r:.40} is not a class of tensors. They are {', '.join(CLASSES)} and backbone.")
    layers = [layer for layer in range(config.layers + 1) if covers(layer)]
    return [
        Simulated(kind, frozenset(layer for layer in layers if kind in classes_in(config, layer)), name)
        for kind in dict.fromkeys(kinds)
    ]


def asked_by(config: Config, given: Quantize, after: int, head_rows: int | None) -> list[Asked]:
    """The head is read in slices of `head_rows`, if at all."""
    layers: Any = range(config.layers + 1) if given.layers is None else given.layers
    if not isinstance(layers, Collection) or not all(isinstance(n, Integral) and int(n) >= 0 for n in layers):
        raise K3Error(f"A rounding's layers are a list or a range of numbers from 0, not {layers!r:.60}.")
    roundings = of_classes(config, str(given.tensors), lambda layer: layer in layers, "")
    is_sliced = any(one.kind == "head" for one in roundings) and config.vocabulary > (head_rows or config.vocabulary)
    try:
        name = simulated.register(given.function, given.bits, fingerprint(given.function))
        is_sound = not is_sliced or simulated.rounds_slices_alike(given.function)
    except Exception as error:
        raise K3Error(f"A rounding function takes a NumPy matrix, and returns its shape. {in_brief(error)}.") from error
    if not is_sound:
        raise K3Error(
            f"The head is read in slices of {head_rows:,} rows, and this rounding gives a slice other values than it "
            "gives the whole. Scale by rows or by blocks, or give the function the whole head's scale as a number."
        )
    if not any(rounding.layers for rounding in roundings):
        logging.warning("The rounding of %s touches no layer.", given.tensors)
    return [Asked(one._replace(format=name, after=after), given.layers is not None, False) for one in roundings]


def settled(asked: Sequence[Asked], owner: str) -> tuple[Simulated, ...]:
    """A later rounding wins. So one that names no layers gives up those that an earlier one of its class names."""
    _require_none_dropped(asked, owner)
    named: dict[str, set[int]] = defaultdict(set)
    result = []
    for rounding, names_layers, _ in asked:
        if names_layers:
            named[rounding.kind] |= rounding.layers
            result.append(rounding)
        else:
            result.append(rounding._replace(layers=rounding.layers - named[rounding.kind]))
    return tuple(result)


def _require_none_dropped(asked: Sequence[Asked], owner: str) -> None:
    """Terms come first. A function shares layers with another rounding only where a range wins."""
    for first, second in combinations(asked, 2):
        shared = first.rounding.layers & second.rounding.layers
        if second.is_term or first.rounding.kind != second.rounding.kind or not shared:
            continue
        without_range = second if first.names_layers else first
        if first.names_layers == second.names_layers or without_range.rounding.layers == shared:
            raise K3Error(
                f"{owner} rounds {first.rounding.kind} twice, and only one rounding would be applied. Give one "
                "function that does both, as in `Quantize(tensors, lambda weights: second(first(weights)))`, or give "
                "each rounding its own classes or layers."
            )
