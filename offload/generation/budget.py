"""What the running requests need of the memory, and so how many may run, draft, and add to the prefix cache."""

import bisect
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from operator import itemgetter

from kimi_k3.config import Config
from kimi_k3.errors import K3Error, TooLong
from kimi_k3.images import PlacedImage
from kimi_k3.offload.checkpoint.index import HEAD_ROWS, WeightIndex
from kimi_k3.offload.disk.sizes import format_size
from kimi_k3.offload.generation.draft_model import DraftModel
from kimi_k3.offload.generation.recorders import PromptScorer, Recorder
from kimi_k3.offload.generation.request import Request
from kimi_k3.offload.generation.running import RunningRequest
from kimi_k3.offload.memory import footprint
from kimi_k3.offload.memory.demand import Demand, pass_demand
from kimi_k3.offload.memory.fit import Refuse, fit, require_fit
from kimi_k3.offload.memory.machine import Machine
from kimi_k3.offload.memory.plan import CHOICES_FOR_ALL, Plan
from kimi_k3.offload.runner.selection import edit_bytes

ROWS_FOR_A_COPY = 24  # that a GPU takes as long to attend as its link takes for an expert
SCORED_BYTES = 200  # of a token with its log-probability, as Python objects
TOKEN_BYTES = 150  # of a position, in lists, keys and the index of n-grams


@dataclass(frozen=True)
class Workload:
    """The sizes of a batch. They are cheap to find, so each step compares them to see whether its plan still holds."""

    capacities: tuple[int, ...]  # of each sequence; 0 for one that needs no state
    rows: int  # of the prompts that are still to be read, as they are packed. 0 in decoding
    top_k: int
    result_bytes: int = 0  # in host memory
    held_bytes: int = 0  # on the device, beside the sequences' state
    decoding_rows: int = 1
    row_bytes: int = 0  # that captures add to each row


