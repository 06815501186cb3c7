"""A sweep as `bench --sweep` times it: one wave, the weights in host memory, and nothing read, stored or reported."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from kimi_k3.experiments.bench import pooled
from kimi_k3.experiments.bench.paths.floors import moved_by_study
from kimi_k3.experiments.bench.paths.path import Sample, Stopwatch
from kimi_k3.experiments.bench.paths.sizes import Texts
from kimi_k3.experiments.bench.paths.subject import Subject
from kimi_k3.experiments.bench.sweep import _keep_on_host
from kimi_k3.experiments.corpus.documents import Document
from kimi_k3.experiments.sweep.arms import Arm
from kimi_k3.experiments.sweep.divergence import Divergence
from kimi_k3.experiments.sweep.sweep import Sweep
from kimi_k3.offload import load
from kimi_k3.offload.memory.fit import require_fit


class BareSweep:
    """A path's call, for an arm at each of `top_ks`."""

    def __init__(self, texts: Texts, top_ks: list[int]) -> None:
        self._texts = texts
        self._top_ks = top_ks
        self._has_run = False

    def __call__(self, subject: Subject, watch: Stopwatch) -> Sample:
        run_wave = subject.hold(self, lambda: self._open(subject))
        watch.start()
        expert_count = run_wave()
        seconds = watch.seconds
        self._has_run = True
        index = subject.checkpoints["original"].index
        used_bytes = sum(block.nbytes for block in index.backbone) + expert_count * index.expert_bytes
        return Sample(seconds, replace(moved_by_study(index, used_bytes, subject.on_gpu), disk=0))

    @contextlib.contextmanager
    def _open(self, subject: Subject) -> Iterator[Callable[[], int]]:
        """Yields a function that runs the wave, and returns the number of experts that it used."""
        with load(subject.checkpoints["original"], **subject.study_options) as model:
            runtime = model.runtime
            pooled.serve_from_memory(runtime)
            documents = [Document(np.array(ids, np.int32), "", "") for ids in subject.ids(self._texts)]
            arms = [Arm(f"k={k}", runtime.spec.changed(model.config, top_k=k)) for k in self._top_ks]
            sweep = Sweep(runtime, documents, arms, [Divergence(len(arms))])
            wave = sweep.waves.whole()
            demand = sweep.waves.demand(wave.arms, wave.documents)
            runtime.runner.arrange(require_fit(demand, runtime.machine, _keep_on_host))

            def run_wave() -> int:
                runtime.runner.traffic.reset()
                sweep.run_wave(wave, lambda *_: None)
                return runtime.runner.traffic.expert_hits

            if self._has_run:  # a model's first wave also pins its buffers, which only the first call may include
                run_wave()
            yield run_wave
