"""A smaller model that proposes draft tokens. It has a runner of its own, on the CPU."""

from dataclasses import replace

import numpy as np

from kimi_k3.errors import K3Error
from kimi_k3.offload.backends import PLAIN_JAX, choose_backend
from kimi_k3.offload.checkpoint.folder import Checkpoint
from kimi_k3.offload.checkpoint.places import ModelName
from kimi_k3.offload.generation.drafts import NGRAM
from kimi_k3.offload.generation.request import Sampling
from kimi_k3.offload.generation.rollback import Rollback
from kimi_k3.offload.installer.opening import open_checkpoint
from kimi_k3.offload.machine.devices import open_device
from kimi_k3.offload.machine.progress import Terminal
from kimi_k3.offload.machine.settings import Settings
from kimi_k3.offload.memory import footprint
from kimi_k3.offload.memory.demand import pass_demand, weights_demand
from kimi_k3.offload.memory.fit import needs_of, require_fit
from kimi_k3.offload.memory.machine import Machine
from kimi_k3.offload.runner.batch import Sequence, cut
from kimi_k3.offload.runner.runner import Runner
from kimi_k3.offload.runner.spec import released_spec
from kimi_k3.offload.runner.states import SequenceState

BUDGET_SHARE = 1 / 3  # the most of the memory that it takes, unless it needs more to run at all
ROWS_ONE_BY_ONE = 8  # when it is further behind than this, it catches up by reading a prompt


class DraftModel:
    def __init__(self, model: ModelName, target: Checkpoint, settings: Settings) -> None:
        try:
            checkpoint = open_checkpoint(model)
        except K3Error as error:
            raise K3Error(f"A draft is {NGRAM} or a model. {error}") from error
        config, ours, theirs = checkpoint.config, checkpoint.tokenizer, target.tokenizer
        if config.vocabulary != target.config.vocabulary or (ours and theirs and not ours.same_ranks(theirs)):
            raise K3Error(f"The draft model {checkpoint.folder} has another vocabulary than {target.folder}.")
        self.spec = released_spec(config, choose_backend("cpu") if settings.backend.is_tuned else PLAIN_JAX)
        index = checkpoint.index
        on_cpu = Settings((open_device("cpu", None)[0],), self.spec.backend, 0, 0, None, settings.read_ahead)
        on_cpu = on_cpu.in_common(index.fetch_bytes)
        machine = Machine.of(on_cpu)
        demand = weights_demand(index, machine) + pass_demand(index, machine, self.spec.top_k)
        share_bytes = int(BUDGET_SHARE * (settings.budget_bytes - settings.process_bytes))
        budget_bytes = max(share_bytes, needs_of(demand, machine).minimum_bytes)
        self.plan = require_fit(demand, replace(machine, budget_bytes=budget_bytes))
        self.runner = Runner(index, replace(on_cpu, budget_bytes=budget_bytes), self.spec.rounded, Terminal(quiet=True))

    def __call__(self, sampling: Sampling) -> "ModelProposer":
        return ModelProposer(self, sampling)

    def state_bytes(self, capacity: int) -> int:
        config = self.runner.config
        return footprint.state_bytes(config, capacity) + footprint.rollback_bytes(config, ROWS_ONE_BY_ONE)


class ModelProposer:
    free = False

    def __init__(self, model: DraftModel, sampling: Sampling) -> None:
        self._runner, self._sampling, self._sequence = model.runner, sampling, Sequence(model.spec)
        self._runner.arrange(model.plan)
        with self._runner.working():
            self._state = SequenceState.empty(self._runner.config, footprint.capacity_for(1), model.spec.dtype)
        self._position = self._start = self._streak = 0
        self._proposed: list[int] = []  # for the positions from `_start` on

    def streak(self, tokens: list[int]) -> int | None:
        """This also takes the wrong proposals back out of its state."""
        if self._proposed:
            came = tokens[self._start :][: len(self._proposed)]
            right = next((n for n, token in enumerate(came) if token != self._proposed[n]), len(came))
            self._streak, self._proposed = (self._streak + right) * (right == len(came)), []
            if (length := min(self._start + right, len(tokens) - 1)) < self._position:
                self._position = length
                with self._runner.working():
                    self._rollback.rewind(length)
            del self._rollback
        return self._streak if len(tokens) < self._runner.config.max_positions else None

    def propose(self, tokens: list[int], count: int) -> list[int]:
        with self._runner.working():
            self._state.grow(footprint.capacity_for(len(tokens) + count))
        self._start, ids = len(tokens), tokens[self._position :]
        self._rollback: Rollback = Rollback(self._state, self._start, self._sequence.spec.backend)
        for _ in range(count):
            ids = [self._next_token(ids)]
            self._proposed += ids
        return list(self._proposed)

    def _next_token(self, ids: list[int]) -> int:
        """Its plan has room for one chunk in a pass."""
        runner, stop = self._runner, self._position + len(ids)
        rows = 1 if len(ids) <= ROWS_ONE_BY_ONE else runner.settings.chunk_rows
        for chunk in cut(self._sequence, np.array(ids, np.int32), self._position, rows, stop - 1):
            with runner.run("Drafting", [chunk], self._rollback, again=chunk.stop < stop) as run:
                slices = [logits[0] for _, _, logits in run.logits()]
        self._position = stop
        return self._sampling.choose(np.concatenate(slices), stop, runner.settings)
