"""The tables of `attribute`, and the names of the parts in them."""

from functools import partial
from typing import Any

import pyarrow as pa

from kimi_k3.experiments.attribution.checks import GROUPS
from kimi_k3.experiments.attribution.estimates import MIXES, PATCHES, UPDATES, Estimates, Key
from kimi_k3.experiments.corpus.documents import Document
from kimi_k3.experiments.report.cells import spell
from kimi_k3.experiments.sweep.study import Study

INTEGER, FLOAT, TEXT = pa.int32(), pa.float64(), pa.string()


class Findings:
    def __init__(self, study: Study, found: Estimates, measured: dict[Key, float], other: Document | None) -> None:
        self.study, self.found, self.measured, self.other = study, found, measured, other
        self.is_corpus = study.summary["target"] is None
        self.count = sum(len(document.ids) for document in study.documents)
        self.spell = partial(spell, study.checkpoint.tokenizer)
        self.tables = self._tables()

    def summary(self) -> dict[str, Any]:
        return {
            "objective": self.objective(),
            "value": self.found.value,
            "checked": self.tables["checks"].to_pylist(),
            "prompt": None if self.is_corpus else self.spell(*self.study.documents[0].ids),
            "other_prompt": self.other and self.spell(*self.other.ids),
            "other_tokens": self.other and list(map(self.spell, self.other.ids)),
        }

    def _tables(self) -> dict[str, pa.Table]:
        found, ids = self.found, self.study.documents[0].ids

        def of(*kinds: str) -> list[tuple[Any, ...]]:
            return [(*key, value, self.measured.get(key)) for key, value in found.of(*kinds).items()]

        both = {"estimate": FLOAT, "effect": FLOAT}
        tokens = [(None, n, *rest) if self.is_corpus else (n, int(ids[n]), *rest) for _, _, n, *rest in of("token")]
        best = {
            layer: (token, self.spell(token), chance) for (_, layer, token), chance in found.of("lens best").items()
        }
        lens = [(layer, value, *best.get(layer, (None,) * 3)) for _, layer, _, value, _ in of("lens")]
        tables = {
            "experts": _table([row[1:] for row in of("expert")], layer=INTEGER, expert=INTEGER, **both),
            "heads": _table([row[1:] for row in of("head")], layer=INTEGER, head=INTEGER, **both),
            "layers": _table(
                [(n, site, *rest) for site, n, _, *rest in of(*UPDATES)], layer=INTEGER, site=TEXT, **both
            ),
            "tokens": _table(
                [(n, t, self.spell(t), *rest) for n, t, *rest in tokens],
                position=INTEGER,
                token=INTEGER,
                text=TEXT,
                **both,
            ),
            "checks": _table(
                [(*c, self.name(c), found.sums[c], e) for c, e in self.measured.items()],
                kind=TEXT,
                layer=INTEGER,
                index=INTEGER,
                part=TEXT,
                **both,
            ),
            "lens": _table(
                lens, layer=INTEGER, value=FLOAT, best_token=INTEGER, best_text=TEXT, best_probability=FLOAT
            ),
            "depth": _table(
                [(*row[:3], row[3] / self.count) for row in of(*MIXES)],
                site=TEXT,
                layer=INTEGER,
                entry=INTEGER,
                weight=FLOAT,
            ),
            "documents": self.study.documents_table(),
        }
        patches = [(UPDATES[PATCHES.index(kind)], *rest) for kind, *rest in of(*PATCHES)]
        tables |= {"patches": _table(patches, site=TEXT, layer=INTEGER, position=INTEGER, **both)} if patches else {}
        for name in GROUPS.keys() & tables.keys():
            tables[name] = tables[name].append_column("part", pa.array(map(self.name, found.of(*GROUPS[name])), TEXT))
        return tables

    def name(self, claim: Key) -> str:
        kind, layer, index = claim
        if kind in UPDATES:
            return f"{kind}@{layer}"
        if kind in ("expert", "head"):
            return f"{kind} {index} of layer {layer}"
        if self.is_corpus:
            return f"token {self.spell(index)!r}"
        place = f"{self.spell(self.study.documents[0].ids[index])!r} at {index}"
        return f"token {place}" if kind == "token" else f"{kind}@{layer}, {place}"

    def objective(self) -> str:
        target, versus = (self.study.summary[key] for key in ("target", "versus"))
        if target is None:
            return "the mean loss in nats"
        if versus is None:
            return f"the log-probability of {self.spell(target)!r}"
        return f"the logit of {self.spell(target)!r} less that of {self.spell(versus)!r}"


def _table(rows: list[Any], **types: Any) -> pa.Table:
    return pa.Table.from_pylist([dict(zip(types, row, strict=True)) for row in rows], pa.schema(types))
