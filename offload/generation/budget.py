"""What the running requests need of the memory, and so how many may run, draft, and add to the prefix cache."""

import bisect
import sys
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, groupby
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
from kimi_k3.offload.memory.plan import CHOICES_FOR_ALL, WIDE_CHOICES, WIDE_COPIES, Plan, early_copy_bytes
from kimi_k3.offload.runner.selection import edit_bytes

ROWS_FOR_A_COPY = 24  # that a GPU takes as long to attend as its link takes for an expert
LEAST_READS, MOST_READS = 16, 64  # a fast disk reads about one expert for each row that two cores attend to
LARGE_BATCH = 128  # its steps from host memory are about as quick, for each token, as any from a fast disk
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
    in_host: int = 0  # so many of the last sequences keep their state in host memory, and it visits the GPU

    @property
    def on_device(self) -> int:
        return len(self.capacities) - self.in_host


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
        waiting = [capacity for capacity in work.capacities[work.on_device :] if capacity]
        visiting = footprint.visiting_bytes(self._config, max(waiting), len(waiting)) if waiting else 0
        of_batch = Demand(
            state_bytes=self._states_bytes(work.capacities[: work.on_device]) + visiting + work.held_bytes,
            # One of those is held twice while it grows.
            result_bytes=work.result_bytes + self._states_bytes([*waiting, max(waiting, default=0)]),
            row_bytes=work.row_bytes,
            rows=work.rows,
            early_copies=min(self._config.moe.experts, self._early_copies(work)),
            wants_spare_slot=work.decoding_rows > 1,  # or the disk would idle while several rows attend
            wants_embedding=True,
        )
        return self.standing + pass_demand(self.index, self.machine, work.top_k, not work.rows) + of_batch

    def fit(self, work: Workload) -> Plan | None:
        return fit(self.demand(work), self.machine)

    def admit(self, work: Workload) -> Plan | None:
        """As `fit`, for a batch that need not be so large.

        If every weight fits in memory beside a large batch, more states would only send experts back to the disk.
        """
        plan = self.fit(work)
        if plan and len(work.capacities) > LARGE_BATCH and self._holds_all_weights(work.capacities[:LARGE_BATCH], work):
            return plan if self._holds_all_weights(work.capacities, work) else None
        return plan

    def require_fit(self, work: Workload, refuse: Refuse = K3Error) -> Plan:
        return require_fit(self.demand(work), self.machine, refuse=refuse)

    def workload(self, batch: Sequence[RunningRequest], widths: Sequence[int] = (), kept_bytes: int = 0) -> Workload:
        """`widths` are the most tokens that the first requests may draft. `kept_bytes` are held for other requests."""
        config, top_k = self._config, max(running.spec.top_k for running in batch)
        rows = self.rows_of(batch)
        images = [placed for running in batch for placed in running.images]
        work = self._workload([running.capacity for running in batch], rows, top_k, images)
        specs = {id(running.spec): running.spec for running in batch}
        of_edits = {key: edit_bytes(config, spec) for key, spec in specs.items()}
        row_bytes = max(running.recorder.row_bytes + of_edits[id(running.spec)] for running in batch)
        captured = sum(running.recorder.held_bytes for running in batch) + len(batch) * row_bytes
        openings = sum(self.prefix_bytes(running.request.length) for running in batch if running.request.opens)
        scores = sum(self._scoring_bytes(running.request) for running in batch)
        work = replace(
            work,
            row_bytes=row_bytes,
            decoding_rows=1 if rows else len(batch),
            held_bytes=work.held_bytes + captured,
            result_bytes=work.result_bytes + scores + openings + kept_bytes,
        )
        work = self._placed(work)
        rollbacks = sum(footprint.rollback_bytes(config, width) for width in widths if width)
        return replace(
            work,
            decoding_rows=work.decoding_rows + (0 if rows else sum(widths)),
            held_bytes=work.held_bytes + rollbacks + sum(widths) * (row_bytes + footprint.token_bytes(config, top_k)),
            result_bytes=work.result_bytes + sum(widths) * footprint.FLOAT * config.vocabulary,
        )

    def decoding(self, capacities: Sequence[int], top_k: int) -> Workload:
        """Of a step of sequences that are yet to be made."""
        return self._placed(replace(self._workload(capacities, 0, top_k, ()), decoding_rows=len(capacities)))

    def reading(self, capacities: Sequence[int], rows: int, top_k: int) -> Workload:
        """Likewise of a pass in which they also read so many rows."""
        return self._placed(self._workload(capacities, rows, top_k, ()))

    def pieces_within(self, batch: Sequence[RunningRequest], rows: int) -> int:
        """How many of the batch's pending pieces, from the first on, fit so many rows."""
        pending = _pending(batch)
        counts = range(1, len(pending) + 1)
        return bisect.bisect_right(counts, rows, key=lambda count: self._packed_rows(pending[:count]))

    def rows_of(self, batch: Sequence[RunningRequest]) -> int:
        """That its pending pieces take."""
        return self._packed_rows(_pending(batch))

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
            self.require_fit(self._placed(work), partial(self._refusal, request))

    def context_limit(self, top_k: int) -> int:
        """The most positions that one request can have."""

        def is_too_long(length: int) -> bool:
            return self.fit(self.reading([footprint.capacity_for(length)], 1, top_k)) is None

        return bisect.bisect_left(range(1, self._config.max_positions + 1), True, key=is_too_long)

    def spare_on_gpu(self, work: Workload) -> int:
        """Beside the least that a batch needs there to read a prompt, with every state in host memory."""
        least = replace(work, rows=1, decoding_rows=1, result_bytes=0, in_host=len(work.capacities))
        plan = fit(self.demand(least), replace(self.machine, budget_bytes=sys.maxsize))
        if not (plan and plan.gpu):
            return 0
        spare = plan.gpu.budget_bytes - plan.gpu.needs.minimum_bytes
        return spare - early_copy_bytes(plan.gpu.needs, spare)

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

    def _early_copies(self, work: Workload) -> int:
        experts, sequences = self._config.moe.experts, len(work.capacities)
        if work.rows * work.top_k >= CHOICES_FOR_ALL * experts:
            return work.rows // ROWS_FOR_A_COPY
        if self.machine.gpu:
            return WIDE_COPIES if sequences * work.top_k >= WIDE_CHOICES * experts else 0
        return min(sequences, MOST_READS) if sequences >= LEAST_READS and not work.rows else 0

    def _holds_all_weights(self, capacities: Sequence[int], like: Workload) -> bool:
        """In a step of decoding."""
        plan = self.fit(self.decoding(capacities, like.top_k))
        return bool(plan and any(tier.cache_slots == tier.needs.experts for tier in plan.tiers))

    def _placed(self, work: Workload) -> Workload:
        """The first states stay on a GPU, within their share of it, and the others wait in host memory.

        If that does not fit, they may all stay; or else they may all wait.
        """
        count = len(work.capacities)
        if not (self.machine.can_offload and any(work.capacities)):
            return work
        staying = 1
        if count > 1:
            sizes = {capacity: self._states_bytes([capacity]) for capacity in set(work.capacities)}
            totals = list(accumulate(map(sizes.__getitem__, work.capacities)))
            staying = max(1, bisect.bisect_right(totals, self._gpu_room_for_states(work)))
        options = [replace(work, in_host=in_host) for in_host in dict.fromkeys((count - staying, 0, count))]
        return next((option for option in options if self.fit(option)), options[0])

    def _gpu_room_for_states(self, work: Workload) -> int:
        """A gigabyte of either states or weights on the GPU saves the link about as much, and prompts need room too.

        So states take half of what is spare, or all that the weights leave.
        """
        spare = self.spare_on_gpu(work)
        weights = self.standing.weights
        weights_bytes = sum(weights.block_bytes) + weights.moe_layers * weights.experts * weights.expert_bytes
        return max(spare // 2, spare - weights_bytes)

    def _states_bytes(self, capacities: Iterable[int]) -> int:
        config, counts = self.index.shortened, Counter(capacities)
        return sum(count * footprint.state_bytes(config, capacity) for capacity, count in counts.items() if capacity)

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
        logits = len(capacities) * footprint.FLOAT * config.vocabulary
        terms = len(capacities) * footprint.token_bytes(config, top_k) * bool(self.machine.cpu_share.experts)
        results = logits + terms + TOKEN_BYTES * sum(capacities)
        drafting = sum(map(self.draft_model.state_bytes, capacities)) if self.draft_model else 0
        on_host = results + drafting + (growing + tower) * bool(self.machine.gpu)
        held = len(capacities) * footprint.token_bytes(config, top_k) + growing + tower
        held += 2 * logits * bool(self.machine.gpu)  # a step's, and those of the step before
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
