"""Holding the size of the running sum after each layer to a published one."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from kimi_k3.experiments.doctor.published import Published
from kimi_k3.offload.generation.recorders import Recorder
from kimi_k3.offload.runner.batch import Chunk
from kimi_k3.offload.runner.captures import Captures

TOLERANCE = 0.01  # within which the source's two engines agree
# Both take the config's epsilon for MLA's latent norms, where the release's code has another. That moves k3-tiny's
# figures by up to 1.7%, and the real model's by an amount that nobody has published.
TOLERANCE_AFTER_MLA = 0.03
ROUNDING = 0.00005  # the figures have four decimals, which for the smallest is two digits


@dataclass(frozen=True)
class LayerCheck:
    layer: int | None  # None for the embedding
    deviation: float
    published_deviation: float
    tolerance: float  # as a share of that
    passed: bool
    # Distinct ones. They are shown and not judged: the source has them from one engine, in bf16, where routes flip.
    experts: int = 0
    published_experts: int = 0

    @property
    def place(self) -> str:
        return "the embedding" if self.layer is None else f"layer {self.layer}"


OnLayer = Callable[[LayerCheck], object]


def judge(published: Published, layer: int | None, deviation: float, experts: int = 0) -> LayerCheck:
    if layer is None:
        expected, expected_experts, tolerance = published.embedding_deviation, 0, TOLERANCE
    else:
        figures = published.layers[layer]
        expected, expected_experts = figures.deviation, figures.experts
        has_met_mla = any(earlier not in published.config.kda_layers for earlier in range(layer + 1))
        tolerance = TOLERANCE_AFTER_MLA if has_met_mla else TOLERANCE
    passed = abs(deviation - expected) <= tolerance * expected + ROUNDING
    return LayerCheck(layer, deviation, expected, tolerance, passed, experts, expected_experts)


class LayerRecorder(Recorder):
    """For a request of the published ids, which are one chunk. Each layer is judged as soon as it has run."""

    sites = frozenset({"embedding", "block_sum", "expert_ids"})

    def __init__(self, published: Published, on_layer: OnLayer) -> None:
        self._published = published
        self._on_layer = on_layer
        self.checks: dict[int | None, LayerCheck] = {}

    def add_layer(self, layer: int, chunk: Chunk, captured: Captures) -> None:
        assert len(chunk.ids) == len(self._published.ids)
        if layer == 0:
            self._add(None, chunk.unpadded(captured["embedding"]), 0)
        experts = len(np.unique(chunk.unpadded(captured["expert_ids"]))) if "expert_ids" in captured else 0
        self._add(layer, chunk.unpadded(captured["block_sum"]), experts)

    def _add(self, layer: int | None, values: np.ndarray, experts: int) -> None:
        if layer not in self.checks:
            self.checks[layer] = judge(self._published, layer, float(values.astype(np.float64).std()), experts)
            self._on_layer(self.checks[layer])
