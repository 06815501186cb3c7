"""The log-likelihoods of many continuations, from one sweep over the weights for each wave of them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from kimi_k3.config import Config
from kimi_k3.experiments.harness.branches import Branch, Pair, grow
from kimi_k3.model import LayerState
from kimi_k3.offload.api.runtime import Runtime
from kimi_k3.offload.checkpoint.index import HEAD_ROWS
from kimi_k3.offload.generation.budget import require_positions
from kimi_k3.offload.generation.logprobs import Scorer
from kimi_k3.offload.generation.prompts import Prompt
from kimi_k3.offload.memory import footprint
from kimi_k3.offload.memory.plan import Plan, plan_one_use
from kimi_k3.offload.memory.planner import Workload
from kimi_k3.offload.runner import batch, stages
from kimi_k3.offload.runner.batch import Chunk
from kimi_k3.offload.runner.spec import RunSpec
from kimi_k3.offload.runner.states import ScratchStates

SHORT = 4  # a short branch's chunk has this many times fewer rows; the plan counts chunks of that size


class TreeStates:
    """Wraps scratch states, so that a branch goes on from its parent's state. Branches must come depth first."""

    def __init__(self, config: Config, branches: dict[batch.Sequence, Branch], pairs: Sequence[Pair]) -> None:
        self._branches, self._sequences = branches, {branch: sequence for sequence, branch in branches.items()}
        self._last_child = {branch.parent: branch for branch in branches.values()}
        reach = {s: max(len(pairs[n].tokens) for n in branch.members) for s, branch in branches.items()}
        self._scratch = ScratchStates(config, reach)

    def take(self, chunk: Chunk, layer: int) -> LayerState:
        branch, held = self._branches[chunk.sequence], self._scratch.unfinished
        if branch.parent is None or chunk.position > branch.start:
            return self._scratch.take(chunk, layer)
        parent = self._sequences[branch.parent]
        return held.pop(parent) if self._last_child[branch.parent] is branch else stages.copy(held[parent])

    def put(self, chunk: Chunk, layer: int, state: LayerState) -> None:
        if chunk.stop < (branch := self._branches[chunk.sequence]).stop or branch in self._last_child:
            self._scratch.put(chunk, layer, state)


class Likelihoods:
    """`run` fills `logprobs`, and `greedy`: whether each token of a continuation was the model's best."""

    def __init__(self, runtime: Runtime, spec: RunSpec, pairs: Sequence[Pair]) -> None:
        self._runtime, self._spec, self._pairs, self._rows = runtime, spec, pairs, runtime.settings.chunk_rows
        self.logprobs, self.greedy = np.zeros(len(pairs)), np.ones(len(pairs), bool)
        self._scored: set[Branch] = set()

    def run(self) -> None:
        runtime, branches = self._runtime, grow(self._pairs)
        require_positions(runtime.config, max(branch.stop for branch in branches))
        with runtime.turn(reserved_bytes=runtime.engine.prefixes.nbytes):
            runtime.agree(self._spec, [Prompt(pair.tokens) for pair in self._pairs])
            plan = self._plan(branches)
            runtime.get_ready(self._spec, plan, plan, [branch.stop - branch.start for branch in branches], 0)
            runtime.runner.traffic.reset()
            runtime.runner.arrange(plan)
            for wave in self._waves(branches, plan.chunks_per_pass):
                self._run_wave(wave)

    def _size(self, branch: Branch) -> int:
        length = branch.stop - branch.start
        return 1 if length <= self._rows // SHORT else SHORT * -(-length // self._rows)

    def _plan(self, branches: list[Branch]) -> Plan:
        planner, config = self._runtime.planner, self._runtime.config
        paths = [list(map(self._size, leaf.lineage())) for leaf in branches if not leaf.children]
        state = max(footprint.layer_state_bytes(config, footprint.capacity_for(max(b.stop for b in branches))))
        reducing = 4 * 8 * max(self._rows, *(len(b.members) for b in branches)) * min(HEAD_ROWS, config.vocabulary)
        held, chunks = (1 + max(map(len, paths))) * state, sum(map(self._size, branches))
        needs = planner.needs(Workload((), chunks, self._rows, self._spec.top_k, reducing, held))
        chunk_bytes = needs.chunk_bytes // SHORT + footprint.CHUNK_OVERHEAD_BYTES
        return planner.spend(replace(needs, chunk_bytes=chunk_bytes, least_chunks=max(map(sum, paths))), plan_one_use)

    def _waves(self, branches: list[Branch], most: int) -> Iterator[list[Branch]]:
        """A wave has whole paths, so a branch that two waves need is computed in both."""
        wave, size = dict[Branch, None](), 0
        for leaf in (branch for branch in branches if not branch.children):
            path = list(leaf.lineage())[::-1]
            if size + sum(self._size(branch) for branch in path if branch not in wave) > most:
                yield list(wave)
                wave, size = {}, 0
            size += sum(self._size(branch) for branch in path if branch not in wave)
            wave |= dict.fromkeys(path)
        yield list(wave)

    def _run_wave(self, wave: list[Branch]) -> None:
        branches, chunks, scorers = {batch.Sequence(self._spec): branch for branch in wave}, [], {}
        for sequence, branch in branches.items():
            tokens = self._pairs[branch.members[0]].tokens[: branch.stop]
            rows = self._rows // SHORT if self._size(branch) == 1 else self._rows
            for start in range(branch.start, branch.stop, rows):
                chunks.append(chunk := Chunk(sequence, start, ids := tokens[start : start + rows], rows, len(ids)))
                if branch not in self._scored and (wanted := self._wanted(chunk, branch)):
                    members, places, targets = np.array(wanted).T
                    scorers[chunk] = members, places, Scorer(targets, 1)
        self._scored.update(wave)
        with self._runtime.runner.run(
            "Sweeping", chunks, TreeStates(self._runtime.config, branches, self._pairs)
        ) as run:
            for chunk, first_token, logits in run.logits():
                if chunk in scorers:
                    _, places, scorer = scorers[chunk]
                    scorer.add(first_token, np.asarray(logits)[places])
        for members, _, scorer in scorers.values():
            for member, scored in zip(members, scorer.results(), strict=True):
                self.logprobs[member] += scored.logprob
                self.greedy[member] &= scored.best[0][0] == scored.token

    def _wanted(self, chunk: Chunk, branch: Branch) -> list[tuple[int, int, int]]:
        """For each token of a continuation that the chunk predicts: its pair, the row that predicts it, and its id."""
        return [
            (n, position - chunk.position, self._pairs[n].tokens[position + 1])
            for n in branch.members
            for position in range(max(chunk.position, self._pairs[n].context - 1), chunk.stop)
        ]
