"""What stands behind an open `Model`: its checkpoint, runner and engine, and the steps that come before every call."""

import contextlib
import math
import threading
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

import jax
import numpy as np

from kimi_k3.edit_lists import Edits, for_each_prompt, listed
from kimi_k3.errors import K3Error
from kimi_k3.offload.checkpoint.folder import Checkpoint
from kimi_k3.offload.checkpoint.identity import require_made_for
from kimi_k3.offload.checkpoint.index import WeightIndex
from kimi_k3.offload.checkpoint.reach import require_edits_within
from kimi_k3.offload.checkpoint.rounded import RoundedCopy, can_round
from kimi_k3.offload.disk.saves import LIBRARY_BYTES
from kimi_k3.offload.generation.budget import Budget
from kimi_k3.offload.generation.draft_model import DraftModel
from kimi_k3.offload.generation.drafts import Drafter
from kimi_k3.offload.generation.engine import Engine
from kimi_k3.offload.generation.openings import with_openings
from kimi_k3.offload.generation.promises import grammar_bytes
from kimi_k3.offload.generation.prompts import Prompt
from kimi_k3.offload.generation.request import Request
from kimi_k3.offload.generation.stats import Stats, Timing
from kimi_k3.offload.machine.progress import Terminal
from kimi_k3.offload.machine.settings import Settings
from kimi_k3.offload.memory.claims import Bytes, Claim, claimed, largest, planned_by
from kimi_k3.offload.memory.demand import NO_DEMAND, Demand, weights_demand
from kimi_k3.offload.memory.machine import Machine
from kimi_k3.offload.memory.plan import Plan
from kimi_k3.offload.runner.demands import arrays_demand, changing_bytes, policy_bytes
from kimi_k3.offload.runner.runner import Runner
from kimi_k3.offload.runner.spec import RunSpec, Variant
from kimi_k3.replay import Replay
from kimi_k3.router import Policy
from kimi_k3.sites import Lengths
from kimi_k3.symbolic.inputs import Inputs
from kimi_k3.weight_edits import LowRank

MAX_TOKENS = 64
FORECAST_STEPS = 4096  # by then a streaming install may have fetched nearly every expert
CLOSED = "This model is closed. Load it again."


