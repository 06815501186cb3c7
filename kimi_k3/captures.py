"""Captures: which sites' values a run is to return, at which positions, and reduced how."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kimi_k3.config import Config
from kimi_k3.errors import K3Error
from kimi_k3.site_table import parse_site
from kimi_k3.sites import key_of
from kimi_k3.traced import Function, is_concrete_array

Positions = int | Sequence[int] | slice | None


@dataclass(frozen=True)
class Capture:
    """A site's values at some positions. `reduce(value, at)` runs on the device, and must keep a row for each token.

    Capture("attn_heads", positions=[-1], reduce=lambda value, at: jnp.linalg.norm(value, axis=-1))
    """

    site: str
    _: KW_ONLY
    positions: Positions = None  # a negative one counts from the prompt's end
    reduce: Function | None = None
    name: str | None = None  # in place of the site's, so that one site can be captured in two ways

    def rows(self, prompt: int, total: int) -> NDArray[np.intp]:
        """Its positions, in a sequence of `total` tokens that begins with a prompt of so many."""
        if (positions := self.positions) is None:
            return np.arange(total)
        ends = np.array(check_positions(positions), np.intp)
        ends = np.where(ends < 0, ends + prompt, ends)
        if isinstance(positions, slice):
            start, stop = np.maximum(ends, 0)
            ends = np.arange(total)[start : None if positions.stop is None else stop : positions.step]
        if not len(ends):
            raise K3Error(f"The positions of the capture of {self.site} take none of the {total} tokens.")
        if isinstance(positions, slice):
            return ends
        if outside := [given for given, end in zip(np.ravel(positions), ends, strict=True) if not 0 <= end < total]:
            raise K3Error(f"The capture of {self.site} asks for position {outside[0]}, and there are {total} tokens.")
        return ends


CaptureLike = str | Capture | Sequence[str | Capture]


class Wanted(NamedTuple):
    """A capture in one layer."""

    key: str
    site: str
    layer: int
    capture: Capture


def check_positions(positions: Any) -> list[int]:
    """The positions as a list; for a slice, its two ends."""
    given = _without_arrays(positions)
    ends = [given] if isinstance(given, Integral) else given
    if isinstance(positions, slice):
        step = 1 if positions.step is None else positions.step
        ends = [positions.start or 0, positions.stop or 0] if _is_position(step) and step > 0 else None
    if not isinstance(ends, Collection) or getattr(ends, "ndim", 1) != 1 or not all(map(_is_position, ends)):
        raise K3Error(f"positions must be an integer, a list of them or a rising slice, not {positions!r:.60}.")
    return [int(end) for end in ends]


def resolve(config: Config, captures: CaptureLike) -> list[Wanted]:
    """Check the captures, and list them layer by layer. A text may name several sites, with commas between them."""
    wanted: dict[str, Wanted] = {}
    for given in captures if isinstance(captures, Iterable) and not isinstance(captures, str) else [captures]:
        if not isinstance(given, str | Capture):
            raise K3Error(f"A capture is a site such as 'mlp_out@3', or a Capture; not {given!r:.60}.")
        for capture in map(Capture, given.split(",")) if isinstance(given, str) else [given]:
            site, layers = parse_site(config, capture.site)
            if not isinstance(capture.name, str | None):
                raise K3Error(f"A capture's name must be a text, not {capture.name!r:.60}.")
            for layer in layers:
                key = key_of(site, layer).replace(site, capture.name or site)
                earlier = wanted.setdefault(key, Wanted(key, site, layer, capture))
                if earlier.site != site or _manner(earlier.capture) != _manner(capture):
                    raise K3Error(f"{key} is captured in two ways. Give one of them a `name`.")
    return list(wanted.values())


def _without_arrays(positions: Any) -> Any:
    return positions.tolist() if is_concrete_array(positions) else positions


def _is_position(value: Any) -> bool:
    """A list of flags would be taken for positions 0 and 1."""
    return isinstance(value, Integral) and not isinstance(value, bool) and abs(int(value)) < 2**31


def _manner(capture: Capture) -> tuple[str, Any]:
    return repr(_without_arrays(capture.positions)), capture.reduce
