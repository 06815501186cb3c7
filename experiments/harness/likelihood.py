"""The log-likelihoods of many continuations, from one sweep over the weights for each wave of them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from jaxtyping import Array, Float
from numpy.typing import NDArray

from kimi_k3.experiments.harness.branches import Branch, Pair, grow
from kimi_k3.experiments.sweep.sweep import CHUNK_OVERHEAD_BYTES
from kimi_k3.offload.api.model import Model
from kimi_k3.offload.checkpoint.index import HEAD_ROWS
from kimi_k3.offload.generation.budget import require_positions
from kimi_k3.offload.generation.logprobs import Scorer
from kimi_k3.offload.generation.prompts import Prompt
from kimi_k3.offload.memory import footprint
from kimi_k3.offload.memory.plan import Plan, plan_one_use
from kimi_k3.offload.memory.planner import Workload
from kimi_k3.offload.memory.tiers import plan_tiers
from kimi_k3.offload.paging.forms import Form
from kimi_k3.offload.runner import batch
from kimi_k3.offload.runner.batch import Chunk, Feed, capacity_for
from kimi_k3.offload.runner.observer import Observer
from kimi_k3.offload.runner.spec import NUMERICS
from kimi_k3.router import Policy, TopK

SHORT = 4  # a short branch's chunk has this many times fewer rows; the plan counts chunks of that size


class Likelihoods(Observer):
    """`run` fills `logprobs`, and `greedy`: whether each token of a continuation was the model's best."""

    def __init__(self, model: Model, pairs: Sequence[Pair], policy: Policy | None = None) -> None:
        self._model, self._pairs, self._policy = model, pairs, policy or TopK(model.variant.top_k)
        self._rows = model.scheduler.settings.chunk_rows
        self.logprobs, self.greedy = np.zeros(len(pairs)), np.ones(len(pairs), bool)
        self._scorers: dict[Chunk, tuple[NDArray[np.intp], NDArray[np.intp], Scorer]] = {}
        self._scored: set[Branch] = set()

    def run(self) -> None:
        model, scheduler, branches = self._model, self._model.scheduler, grow(self._pairs)
        require_positions(model.config, max(branch.stop for branch in branches))
        with model.turn():
            model.agree(model.variant, [Prompt(pair.tokens) for pair in self._pairs])
            plan = self._plan(branches)
            model.get_ready(model.variant, plan, plan, [range(branch.start, branch.stop) for branch in branches], 0)
            scheduler.reset_traffic()
            scheduler.arrange(plan)
            scheduler.observers.append(self)
            try:
                for wave in self._waves(branches, plan.chunks_per_pass):
                    scheduler.run_chunks(self._chunks(wave))
                    self._collect()
            finally:
                scheduler.observers.remove(self)

    def on_logits(self, chunk: Chunk, first_token: int, logits: Float[Array, "rows tokens"]) -> None:
        if chunk in self._scorers:
            _, rows, scorer = self._scorers[chunk]
            scorer.add(first_token, np.asarray(logits)[rows])

    def _size(self, branch: Branch) -> int:
        length = branch.stop - branch.start
        return 1 if length <= self._rows // SHORT else SHORT * -(-length // self._rows)

    def _plan(self, branches: list[Branch]) -> Plan:
        scheduler, config = self._model.scheduler, self._model.config
        paths = [list(map(self._size, leaf.lineage())) for leaf in branches if not leaf.children]
        state = max(footprint.layer_state_bytes(config, capacity_for(max(branch.stop for branch in branches))))
        reducing = 4 * 8 * max(self._rows, *(len(b.members) for b in branches)) * min(HEAD_ROWS, config.vocabulary)
        work = Workload((), sum(map(self._size, branches)), self._rows, self._model.variant.top_k, reducing)
        needs = scheduler.needs(replace(work, held_bytes=(1 + max(map(len, paths))) * state))
        needs = replace(
            needs, chunk_bytes=needs.chunk_bytes // SHORT + CHUNK_OVERHEAD_BYTES, least_chunks=max(map(sum, paths))
        )
        return plan_tiers(needs, scheduler.settings, plan_one_use)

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

    def _chunks(self, wave: list[Branch]) -> list[Chunk]:
        config, variant, chunks = self._model.config, self._model.variant, []
        sequences: dict[Branch | None, batch.Sequence] = {}
        for branch in wave:
            parent, tokens = sequences.get(branch.parent), self._pairs[branch.members[0]].tokens
            sequences[branch] = sequence = batch.Sequence(
                NUMERICS[variant.numerics], self._policy, [None] * config.layers, Form(variant.kernels), transient=True
            )
            sequence.parent, sequence.reach = parent, max(len(self._pairs[n].tokens) for n in branch.members)
            if parent:
                parent.heir = sequence
            feed = Feed(sequence, tokens[branch.start : branch.stop], None)
            rows = self._rows // SHORT if self._size(branch) == 1 else self._rows
            for start in range(0, len(feed.ids), rows):
                chunks.append(chunk := Chunk(feed, start, branch.start + start, rows, min(rows, len(feed.ids) - start)))
                if branch not in self._scored:
                    self._watch(chunk, branch)
            self._scored.add(branch)
        return chunks

    def _watch(self, chunk: Chunk, branch: Branch) -> None:
        """Note which pairs have a token of their continuation predicted by which rows."""
        wanted = [
            (n, position - chunk.position, self._pairs[n].tokens[position + 1])
            for n in branch.members
            for position in range(max(chunk.position, self._pairs[n].context - 1), chunk.stop)
        ]
        if wanted:
            members, rows, targets = np.array(wanted).T
            self._scorers[chunk] = members, rows, Scorer(targets, 1)

    def _collect(self) -> None:
        for members, _, scorer in self._scorers.values():
            for member, scored in zip(members, scorer.results(), strict=True):
                self.logprobs[member] += scored.logprob
                self.greedy[member] &= scored.best[0][0] == scored.token
        self._scorers = {}