class Runtime:
    def __init__(
        self,
        checkpoint: Checkpoint,
        settings: Settings,
        spec: RunSpec,
        terminal: Terminal,
        drafter: Drafter | None = None,
        draft_tokens: int = 0,
        prefix_limit: int | None = None,
    ) -> None:
        self.checkpoint = checkpoint
        self.config = checkpoint.config
        self.settings = settings
        self.spec = spec
        self.terminal = terminal
        index = checkpoint.index
        needs_copy = spec.rounded and can_round(index)
        self.rounded_copy = RoundedCopy(index, checkpoint.folder, spec.backbone) if needs_copy else None  # until built
        self.index = index
        if self.rounded_copy:
            self.index = WeightIndex(self.config, self.rounded_copy.source, index.first_layers)
        self.runner = Runner(self.index, settings, spec.rounded, terminal)
        budget = _first_budget(self.index, Machine.of(settings), drafter)
        self._own_demand = arrays_demand([spec]) + Demand(workspace_bytes=changing_bytes(self.index, [spec], False))
        budget = replace(budget, standing=budget.standing + self._own_demand)
        self.engine = Engine(self.runner, budget, drafter, draft_tokens, prefix_limit)
        self._lock = threading.RLock()
        self._busy = self._closed = self._announced = False
        self._has_grammars = self._has_tensorstore = False
        self._claim = Claim()
        with self.turn():
            reading, decoding = map(self.engine.budget.fit, self.engine.workloads([self._short_request()]))
            if reading and decoding:  # too small a budget is refused by a call, for its own input
                self._claim.planned = planned_by(decoding, settings.process_bytes)

    @property
    def machine(self) -> Machine:
        """With what the other open models had planned when the latest turn began."""
        return self.engine.budget.machine

    @property
    def standing(self) -> Demand:
        """Of the weights and all else that the model holds. Work adds its own demand to this one."""
        return self.engine.budget.standing

    def make_room_for(self, demand: Demand) -> None:
        """In every later plan. Not while requests run: what lasts only for them is given to `run`."""
        self.engine.budget = replace(self.engine.budget, standing=self.standing + demand)

    def make_room_for_grammars(self) -> None:
        if not self._has_grammars:
            self.make_room_for(Demand(host_bytes=grammar_bytes(self.config)))
        self._has_grammars = True

    def make_room_for_tensorstore(self) -> None:
        """It is about to be used, so the weights give way at once."""
        if not self._has_tensorstore:
            self.make_room_for(Demand(host_bytes=LIBRARY_BYTES))
        self._has_tensorstore = True
        self.runner.weights.release()

    def variant(self, spec: RunSpec) -> Variant:
        return spec.variant(self.config, self.settings.platform)

    def variants(self, specs: Sequence[RunSpec]) -> list[Variant]:
        by_spec = {key: self.variant(spec) for key, spec in {id(spec): spec for spec in specs}.items()}
        return [by_spec[id(spec)] for spec in specs]

    def demand_of(self, specs: Sequence[RunSpec]) -> Demand:
        """What their edits ask for, beyond the model's own."""
        of_arrays, own = arrays_demand(specs), self._own_demand
        return Demand(
            host_bytes=max(0, of_arrays.host_bytes - own.host_bytes),
            state_bytes=max(0, of_arrays.state_bytes - own.state_bytes),
        )

    @property
    def adapter(self) -> list[LowRank]:
        """The low-rank edits that the model was loaded with."""
        return [edit for edit in self.spec.weights.given if isinstance(edit, LowRank)]

    def spec_for(
        self, numerics: str | None, top_k: int | None, policy: Policy | str | None, edits: Edits, files: bool = True
    ) -> RunSpec:
        """For one call. Its routing takes the place of the model's, and its edits follow the model's."""
        return self._with_edits(
            self._routed(numerics, top_k, policy, files), listed(edits), policy is None and top_k is None
        )

    def specs_for(
        self, prompts: int, numerics: str | None, top_k: int | None, policy: Policy | str | None, edits: Any
    ) -> list[RunSpec]:
        """One for each of a call's prompts, which may have edits of their own."""
        given = listed(edits)
        if (each := for_each_prompt(given, prompts)) is None:
            return [self.spec_for(numerics, top_k, policy, given)] * prompts
        routed = replace(self._routed(numerics, top_k, policy, files=True), edits_vary=True)
        distinct = {tuple(map(id, own)): own for own in each}
        specs = {key: self._with_edits(routed, own, policy is None and top_k is None) for key, own in distinct.items()}
        return [specs[tuple(map(id, own))] for own in each]

    def require_suited(self, spec: RunSpec, lengths: list[Lengths]) -> None:
        spec.require_suited(len(self.index.moe_layers), lengths, inherited=len(self.spec.edits.given))

    def _routed(self, numerics: str | None, top_k: int | None, policy: Policy | str | None, files: bool) -> RunSpec:
        spec = self.spec.changed(self.config, numerics).with_routing(self.config, top_k, policy, files)
        require_made_for(self.checkpoint, spec.masks)
        return spec

    def _with_edits(self, spec: RunSpec, edits: list[Any], may_route: bool) -> RunSpec:
        """A `Replay` may stand among them, so that each prompt can have its own."""
        replays = [edit for edit in edits if isinstance(edit, Replay)]
        if replays[1:]:
            raise K3Error("A prompt can have one Replay. For one each, give a list for each: edits=[[one], [other]].")
        if replays and not may_route:
            raise K3Error("The routing is given twice: by a Replay among the edits, and beside it. Leave one out.")
        spec = spec.with_policy(self.config, replays[0]) if replays else spec
        with jax.default_device(self.settings.device):
            others = [edit for edit in edits if not isinstance(edit, Replay)]
            spec = spec.with_edits(self.config, others, self.settings.chunk_rows)
        require_edits_within(self.index, spec.edits.given, spec.weights)
        return spec

    def outlook(self) -> tuple[Plan, Plan]:
        """The plans for reading a short prompt and for continuing it."""
        return self.engine.outlook([self._short_request()])

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Have the model alone. Calls from several threads run one after another."""
        with self._lock:
            self._require_idle()
            if self._closed:
                raise K3Error(CLOSED)
            planned, _ = claimed(besides=self._claim)
            other_models = largest(*map(Bytes._make, self.settings.hosts.tell(planned)))
            self.engine.budget = replace(self.engine.budget, machine=replace(self.machine, other_models=other_models))
            self._busy = True
            try:
                yield
            finally:
                self._busy = False
                host_bytes, gpu_bytes = self.runner.weights.held_bytes
                self._claim.held = Bytes(host_bytes + self.engine.prefixes.nbytes, gpu_bytes)
                self._claim.planned = largest(self._claim.planned, self._claim.held)

    def run(self, requests: list[Request], beside: Demand = NO_DEMAND) -> Stats:
        """Run requests to their end, or to the first failure, which is raised. The plans leave room for `beside`."""
        with self.submitted(requests, beside) as step:
            while self.engine.busy:
                step()
            return self.engine.timing.stats(self.runner.traffic)

    @contextlib.contextmanager
    def submitted(self, requests: list[Request], beside: Demand = NO_DEMAND) -> Iterator[Any]:
        """Check the requests and queue them. Yields a function that runs one pass, and raises a request's failure."""

        def step() -> None:
            self.engine.step()
            if error := next((request.error for request in requests if request.error), None):
                raise error

        by_spec: dict[int, list[Request]] = {}
        for request in requests:
            by_spec.setdefault(id(request.spec), []).append(request)
        specs = [alike[0].spec for alike in by_spec.values()]
        for spec, alike in zip(specs, by_spec.values(), strict=True):
            sequences = [Lengths(len(request.prompt.ids), request.most_positions) for request in alike]
            self.require_suited(spec, sequences)
            inputs = Inputs([request.prompt.ids for request in alike], {lengths.total for lengths in sequences})
            spec.require_per_token(self.config, inputs)
        of_call = beside + self.demand_of(specs) + self._demand_of_requests(requests, specs, beside)
        with self.turn(), self._with_room_for(of_call):
            options = [
                (r.sampling, sorted(r.stop_ids), r.logprobs, r.reuse, r.recorder.nbytes if r.recorder else None)
                for r in requests
            ]
            prompts, most = [request.prompt for request in requests], [request.max_tokens for request in requests]
            self.agree(specs, prompts, max_tokens=most, options=options)
            for request in requests:
                self.engine.budget.check(request)
            lengths = [len(prompt.ids) for prompt in prompts]
            self.get_ready(requests[0].spec, *self.engine.outlook(requests), lengths, max(0, max(most) - 1))
            self.runner.traffic.reset()
            self.engine.timing = Timing()
            self.engine.waiting += with_openings(requests, self.settings.chunk_rows)
            try:
                yield step
            finally:
                self.engine.clear()

    def agree(self, specs: Sequence[RunSpec], prompts: list[Prompt], **options: Any) -> None:
        """Refuse a call that the other processes did not make too."""

        def facts() -> dict[str, Any]:
            state = [prefix.key for prefix in self.engine.prefixes.kept]
            keys = {"prompts": [prompt.key() for prompt in prompts], "state": state}
            first, *others = self.variants(specs)
            return asdict(first) | keys | options | {"the other prompts' edits": [other.digest for other in others]}

        self.settings.hosts.agree(facts)

    def get_ready(self, spec: RunSpec, first: Plan, later: Plan, lengths: list[int], steps: int) -> None:
        """Say what will happen, and build the rounded copy. Call this once nothing is left to refuse."""
        for file in self.checkpoint.files:
            file.require_unchanged()
        self.runner.programs.make_room(spec.programs)  # now, or the first pass would drop what the call has compiled
        if not self._announced:
            self.terminal.say(f"Variant: {self.variant(spec)}\n{later if steps else first}")
        self._announced = True
        self._claim.planned = largest(*(planned_by(plan, self.settings.process_bytes) for plan in (first, later)))
        passes = math.ceil(first.needs.rows / first.rows_per_pass)
        reading, decoding = math.ceil(spec.top_k * sum(lengths) / passes), spec.top_k * len(lengths)
        choices = [reading] * passes + [decoding] * min(steps, FORECAST_STEPS)
        self.checkpoint.warn_of_fetches(self.settings.hosts, choices)
        if self.rounded_copy:
            self.rounded_copy.build(self.terminal)
            self.rounded_copy = None

    def reopened(self, spec: RunSpec) -> "Runtime":
        """Close this one, and open the same checkpoint within the same budget with another spec's backbone."""
        self.close()
        return Runtime(self.checkpoint, self.settings, spec, self.terminal)

    def close(self) -> None:
        with self._lock:
            self._require_idle()
            self._closed, self._claim.planned, self._claim.held = True, Bytes(), Bytes()
            self.engine.prefixes.hold([])
            if isinstance(self.engine.drafter, DraftModel):
                self.engine.drafter.runner.close()
            self.runner.close()

    def _demand_of_requests(self, requests: list[Request], specs: list[RunSpec], beside: Demand) -> Demand:
        """Of their results, their policies' states, and the weights that they change."""
        of_policies = {id(spec): policy_bytes(self.index, spec) for spec in specs}
        counted_bytes = self._own_demand.workspace_bytes + beside.workspace_bytes
        return Demand(
            host_bytes=sum(request.recorder.nbytes for request in requests if request.recorder),
            state_bytes=(2 + self.engine.draft_tokens) * sum(of_policies[id(request.spec)] for request in requests),
            workspace_bytes=max(0, changing_bytes(self.index, specs, with_packing=False) - counted_bytes),
        )

    @contextlib.contextmanager
    def _with_room_for(self, demand: Demand) -> Iterator[None]:
        before = self.engine.budget
        self.make_room_for(demand)
        try:
            yield
        finally:
            self.engine.budget = before

    def _short_request(self) -> Request:
        return Request(Prompt(np.zeros(1, np.int32)), self.spec, MAX_TOKENS)

    def _require_idle(self) -> None:
        if self._busy:
            raise K3Error("A model cannot be called or closed from one of its own callbacks.")


def _first_budget(index: WeightIndex, machine: Machine, drafter: Drafter | None) -> Budget:
    standing = weights_demand(index, machine)
    if not isinstance(drafter, DraftModel):
        return Budget(index, machine, standing, None)
    return Budget(index, machine, standing + Demand(host_bytes=drafter.plan.total_bytes), drafter)
