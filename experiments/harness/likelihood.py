"""The log-likelihoods of many continuations under several arms, with one read of the weights for each wave."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from kimi_k3.config import Config
from kimi_k3.edits import needs_lengths, require_clear_rows
from kimi_k3.errors import K3Error
from kimi_k3.experiments.harness.branches import Branch, Pair, grow
from kimi_k3.experiments.harness.cuts import SHORTEN
from kimi_k3.experiments.sweep.arms import Arm
from kimi_k3.experiments.sweep.sharing import Sharing, course_of, find_owners, layers_run
from kimi_k3.experiments.sweep.streams import saved_sites
from kimi_k3.experiments.sweep.waves import SHORT_CHUNK
from kimi_k3.mixers import State
from kimi_k3.offload.api.runtime import Runtime
from kimi_k3.offload.checkpoint.index import HEAD_ROWS
from kimi_k3.offload.generation.budget import require_positions
from kimi_k3.offload.generation.logprobs import Scorer
from kimi_k3.offload.generation.prompts import Prompt
from kimi_k3.offload.machine.compiling import copied
from kimi_k3.offload.machine.packing import MOST_MEMBERS, chunk_lengths
from kimi_k3.offload.memory import footprint
from kimi_k3.offload.memory.demand import Demand, pass_demand
from kimi_k3.offload.memory.fit import fit, require_fit
from kimi_k3.offload.memory.plan import Plan, plan_one_use
from kimi_k3.offload.memory.waves import waves
from kimi_k3.offload.runner import batch
from kimi_k3.offload.runner.batch import Chunk
from kimi_k3.offload.runner.demands import arrays_demand, changing_bytes
from kimi_k3.offload.runner.selection import edit_bytes
from kimi_k3.offload.runner.spec import RunSpec
from kimi_k3.offload.runner.states import ScratchStates
from kimi_k3.sites import Lengths


class TreeStates:
    """Wraps scratch states, so that a branch goes on from its parent's state. An arm's branches come depth first."""

    def __init__(self, config: Config, owners: dict[batch.Sequence, tuple[int, Branch]], pairs: Sequence[Pair]) -> None:
        self._owners, self._sequences = owners, {owner: sequence for sequence, owner in owners.items()}
        self._last_child = {branch.parent: branch for _, branch in owners.values()}
        reach = {
            branch: max(len(pairs[n].tokens) for n in branch.members) for branch in {b for _, b in owners.values()}
        }
        self._scratch = ScratchStates(config, {sequence: reach[branch] for sequence, (_, branch) in owners.items()})

    def take(self, chunk: Chunk, layer: int) -> State:
        (arm, branch), held = self._owners[chunk.sequence], self._scratch.unfinished
        if branch.parent is None or chunk.position > branch.start:
            return self._scratch.take(chunk, layer)
        parent = self._sequences[arm, branch.parent]
        return held.pop(parent) if self._last_child[branch.parent] is branch else copied(held[parent])

    def put(self, chunk: Chunk, layer: int, state: State) -> None:
        if chunk.stop < (branch := self._owners[chunk.sequence][1]).stop or branch in self._last_child:
            self._scratch.put(chunk, layer, state)


class Likelihoods:
    """`run` fills `logprobs`, and `greedy`: whether each token of a continuation was the model's best.

    Both are [arms, pairs]. Pairs that are not `pending` are left alone, and still shape the tree: no result depends on
    what was done before.
    """

    def __init__(self, runtime: Runtime, specs: Sequence[RunSpec], pairs: Sequence[Pair]) -> None:
        self._runtime, self._specs, self._pairs, self._rows = runtime, specs, pairs, runtime.settings.chunk_rows
        shape = len(specs), len(pairs)
        self.logprobs, self.greedy, self.pending = np.zeros(shape), np.ones(shape, bool), np.ones(shape, bool)
        self._courses = [course_of(Arm("", spec), runtime.config) for spec in specs]

    def run(self, after_wave: Callable[[list[int], list[int]], None] = lambda arms, pairs: None) -> None:
        runtime = self._runtime
        with runtime.turn():
            runtime.agree(self._specs, [Prompt(pair.tokens) for pair in self._pairs])
            runtime.runner.traffic.reset()
            for arms, plan, of_arms in self._rounds():
                lengths = [branch.stop - branch.start for wave, _ in of_arms for branch in wave]
                runtime.get_ready(self._specs[0], plan, plan, lengths, 0)
                runtime.runner.arrange(plan)  # which has room for as many chunks as fit, and so for every wave
                for wave, ending in of_arms:
                    self._run_wave(wave, arms, ending)
                    self.pending[np.ix_(arms, ending)] = False
                    after_wave(arms, ending)

    def outline(self) -> Iterator[tuple[list[int], dict[int, list[int]]]]:
        """For each wave that `run` would have: its branches' lengths, and the layers that each arm computes itself."""
        for arms, _, of_arms in self._rounds():
            layers = layers_run(find_owners({arm: self._courses[arm] for arm in arms}))
            yield from (([branch.stop - branch.start for branch in wave], layers) for wave, _ in of_arms)

    def _rounds(self) -> Iterator[tuple[list[int], Plan, list[tuple[list[Branch], list[int]]]]]:
        """As many arms run together as the longest path fits under. Yields those, their plan and their waves."""
        runtime = self._runtime
        by_length = any(needs_lengths(spec.edits.given) for spec in self._specs)
        step = math.lcm(*(spec.backend.cut_step for spec in self._specs))  # or a pair's bits would depend on the others
        branches = grow(self._pairs, lambda pair: by_length and pair.context, step)
        longest = max(branch.stop for branch in branches)
        require_positions(runtime.config, longest)

        def refuse(shortfall: str) -> K3Error:
            return K3Error(f"The longest request has {longest:,} tokens. {shortfall} {SHORTEN}")

        left = np.flatnonzero(self.pending.any(axis=1)).tolist()
        while left:
            arms, demand = self._few_enough(left, branches)
            plan = require_fit(demand, runtime.machine, plan_one_use, refuse)
            yield arms, plan, list(self._waves(branches, self.pending[arms].any(axis=0), demand))
            left = left[len(arms) :]

    def _rows_for(self, branches: Iterable[Branch]) -> int:
        """That they take under one arm."""
        lengths = (tokens for branch in branches for tokens in chunk_lengths(branch.stop - branch.start, self._rows))
        return self._runtime.machine.packing().rows_for(lengths)

    def _few_enough(self, arms: list[int], branches: list[Branch]) -> tuple[list[int], Demand]:
        """The arms are halved until they fit, or one is left."""
        demand = self._demand([self._specs[arm] for arm in arms], branches)
        if len(arms) == 1 or fit(demand, self._runtime.machine, plan_one_use):
            return arms, demand
        return self._few_enough(arms[: (len(arms) + 1) // 2], branches)

    def _demand(self, specs: list[RunSpec], branches: list[Branch]) -> Demand:
        """Of the whole tree, with at least its longest path in a pass."""
        runtime = self._runtime
        config, machine = runtime.config, runtime.machine
        paths = [list(leaf.lineage())[::-1] for leaf in branches if not leaf.children]
        capacity = footprint.capacity_for(max(branch.stop for branch in branches))
        alive = 1 + max(map(len, paths)) + min(MOST_MEMBERS, len(branches))  # a path's states, and a group's
        scored_rows = max(machine.group_rows, *(len(branch.members) for branch in branches))
        stages = pass_demand(runtime.index, machine, max(spec.top_k for spec in specs))
        row_bytes = stages.row_bytes + max(edit_bytes(config, spec) for spec in specs)
        return (
            runtime.standing
            + arrays_demand(specs)
            + Demand(
                host_bytes=runtime.engine.prefixes.nbytes,
                result_bytes=4 * 8 * scored_rows * min(HEAD_ROWS, config.vocabulary),
                state_bytes=alive * footprint.layer_state_bytes(config, capacity)
                + footprint.turn_bytes(config, capacity, len(branches)),
                workspace_bytes=stages.workspace_bytes + changing_bytes(runtime.index, specs, not runtime.spec.rounded),
                row_bytes=len(specs) * (row_bytes + footprint.CHUNK_OVERHEAD_BYTES // SHORT_CHUNK),
                rows=self._rows_for(branches),
                least_rows=max(map(self._rows_for, paths)),
            )
        )

    def _waves(self, branches: list[Branch], pending: Any, demand: Demand) -> Iterator[tuple[list[Branch], list[int]]]:
        """Each with the pairs that end in it. It has whole paths, so a branch may be computed in two waves."""
        paths: list[list[Branch]] = []  # from the root to each branch in which a pending pair ends
        endings: list[list[int]] = []
        for last in branches:
            if ending := [n for n in last.members if pending[n] and len(self._pairs[n].tokens) - 1 == last.stop]:
                paths.append(list(last.lineage())[::-1])
                endings.append(ending)

        def computed_for(numbers: range) -> list[Branch]:
            return list(dict.fromkeys(branch for number in numbers for branch in paths[number]))

        def demand_of(numbers: range) -> Demand:
            return demand + Demand(least_rows=self._rows_for(computed_for(numbers)))

        for wave in waves(range(len(paths)), demand_of, self._runtime.machine, plan_one_use):
            yield computed_for(wave.items), [pair for number in wave.items for pair in endings[number]]

    def _sequences(self, arm: int, wave: list[Branch]) -> dict[Branch, batch.Sequence]:
        """To an edit, the context is the prompt."""
        sequences: dict[Branch, batch.Sequence] = {}
        for branch in wave:
            context = self._pairs[branch.members[0]].context
            require_clear_rows(self._specs[arm].edits.given, [lengths := Lengths(context, context)])
            parent = sequences[branch.parent] if branch.parent else None
            sequences[branch] = batch.Sequence(self._specs[arm], lengths=lengths, continues=parent)
        return sequences

    def _run_wave(self, wave: list[Branch], arms: list[int], ending: list[int]) -> None:
        owners = {sequence: (arm, branch) for arm in arms for branch, sequence in self._sequences(arm, wave).items()}
        chunks, scorers, sites = {}, {}, frozenset(saved_sites(frozenset()) if arms[1:] else ())
        wanted_pairs, parents = frozenset(ending), {branch.parent for branch in wave}
        for sequence, (arm, branch) in owners.items():
            tokens = self._pairs[branch.members[0]].tokens[: branch.stop]
            for start in range(branch.start, branch.stop, self._rows):
                ids = tokens[start : start + self._rows]
                is_last = start + len(ids) == branch.stop and branch not in parents
                chunk = Chunk(sequence, start, ids, self._rows, len(ids), sites, is_last=is_last)
                chunks[chunk] = arm, (branch, start)
                if wanted := self._wanted(chunk, wanted_pairs.intersection(branch.members)):
                    members, places, targets = np.array(wanted).T
                    scorers[chunk] = arm, members, places, Scorer(targets, 1)
        courses = {arm: self._courses[arm] for arm in arms}
        sharing, states = Sharing(find_owners(courses), chunks), TreeStates(self._runtime.config, owners, self._pairs)
        with self._runtime.runner.run("Sweeping", sharing.running(0), states) as run:
            deque(sharing.layers(run), maxlen=0)
            for chunk, first_token, logits in run.logits():
                if chunk in scorers:
                    *_, places, scorer = scorers[chunk]
                    scorer.add(first_token, logits[places])
        self.logprobs[np.ix_(arms, ending)], self.greedy[np.ix_(arms, ending)] = 0, True
        for arm, members, _, scorer in scorers.values():
            for member, scored in zip(members, scorer.results(), strict=True):
                self.logprobs[arm, member] += scored.logprob
                self.greedy[arm, member] &= scored.best[0][0] == scored.token

    def _wanted(self, chunk: Chunk, pairs: Iterable[int]) -> list[tuple[int, int, int]]:
        """For each token of a continuation that the chunk predicts: its pair, the row that predicts it, and its id."""
        return [
            (n, position - chunk.position, self._pairs[n].tokens[position + 1])
            for n in sorted(pairs)
            for position in range(max(chunk.position, self._pairs[n].context - 1), chunk.stop)
        ]
