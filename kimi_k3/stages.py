"""Stages: the steps of a layer, between which the runner can page weights and a researcher can look.

A stage is a pure function. A layer never calls one itself, but gives it to its `call` argument, which decides how it
runs: compiled alone, inline in one program, or under `vjp`. A part is a stage that is made of stages. Its first
argument is a `call`, which whoever runs it supplies.
"""

import functools
import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, TypeVar

from kimi_k3.sites import NO_SITES, Hooks, Sites

Stage = Callable[..., Any]
Call = Callable[..., Any]  # of a stage and its arguments
Function = TypeVar("Function", bound=Stage)


class Traits(NamedTuple):
    sites: tuple[Collection[str], ...]  # those of each stage in it
    static: tuple[int, ...]  # the places of the arguments that a program is compiled for
    overwritten: tuple[int, ...]  # and of those whose memory its results may take
    is_part: bool


TRAITS: dict[Stage, Traits] = {}


def stage(
    sites: Collection[str] = (), overwrites: Sequence[str] = (), static: Sequence[str] = ()
) -> Callable[[Function], Function]:
    """Declare a stage. One that has `sites` takes an argument of that name. `config` is always static."""
    return functools.partial(_declare, sites=(sites,) if sites else (), overwrites=overwrites, static=static)


def part(*stages: Stage, overwrites: Sequence[str] = ()) -> Callable[[Function], Function]:
    """Declare a part, which has the sites of these stages."""
    sites = tuple(names for inner in stages for names in TRAITS[inner].sites)
    return functools.partial(_declare, sites=sites, overwrites=overwrites, static=(), is_part=True)


def has_site(function: Stage, site: str) -> bool:
    return any(site in names for names in TRAITS[function].sites)


class Inline:
    """The `call` that runs each stage as part of the program that is being traced."""

    def __init__(self, sites: Sites = NO_SITES) -> None:
        self._sites = sites

    def __call__(self, function: Stage, *arguments: Any) -> Any:
        traits = TRAITS[function]
        if traits.is_part:
            return function(self, *arguments)
        return function(*arguments, sites=self._sites) if traits.sites else function(*arguments)


def traceable(function: Stage, inline: type[Inline] = Inline) -> Callable[..., Any]:
    """A stage in the form that `jax.jit` takes. Given `hooks`, it returns what they have `Seen` beside its result."""

    def run(*arguments: Any, hooks: Hooks | None = None) -> Any:
        if hooks is None:
            return inline()(function, *arguments)
        sites = Sites(hooks)
        return inline(sites)(function, *arguments), sites.seen

    run.__name__ = run.__qualname__ = function.__name__
    return run


def _declare(
    function: Function,
    sites: tuple[Collection[str], ...],
    overwrites: Sequence[str],
    static: Sequence[str],
    is_part: bool = False,
) -> Function:
    names = [name for name in inspect.signature(function).parameters if name != "call"]
    fixed = tuple(place for place, name in enumerate(names) if name in ("config", *static))
    TRAITS[function] = Traits(sites, fixed, tuple(map(names.index, overwrites)), is_part)
    return function
