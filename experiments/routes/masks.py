"""A mask of the experts that matter least, for an arm or for `prune`."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute

from kimi_k3.errors import K3Error
from kimi_k3.experiments.routes.traces import Trace
from kimi_k3.terms import MASK_FORMAT, MASK_VERSION

CRITERIA = ("saliency", "reap")


@dataclass(frozen=True)
class MaskChoice:
    mask_share: float
    mask_by: str
    mask_domain: str | None

    def __post_init__(self) -> None:
        if not 0 <= self.mask_share < 1 or self.mask_by not in CRITERIA:
            raise K3Error(f"mask_share must be from 0 to below 1, and mask_by {' or '.join(CRITERIA)}.")

    def require_domain(self, domains: list[str]) -> None:
        if self.mask_domain not in (None, *domains):
            raise K3Error(
                f"There is no domain {self.mask_domain!r:.60}. They are {', '.join(map(repr, domains)):.400}."
            )

    def mask(self, trace: Trace, tables: dict[str, pa.Table]) -> dict[str, Any]:
        """Every layer loses the same share, and keeps at least k."""
        self.require_domain(trace.domains)
        table, scores = tables["experts"], np.zeros((max(trace.layers) + 1, trace.experts))
        if self.mask_domain is not None:
            table = tables["expert_domains"].filter(pa.compute.field("domain") == self.mask_domain)
        scores[table["layer"].to_numpy(), table["expert"].to_numpy()] = table[self.mask_by].to_numpy()
        masked = {}
        for layer in trace.layers:
            experts = trace.experts_in(layer)
            count = min(math.floor(self.mask_share * experts), experts - trace.top_k)
            masked[layer] = np.sort(np.argsort(scores[layer, :experts], kind="stable")[:count]).tolist()
        model = {"layers": trace.model_layers, "experts": trace.experts, "origin": trace.origin}
        return {"format": MASK_FORMAT, "version": MASK_VERSION, "model": model, "masked": masked}
