"""What a run moved and how long it waited."""

from dataclasses import dataclass


@dataclass
class Traffic:
    """Bytes are those of the tensors; a read also takes in the rest of its first and last page."""

    backbone_bytes: int = 0
    backbone_wait_seconds: float = 0.0
    expert_bytes: int = 0
    expert_wait_seconds: float = 0.0
    embedding_bytes: int = 0
    # An expert that a pass needs is one of the first three. The last three each cost a read.
    expert_hits: int = 0
    expert_demand_reads: int = 0
    expert_read_ahead: int = 0
    expert_read_ahead_wasted: int = 0
    fetched_bytes: int = 0  # those of `expert_bytes` that came from the hub
    # With a card: the hits that were found on it, and the weights that were copied to it.
    expert_card_hits: int = 0
    link_bytes: int = 0

    @property
    def total_bytes(self) -> int:
        return self.backbone_bytes + self.expert_bytes + self.embedding_bytes


@dataclass(kw_only=True)
class Stats(Traffic):
    """The figures of one call, for its whole batch."""

    load_seconds: float  # reading the pinned backbone, which later calls find in place
    prefill_seconds: float
    seconds_per_token: float | None  # the median step, leaving out the first, which compiles
    disk_bytes: int
    peak_rss_bytes: int  # of the process, since it started
