"""Counts of the bytes that passes moved, and of the time that they waited."""

from dataclasses import dataclass, field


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
    # With a GPU: the hits that were found on it, and the weights that were copied to it.
    expert_card_hits: int = 0
    link_bytes: int = 0
    link_wasted_bytes: int = 0  # those of them that were experts, guessed wrongly
    state_link_bytes: int = 0  # of states that wait in host memory, to the GPU and back
    passes: int = 0
    # Prompt tokens that the prefix cache supplied; drafted tokens that got a row in a pass, and the right ones.
    cached_tokens: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    # By mount point, or "hub": the bytes that were read from each drive, and the time spent waiting for it.
    drive_bytes: dict[str, int] = field(default_factory=dict)
    drive_wait_seconds: dict[str, float] = field(default_factory=dict)

    @property
    def total_bytes(self) -> int:
        return self.backbone_bytes + self.expert_bytes + self.embedding_bytes

    def count_drive(self, drive: str, size: int, wait_seconds: float = 0.0) -> None:
        self.drive_bytes[drive] = self.drive_bytes.get(drive, 0) + size
        self.drive_wait_seconds[drive] = self.drive_wait_seconds.get(drive, 0.0) + wait_seconds

    def reset(self) -> None:
        vars(self).update(vars(Traffic()))
