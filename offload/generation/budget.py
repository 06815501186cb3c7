"""What the running requests need of the memory, and so how many may run, draft and keep their state."""

import bisect
from collections.abc import Sequence
from dataclasses import replace

from kimi_k3.config import Config
from kimi_k3.errors import K3Error
from kimi_k3.offload.checkpoint.index import HEAD_ROWS
from kimi_k3.offload.generation.draft_model import DraftModel
from kimi_k3.offload.generation.prompts import PlacedImage
from kimi_k3.offload.generation.request import Request
from kimi_k3.offload.generation.running import Flight
from kimi_k3.offload.memory import footprint
from kimi_k3.offload.memory.plan import Plan
from kimi_k3.offload.memory.planner import Workload
from kimi_k3.offload.runner.batch import capacity_for
from kimi_k3.offload.runner.scheduler import Scheduler

SCORED_BYTES = 200  # of a token with its log-probability, as Python objects
TOKEN_BYTES = 150  # of a position, in lists, keys and the index of n-grams


class Budget:
    def __init__(self, scheduler: Scheduler, draft_model: DraftModel | None) -> None:
        self._scheduler, self._config, self._draft_model = scheduler, scheduler.config, draft_model

    def workload(self, flights: Sequence[Flight], widths: Sequence[int] = ()) -> Workload:
        """`widths` are the most tokens that the first flights may draft."""
        config, top_k = self._config, max(flight.request.variant.top_k for flight in flights)
        chunks = sum(len(flight.prompt_edges) - 1 for flight in flights)
        images = [placed for flight in flights for placed in flight.images]
        work = self._workload([flight.capacity for flight in flights], chunks, top_k, images)
        tapes = sum(footprint.tape_bytes(config, width) for width in widths if width)
        return replace(
            work,
            decoding_rows=1 if chunks else len(flights) + sum(widths),
            held_bytes=work.held_bytes + tapes + sum(widths) * footprint.chunk_bytes(config, 1, top_k),
            result_bytes=work.result_bytes
            + sum(widths) * footprint.FLOAT * config.vocabulary
            + sum(self._scoring_bytes(flight.request) for flight in flights),
        )

    def plan(self, work: Workload) -> Plan | None:
        try:
            return self._scheduler.plan(work)
        except K3Error:
            return None

    def check(self, request: Request) -> None:
        """Refuse a request that would not fit even alone."""
        prompt, top_k = len(request.prompt.ids), request.variant.top_k
        positions = prompt + max(0, request.max_tokens - 1)
        require_positions(self._config, positions)
        try:
            for length, images in (positions, ()), (prompt, request.prompt.images):
                work = self._workload([capacity_for(length)], 1, top_k, images)
                self._scheduler.plan(replace(work, result_bytes=work.result_bytes + self._scoring_bytes(request)))
        except K3Error as error:
            if not 0 < (limit := self.context_limit(top_k)) < positions:
                raise
            raise TooLong(f"{positions:,} positions are needed, and the budget holds {limit:,}. {error}") from error

    def context_limit(self, top_k: int) -> int:
        """The most positions that one request can have."""

        def is_too_long(length: int) -> bool:
            return self.plan(self._workload([capacity_for(length)], 1, top_k, ())) is None

        return bisect.bisect_left(range(1, self._config.max_positions + 1), True, key=is_too_long)

    def room_to_keep(self, plan: Plan) -> int:
        """Kept state takes from pinned blocks and cached experts, and at most half from a prompt's activations."""
        tier = plan.gpu if plan.gpu and not plan.gpu.needs.on_gpu else plan
        spare = tier.budget_bytes - tier.needs.minimum_bytes
        return max(spare - (tier.needs.chunks - 1) * tier.needs.chunk_bytes, spare // 2)

    def default_room_to_keep(self) -> int:
        plan = self.plan(self._workload([], 1, self._config.moe.top_k, ()))
        return self.room_to_keep(plan) // 2 if plan else 0

    def _workload(self, capacities: Sequence[int], chunks: int, top_k: int, images: Sequence[PlacedImage]) -> Workload:
        config, rows = self._config, self._scheduler.settings.chunk_rows if chunks else 1
        growing = footprint.layer_state_bytes(config, max(capacities, default=0))[1]
        tower = footprint.tower_bytes(config, images)
        results = len(capacities) * footprint.FLOAT * config.vocabulary + TOKEN_BYTES * sum(capacities)
        drafting = sum(map(self._draft_model.state_bytes, capacities)) if self._draft_model else 0
        on_host = results + drafting + (growing + tower) * bool(self._scheduler.settings.gpu)
        held = len(capacities) * footprint.chunk_bytes(config, 1, top_k) + growing + tower
        return Workload(tuple(capacities), max(1, chunks), rows, top_k, on_host, held)

    def _scoring_bytes(self, request: Request) -> int:
        if request.logprobs is None:
            return 0
        reducing = 4 * 8 * self._scheduler.settings.chunk_rows * min(HEAD_ROWS, self._config.vocabulary) * request.echo
        return reducing + SCORED_BYTES * (1 + request.logprobs) * capacity_for(request.length)


class TooLong(K3Error):
    """A context past a limit."""


def require_positions(config: Config, positions: int) -> None:
    if positions > config.max_positions:
        raise TooLong(f"{positions:,} positions are needed, and the model's limit is {config.max_positions:,}.")