@dataclass(frozen=True)
class Budget:
    index: WeightIndex
    machine: Machine
    standing: Demand  # of the weights, and of whatever else the process holds while the requests run
    draft_model: DraftModel | None

    @property
    def _config(self) -> Config:
        return self.index.config

    def demand(self, work: Workload) -> Demand:
        states = sum(footprint.state_bytes(self.index.shortened, capacity) for capacity in work.capacities if capacity)
        experts = self._config.moe.experts
        chooses_all = work.rows * work.top_k >= CHOICES_FOR_ALL * experts
        of_batch = Demand(
            state_bytes=states + work.held_bytes,
            result_bytes=work.result_bytes,
            row_bytes=work.row_bytes,
            rows=work.rows,
            early_copies=min(experts, work.rows // ROWS_FOR_A_COPY) if chooses_all else 0,
            wants_spare_slot=work.decoding_rows > 1,  # or the disk would idle while several rows attend
            wants_embedding=True,
        )
        return self.standing + pass_demand(self.index, self.machine, work.top_k, not work.rows) + of_batch

    def fit(self, work: Workload) -> Plan | None:
        return fit(self.demand(work), self.machine)

    def require_fit(self, work: Workload, refuse: Refuse = K3Error) -> Plan:
        return require_fit(self.demand(work), self.machine, refuse=refuse)

    def workload(self, batch: Sequence[RunningRequest], widths: Sequence[int] = ()) -> Workload:
        """`widths` are the most tokens that the first requests may draft."""
        config, top_k = self._config, max(running.spec.top_k for running in batch)
        rows = self._packed_rows(_pending(batch))
        images = [placed for running in batch for placed in running.images]
        work = self._workload([running.capacity for running in batch], rows, top_k, images)
        rollbacks = sum(footprint.rollback_bytes(config, width) for width in widths if width)
        row_bytes = max(running.recorder.row_bytes + edit_bytes(config, running.spec) for running in batch)
        captured = sum(running.recorder.held_bytes for running in batch) + (len(batch) + sum(widths)) * row_bytes
        return replace(
            work,
            row_bytes=row_bytes,
            decoding_rows=1 if rows else len(batch) + sum(widths),
            held_bytes=work.held_bytes + captured + rollbacks + sum(widths) * footprint.token_bytes(config, top_k),
            result_bytes=work.result_bytes
            + sum(widths) * footprint.FLOAT * config.vocabulary
            + sum(self._scoring_bytes(running.request) for running in batch),
        )

    def pieces_within(self, batch: Sequence[RunningRequest], rows: int) -> int:
        """How many of the batch's pending pieces, from the first on, fit so many rows."""
        pending = _pending(batch)
        counts = range(1, len(pending) + 1)
        return bisect.bisect_right(counts, rows, key=lambda count: self._packed_rows(pending[:count]))

    def fits(self, batch: Sequence[RunningRequest], widths: Sequence[int] = ()) -> bool:
        return self.fit(self.workload(batch, widths)) is not None

    def check(self, request: Request) -> None:
        """Refuse a request that would not fit even alone."""
        require_positions(self._config, request.most_positions)
        recorder = request.recorder or Recorder()
        for length, images in (request.most_positions, ()), (len(request.prompt.ids), request.prompt.images):
            work = self._workload([footprint.capacity_for(length)], 1, request.spec.top_k, images)
            work = replace(
                work,
                held_bytes=work.held_bytes + recorder.held_bytes,
                row_bytes=recorder.row_bytes,
                result_bytes=work.result_bytes + self._scoring_bytes(request),
            )
            self.require_fit(work, partial(self._refusal, request))

    def context_limit(self, top_k: int) -> int:
        """The most positions that one request can have."""

        def is_too_long(length: int) -> bool:
            return self.fit(self._workload([footprint.capacity_for(length)], 1, top_k, ())) is None

        return bisect.bisect_left(range(1, self._config.max_positions + 1), True, key=is_too_long)

    def prefix_room(self, plan: Plan) -> int:
        """The prefix cache may take all that weights would, and up to half of what a prompt's activations would."""
        tier = plan.gpu if plan.gpu and not plan.gpu.needs.on_gpu else plan
        spare = tier.budget_bytes - tier.needs.minimum_bytes
        return max(spare - (tier.needs.rows - tier.needs.least_rows) * tier.needs.row_bytes, spare // 2)

    def default_prefix_room(self) -> int:
        plan = self.fit(self._workload([], 1, self._config.moe.top_k, ()))
        return self.prefix_room(plan) // 2 if plan else 0

    def prefix_bytes(self, positions: int) -> int:
        config = self._config
        return footprint.state_bytes(config, positions) + footprint.FLOAT * config.vocabulary + 8 * positions

    def _refusal(self, request: Request, shortfall: str) -> K3Error:
        """With the part of the request that is to blame, if one is."""
        recorder = request.recorder or Recorder()
        if recorder.row_bytes or recorder.held_bytes:
            return K3Error(f"{shortfall} {too_many_captures(recorder.nbytes + recorder.held_bytes)}")
        positions = request.most_positions
        limit = self.context_limit(request.spec.top_k)
        if 0 < limit < positions:
            return TooLong(f"{positions:,} positions are needed, and the budget holds {limit:,}. {shortfall}")
        return K3Error(shortfall)

    def _packed_rows(self, pending: list[tuple[Hashable, int]]) -> int:
        """Tokens that are decoded again count as a full chunk, and are not packed with a prompt's."""
        packing, rows = self.machine.packing(), 0
        for kind, run in groupby(pending, itemgetter(0)):
            lengths = [length for _, length in run]
            rows += len(lengths) * self.machine.chunk_rows if kind is None else packing.rows_for(lengths)
        return rows

    def _workload(self, capacities: Sequence[int], rows: int, top_k: int, images: Sequence[PlacedImage]) -> Workload:
        config = self._config
        growing = footprint.growing_bytes(config, max(capacities, default=0))
        tower = footprint.tower_bytes(config, images)
        results = len(capacities) * footprint.FLOAT * config.vocabulary + TOKEN_BYTES * sum(capacities)
        drafting = sum(map(self.draft_model.state_bytes, capacities)) if self.draft_model else 0
        on_host = results + drafting + (growing + tower) * bool(self.machine.gpu)
        held = len(capacities) * footprint.token_bytes(config, top_k) + growing + tower
        held += footprint.turn_bytes(config, max(capacities), len(capacities)) if any(capacities) else 0
        return Workload(tuple(capacities), rows, top_k, on_host, held)

    def _scoring_bytes(self, request: Request) -> int:
        if request.logprobs is None:
            return 0
        reducing = 4 * 8 * self.machine.chunk_rows * min(HEAD_ROWS, self._config.vocabulary)
        scores = SCORED_BYTES * (1 + request.logprobs) * footprint.capacity_for(request.length)
        return scores + reducing * isinstance(request.recorder, PromptScorer)


def _pending(batch: Sequence[RunningRequest]) -> list[tuple[Hashable, int]]:
    """Each piece's kind, which is None if it is decoded, and its tokens."""
    return [
        (running.kind if piece.rows > 1 else None, piece.stop - piece.start)
        for running in batch
        for piece in running.pending
    ]


def too_many_captures(size: int) -> str:
    return f"The results take {format_size(size)}: capture fewer sites, layers or `positions`, or give a `reduce`."


def require_positions(config: Config, positions: int) -> None:
    if positions > config.max_positions:
        raise TooLong(f"{positions:,} positions are needed, and the model's limit is {config.max_positions:,}.")
