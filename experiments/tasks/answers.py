"""The harness's model for a study. The first arm that asks has all the arms computed, and the answers are stored."""

import hashlib
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from kimi_k3.experiments.harness.branches import Pair
from kimi_k3.experiments.harness.cuts import Cuts
from kimi_k3.experiments.harness.likelihood import Likelihoods
from kimi_k3.experiments.harness.model import Asked, HarnessModel
from kimi_k3.experiments.sweep.study import Study
from kimi_k3.experiments.sweep.waves import rounding_bytes
from kimi_k3.offload.memory.demand import Demand
from kimi_k3.offload.runner.spec import RunSpec

GENERATIONS = 256  # of all arms together, between two saves


class Rehearsal(HarnessModel):
    """Gives blank answers and reads no weight, to learn what its `max_length` would cut."""

    def _score(self, pairs: list[Pair]) -> list[tuple[float, bool]]:
        return [(-1.0, False)] * len(pairs)

    def _generate(self, requests: list[Any], asked: list[Asked]) -> list[str]:
        return [""] * len(asked)

    def _warn_of_cuts(self) -> None:
        """Its caller does."""


class ArmsModel(HarnessModel):
    def serve(self, study: Study, arm: int) -> None:
        """Answer for an arm, by its place among the stored."""
        self._study = study
        self._arm = arm
        self.cuts = Cuts(self.max_length)

    def _spec(self) -> RunSpec:
        return self._study.arms[self._arm].spec

    def _first_seed(self) -> int:
        """It is the same for each arm and each resumed run."""
        return 0 if self._seed is None else super()._first_seed()

    def _warn_of_cuts(self) -> None:
        if self._arm == 0:
            super()._warn_of_cuts()

    def _score(self, pairs: list[Pair]) -> list[tuple[float, bool]]:
        name = _name("likelihoods", [(pair.tokens.tolist(), pair.context) for pair in pairs])
        sweep = Likelihoods(self.model.runtime, [arm.spec for arm in self._study.arms], pairs)
        for part in self._study.store.all_kept(name):
            place = part["arm"].to_numpy(), part["request"].to_numpy()
            sweep.logprobs[place], sweep.greedy[place], sweep.pending[place] = part["logprob"], part["greedy"], False

        def after_wave(arms: list[int], ending: list[int]) -> None:
            arm, request = place = tuple(map(np.ravel, np.meshgrid(arms, ending)))
            answers = {"logprob": sweep.logprobs[place], "greedy": sweep.greedy[place]}
            self._store(name, pa.table({"arm": arm, "request": request, **answers}))

        if sweep.pending.any():
            sweep.run(after_wave)
        return list(zip(sweep.logprobs[self._arm].tolist(), sweep.greedy[self._arm].tolist(), strict=True))

    def _generate(self, requests: list[Any], asked: list[Asked]) -> list[str]:
        name = _name("generations", [request.args for request in requests])
        runtime = self.model.runtime
        texts = {
            (row["arm"], row["request"]): row["text"]
            for part in self._study.store.all_kept(name)
            for row in part.to_pylist()
        }
        specs = [replace(arm.spec, by_layer=()) for arm in self._study.arms]
        rounding = Demand(workspace_bytes=0 if runtime.spec.rounded else rounding_bytes(runtime.index, specs))
        left = [
            (arm, number) for number in range(len(asked)) for arm in range(len(specs)) if (arm, number) not in texts
        ]
        for places in (left[start : start + GENERATIONS] for start in range(0, len(left), GENERATIONS)):
            generated = self._run([self._request(specs[arm], asked[number]) for arm, number in places], rounding)
            texts.update(zip(places, generated, strict=True))
            self._store(name, pa.Table.from_pylist([{"arm": a, "request": n, "text": texts[a, n]} for a, n in places]))
        return [texts[self._arm, number] for number in range(len(asked))]

    def _store(self, name: str, table: pa.Table) -> None:
        self._study.store.keep(f"{name}-{table['arm'][0]}-{table['request'][0]}-{len(table)}", table)
        self._study.summary["disk_bytes"] = (
            self._study.summary.get("disk_bytes", 0) + self.model.runtime.runner.traffic.total_bytes
        )
        self.model.runtime.runner.traffic.reset()


def _name(kind: str, requests: list[Any]) -> str:
    return f"{kind}-{hashlib.sha256(repr(requests).encode(errors='replace')).hexdigest()[:16]}"
