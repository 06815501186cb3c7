"""The harness's model for a study. The first arm that asks has all the arms computed, and the answers are stored."""

import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from kimi_k3.errors import K3Error
from kimi_k3.experiments.harness import HarnessModel
from kimi_k3.experiments.harness.branches import Pair
from kimi_k3.experiments.harness.cuts import Cuts
from kimi_k3.experiments.harness.generating import Generating, warn_of_errors
from kimi_k3.experiments.harness.likelihood import Likelihoods
from kimi_k3.experiments.harness.samples import SAMPLES, Asked
from kimi_k3.experiments.sweep.decoding import open_for_decoding
from kimi_k3.experiments.sweep.study import Study
from kimi_k3.experiments.tasks.journal import Journal
from kimi_k3.experiments.upgrades import answers as earlier_answers
from kimi_k3.offload import Model
from kimi_k3.offload.memory.demand import Demand
from kimi_k3.offload.runner.spec import RunSpec

TOKENS = "tokens"  # the kind of the journal's files


class Rehearsal(HarnessModel):
    """Gives blank answers and reads no weight, to learn what its `max_length` would cut."""

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        self._ask_all(requests)
        return [""] * len(requests)

    def _score(self, pairs: list[Pair]) -> list[tuple[float, bool]]:
        return [(-1.0, False)] * len(pairs)

    def _warn_of_cuts(self) -> None:
        """Its caller does."""


class ArmsModel(HarnessModel):
    def __init__(self, study: Study, model: Model, **options: Any) -> None:
        super().__init__(model, **options)
        self._study = study
        self._generated: dict[str, tuple[list[pa.Table], list[int]]] = {}  # each arm's samples, and what was cut
        self.serve(0, 0)

    def serve(self, arm: int, repeat: int) -> None:
        """Answer for an arm, by its place among the stored. `samples` will have those of this repeat."""
        self._arm = arm
        self._repeat = repeat
        self.samples = SAMPLES.empty_table()
        self.cuts = Cuts(self.max_length)

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        arguments = [request.args for request in requests]
        if (name := _name(TOKENS, arguments)) not in self._generated:
            texts = earlier_answers.stored_texts(self._study.store.all_kept(_name(earlier_answers.KIND, arguments)))
            asked = self._ask_all(requests)
            tokens_lost = [one.tokens_lost for one in asked[: len(requests)]]
            self._generated[name] = self._generate(name, asked, texts), tokens_lost
        else:
            self.cuts.add(self._generated[name][1])
        self.samples = self._generated[name][0][self._arm].slice(self._repeat * len(requests), len(requests))
        return self.samples["response"].to_pylist()

    def _spec(self) -> RunSpec:
        return self._study.arms[self._arm].spec

    def _first_seed(self) -> int:
        """It is the same for each arm and each resumed run."""
        return 0 if self._seed is None else super()._first_seed()

    def _warn_of_cuts(self) -> None:
        if self._arm == self._repeat == 0:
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
            self._study.store.keep(
                f"{name}-{arm[0]}-{request[0]}-{len(arm)}", pa.table({"arm": arm, "request": request, **answers})
            )
            self._count_traffic()

        if sweep.pending.any():
            self._compute_likelihoods(sweep, after_wave)
        return list(zip(sweep.logprobs[self._arm].tolist(), sweep.greedy[self._arm].tolist(), strict=True))

    def _generate(self, name: str, asked: list[Asked], texts: dict[tuple[int, int], dict[str, Any]]) -> list[pa.Table]:
        """Each arm's samples. Those in `texts` are known already."""
        study = self._study
        if set(study.store.kept_names(TOKENS)) - set(study.store.kept_names(name)):
            raise K3Error(
                f"{study.store.out} holds answers to other prompts, so a task's data or options have changed. "
                "Put them back, or choose another --out."
            )
        journal = Journal(study.store, name, study.runtime.spec.cpu.weights)
        wanted = {
            (place, number): (arm.for_decoding, one)
            for number, one in enumerate(asked)
            for place, arm in enumerate(study.arms)
            if (place, number) not in texts
        }
        standing = study.runtime.standing.host_bytes
        study.runtime, rounding = open_for_decoding(study.runtime, study.arms)
        self.model = Model(study.runtime)
        study.runtime.make_room_for(Demand(host_bytes=standing))
        self._compute_answers(Generating(study.runtime, wanted, journal.answers, journal.save), rounding)
        warn_of_errors(list(journal.answers.values()))

        def row(place: int, number: int) -> dict[str, Any]:
            if (place, number) in texts:
                return asked[number].described() | texts[place, number]
            return asked[number].sample(study.checkpoint, journal.answers[place, number])

        numbers = range(len(asked))
        return [pa.Table.from_pylist([row(place, n) for n in numbers], SAMPLES) for place in range(len(study.arms))]

    def _compute_likelihoods(self, sweep: Likelihoods, after_wave: Callable[[list[int], list[int]], None]) -> None:
        sweep.run(after_wave)

    def _compute_answers(self, generating: Generating[Any], beside: Demand) -> None:
        generating.run(beside)
        self._count_traffic()

    def _count_traffic(self) -> None:
        traffic = self.model.runtime.runner.traffic
        self._study.summary["disk_bytes"] = self._study.summary.get("disk_bytes", 0) + traffic.total_bytes
        traffic.reset()


def _name(kind: str, requests: list[Any]) -> str:
    return f"{kind}-{hashlib.sha256(repr(requests).encode(errors='replace')).hexdigest()[:16]}"
