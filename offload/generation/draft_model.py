"""A smaller model as the guesser of drafts. It has a scheduler of its own, on the CPU."""

from dataclasses import replace

import numpy as np

from kimi_k3.errors import K3Error
from kimi_k3.kernels import PLAIN, choose_kernels
from kimi_k3.offload.api.settings import Settings
from kimi_k3.offload.checkpoint.folder import Checkpoint, open_checkpoint
from kimi_k3.offload.checkpoint.index import WeightIndex
from kimi_k3.offload.checkpoint.places import ModelName
from kimi_k3.offload.generation.drafts import NGRAM
from kimi_k3.offload.generation.request import Sampling
from kimi_k3.offload.generation.rollback import Tape
from kimi_k3.offload.machine.devices import open_device
from kimi_k3.offload.memory import footprint
from kimi_k3.offload.memory.planner import Workload
from kimi_k3.offload.runner.batch import Feed, capacity_for
from kimi_k3.offload.runner.scheduler import Scheduler
from kimi_k3.router import TopK

BUDGET_SHARE = 1 / 3  # the most that it takes of the memory, if it can do with that
ROWS_ONE_BY_ONE = 8  # more tokens than this are caught up with as a prompt


class DraftModel:
    def __init__(self, model: ModelName, target: Checkpoint, settings: Settings) -> None:
        try:
            checkpoint = open_checkpoint(model)
        except K3Error as error:
            raise K3Error(f"A draft is {NGRAM} or a model. {error}") from error
        self.config = config = checkpoint.config
        ours, theirs = checkpoint.tokenizer, target.tokenizer
        if config.vocabulary != target.config.vocabulary or (ours and theirs and not ours.same_ranks(theirs)):
            raise K3Error(f"The draft model {checkpoint.folder} has another vocabulary than {target.folder}.")
        (index := WeightIndex(config, checkpoint.tensors)).check()
        kernels = PLAIN if settings.kernels == PLAIN else choose_kernels("cpu")
        own = Settings(open_device("cpu", None)[0], kernels, settings.budget_bytes, 0, None, settings.read_ahead)
        self.scheduler = Scheduler(index, own)
        work = Workload((), 1, own.chunk_rows, config.moe.top_k, 0)
        least = self.scheduler.needs(work).minimum_bytes
        share = int(BUDGET_SHARE * (settings.budget_bytes - settings.process_bytes))
        self.scheduler.settings = replace(self.scheduler.settings, budget_bytes=max(least, share))
        self.plan = self.scheduler.plan(work)

    def __call__(self, sampling: Sampling) -> "ModelGuesser":
        return ModelGuesser(self, sampling)

    def state_bytes(self, capacity: int) -> int:
        return footprint.state_bytes(self.config, capacity) + footprint.tape_bytes(self.config, ROWS_ONE_BY_ONE)


class ModelGuesser:
    free = False

    def __init__(self, model: DraftModel, sampling: Sampling) -> None:
        self._scheduler, self._sampling = model.scheduler, sampling
        self._scheduler.arrange(model.plan)
        self._sequence = self._scheduler.new_sequence(capacity_for(1), np.dtype(np.float32), TopK())
        self._logits = np.empty((1, model.config.vocabulary), np.float32)
        self._start = self._streak = 0
        self._guesses: list[int] = []  # for the positions from `_start` on

    def streak(self, tokens: list[int]) -> int | None:
        """Also takes back the wrong guesses that its state has seen."""
        if self._guesses:
            came = tokens[self._start :][: len(self._guesses)]
            right = next((n for n, token in enumerate(came) if token != self._guesses[n]), len(came))
            self._streak, self._guesses = (self._streak + right) * (right == len(came)), []
            self._scheduler.rewind(self._sequence, min(self._start + right, self._sequence.length, len(tokens) - 1))
        return self._streak if len(tokens) < self._scheduler.config.max_positions else None

    def guess(self, tokens: list[int], count: int) -> list[int]:
        scheduler, sequence = self._scheduler, self._sequence
        scheduler.grow(sequence, capacity_for(len(tokens) + count))
        self._start, sequence.tape, ids = len(tokens), Tape(len(tokens)), tokens[sequence.length :]
        for _ in range(count):
            scheduler.run([Feed(sequence, np.array(ids, np.int32), self._logits, len(ids) <= ROWS_ONE_BY_ONE)])
            ids = [self._sampling.choose(self._logits[0], sequence.length, scheduler.settings.device)]
            self._guesses += ids
        return list(self._guesses)
