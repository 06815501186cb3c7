"""The first stage: one pass up and one down for each wave, reduced to what zeroing or patching each part would change.

To first order, a change of a value moves the objective by its product with the gradient there.
"""

import json
import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from kimi_k3.errors import K3Error
from kimi_k3.experiments.attribution.lens import Lens
from kimi_k3.experiments.attribution.objective import Terms
from kimi_k3.experiments.corpus.documents import Document
from kimi_k3.experiments.sweep.study import Study
from kimi_k3.experiments.sweep.waves import LIBRARY_BYTES
from kimi_k3.offload.api.reversal import Item, Reversal
from kimi_k3.offload.generation.prompts import Prompt
from kimi_k3.offload.generation.recorders import Recorder
from kimi_k3.offload.memory.demand import Demand
from kimi_k3.offload.memory.footprint import FLOAT, head_channels
from kimi_k3.offload.runner.batch import Chunk
from kimi_k3.offload.runner.reverse.reverse_pass import Found
from kimi_k3.offload.runner.spec import RunSpec

UPDATES, MIXES = ("attn_out", "mlp_out"), ("attn_mix", "mlp_mix")
PATCHES = tuple(f"patch {site}" for site in UPDATES)

Key = tuple[str, int, int]  # a kind, a layer, and the number of a head, an expert, a position or a token


@dataclass
class Estimates:
    documents: int = 0  # that are done
    value: float = 0.0
    disk_bytes: int = 0
    seconds: float = 0.0
    sums: dict[Key, float] = field(default_factory=lambda: defaultdict(float))
    patches: dict[Key, list[float]] = field(default_factory=dict)  # the other prompt's values, for the largest

    def add(self, kind: str, layer: int, values: Any, indices: Any = None) -> None:
        for index, value in zip(range(len(values)) if indices is None else indices, values, strict=True):
            self.sums[kind, layer, int(index)] += float(value)

    def of(self, *kinds: str) -> dict[Key, float]:
        return {key: value for key, value in sorted(self.sums.items()) if key[0] in kinds}

    def largest(self, count: int, *kinds: str) -> list[Key]:
        own = self.of(*kinds)
        return sorted((key for key in own if own[key]), key=lambda key: -abs(own[key]))[:count]

    def to_json(self) -> str:
        return json.dumps(vars(self) | {name: list(getattr(self, name).items()) for name in ("sums", "patches")})

    @classmethod
    def from_json(cls, text: str) -> "Estimates":
        fields = json.loads(text)
        sums, patches = ({tuple(key): value for key, value in fields[name]} for name in ("sums", "patches"))
        return cls(**fields | {"sums": defaultdict(float, sums), "patches": patches})


class _Sites(Recorder):
    sites = frozenset({"embedding", "attn_heads", "expert_ids", "expert_weights", "lens", *UPDATES, *MIXES})


class Estimator:
    """Making one plans its memory. The `other` prompt goes along with the only document, and its gradient is zero."""

    def __init__(self, study: Study, spec: RunSpec, terms: list[Terms], other: Document | None, by_token: bool) -> None:
        self._study, self._spec, self._other, self._by_token = study, spec, other, by_token
        config, recorder = study.config, _Sites()
        recorder.row_bytes = FLOAT * (4 * config.width + head_channels(config))
        pairs = [*zip(study.documents, terms, strict=True), *([(other, terms[0].only(slice(0)))] if other else [])]
        self._items = [
            Item(Prompt(document.ids, document.images), spec, own.metric, recorder) for document, own in pairs
        ]
        self._lens = Lens(config, terms, whole=not by_token)
        self._reversal = Reversal(study.runtime, self._items, Demand(host_bytes=LIBRARY_BYTES + self._lens.nbytes))
        if other and self._reversal.waves[1:]:
            raise K3Error("The two prompts do not fit in one pass. Raise --memory.")

    @property
    def waves(self) -> list[range]:
        return [wave.items[: len(self._study.documents)] for wave in self._reversal.waves]

    def run(self, patches: int) -> Estimates:
        """Go on from the last wave that was saved. The values of so many of the largest patches are kept."""
        study = self._study
        runner = study.runtime.runner
        hosts = study.runtime.settings.hosts
        text = hosts.from_first(self._saved_json)
        found = Estimates.from_json(text) if text else Estimates()
        waves = [(wave, plan) for wave, plan in self._reversal.waves if wave.stop > found.documents]
        for number, (wave, plan) in enumerate(waves, 1):
            wave, start = range(max(wave.start, found.documents), wave.stop), time.monotonic()
            runner.terminal.say(f"{plan}\n" * (number == 1) + f"Gradients, wave {number} of {len(waves)}")
            runner.traffic.reset()
            runner.arrange(plan)
            values, layers = self._reversal.run(wave)
            own: dict[int, Found] = {}  # the first prompt's chunks in this layer, by position
            for layer, document, chunk, sites in layers:
                if document < len(study.documents):
                    self._add(found, layer, document, chunk, sites)
                    own |= {chunk.position: sites} if self._other else {}
                else:
                    _add_patches(found, layer, chunk, own.pop(chunk.position), sites, patches)
            self._lens.finish(runner, self._spec, found.add)
            found.documents, found.value = wave.stop, found.value + sum(values)
            found.disk_bytes += runner.traffic.total_bytes
            found.seconds += time.monotonic() - start
            hosts.on_first(lambda: study.store.keep("estimates", pa.table({"json": [found.to_json()]})))
        runner.traffic.reset()
        runner.weights.release()
        return found

    def _saved_json(self) -> str | None:
        saved = self._study.store.kept("estimates")
        return saved["json"][0].as_py() if saved else None

    def _add(self, found: Estimates, layer: int, document: int, chunk: Chunk, sites: Found) -> None:
        values = {site: chunk.unpadded(value) for site, value in sites.values.items()}

        def zeroing(site: str) -> NDArray[np.float64]:
            return -values[site].astype(np.float64) * chunk.unpadded(sites.gradients[site])

        found.add("head", layer, zeroing("attn_heads").sum(axis=(0, 2)))
        for site in UPDATES:
            found.add(site, layer, [zeroing(site).sum()])
        for site in values.keys() & MIXES:
            found.add(site, layer, values[site].sum(axis=0, dtype=np.float64))
        if "expert_ids" in values:
            experts, places = np.unique(values["expert_ids"].ravel(), return_inverse=True)
            found.add("expert", layer, np.bincount(places, zeroing("expert_weights").ravel()), experts)
        if "embedding" in values:
            tokens = chunk.ids if self._by_token else range(chunk.position, chunk.stop)
            found.add("token", 0, zeroing("embedding").sum(axis=1), tokens)
        self._lens.add(layer, document, chunk, values["lens"])


def _add_patches(found: Estimates, layer: int, chunk: Chunk, own: Found, other: Found, kept: int) -> None:
    for site, kind in zip(UPDATES, PATCHES, strict=True):
        theirs, ours, gradient = (chunk.unpadded(part[site]) for part in (other.values, own.values, own.gradients))
        effects = ((theirs - ours).astype(np.float64) * gradient).sum(axis=1)
        found.add(kind, layer, effects, range(chunk.position, chunk.stop))
        for row in np.argsort(-abs(effects), kind="stable")[:kept].tolist():
            found.patches[kind, layer, chunk.position + row] = theirs[row].tolist()
    order = sorted(sorted(found.patches), key=lambda key: -abs(found.sums[key]))
    found.patches = {key: found.patches[key] for key in order[:kept]}
