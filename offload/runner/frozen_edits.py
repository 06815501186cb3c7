"""The edits of sites, as they are when a call begins."""

import json
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from kimi_k3.edits import ByLayer, Edit, SiteEdit, trace_site_edits
from kimi_k3.traced import digest_of, digest_of_all, distinct, programs_in


@dataclass(frozen=True)
class FrozenEdits:
    """They are traced for a prompt's chunk and for a decoded token, and compared by their programs and arrays."""

    digest: str = ""
    given: tuple[Edit, ...] = field(default=(), compare=False)
    by_rows: Mapping[int, ByLayer] = field(default_factory=dict, compare=False, repr=False)
    nbytes: int = field(default=0, compare=False)  # of their arrays
    placed: tuple[SiteEdit, ...] = field(default=(), compare=False, repr=False)
    terms: tuple[Any, ...] = field(default=(), compare=False, repr=False)  # of each of those, as they were then

    @classmethod
    def of(cls, given: tuple[Edit, ...], placed: list[SiteEdit], row_counts: tuple[int, ...]) -> "FrozenEdits":
        """In its digest a ready edit counts by its terms, and a user's by its programs and their arrays."""
        by_rows = trace_site_edits(placed, row_counts, per_token=True)
        nbytes = sum(array.nbytes for array in distinct(by_rows).values())
        terms = tuple(edit.terms() for edit in placed)
        described = []
        for edit, ready in zip(placed, terms, strict=True):
            contents = ready or digest_of_all([edit.function.traced(rows) for rows in row_counts])
            described.append([edit.name, edit.layers, contents])
        return cls(digest_of(json.dumps(described)), given, by_rows, nbytes, tuple(placed), terms)

    def __bool__(self) -> bool:
        return bool(self.given)

    @property
    def sites(self) -> list[str]:
        """A site is listed once for each layer in which it is edited."""
        return [site for own in self.by_rows.get(1, {}).values() for site in own]

    @cached_property
    def reads(self) -> frozenset[str]:
        """The sites that they read, in any layer."""
        return frozenset(site for edit in self.placed for site in edit.function.reads)

    @cached_property
    def calls_back(self) -> bool:
        return any(program.calls_back for program in programs_in(dict(self.by_rows)))

    @cached_property
    def programs(self) -> set[Hashable]:
        """A key for each stage that they have compiled."""
        by_site = (by_site for by_layer in self.by_rows.values() for by_site in by_layer.values())
        return {(site, *(one.program for one in traced)) for edits in by_site for site, traced in edits.items()}


NO_EDITS = FrozenEdits()
