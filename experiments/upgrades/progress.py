"""A sweep's `progress/` as earlier releases left it: its record, its saved activations and its parts.

They are upgraded in memory, and the next save writes the present format.
"""

from collections.abc import Callable, Iterator
from itertools import compress
from typing import Any

import numpy as np
import pyarrow as pa

Record = dict[str, Any]

EVERY_ARM_SAVED = "every_arm_saved"  # marks a record from `upgrade_record` until `upgrade_streams`


def upgrade_record(record: Record, history: dict[str, Any]) -> Record:
    """Commit 3db6198 recorded little, and ran all arms together and in full. Commit 20bc4ac finished such a wave so."""
    defaults = {
        "arithmetic": [{"version": 1, "kernels": None, "document": 0, "layer": 0}],
        "shares": [1, 1],
        "save": None,
        "parts": [],
        "token_layers": {},
        "expert_bytes_by_process": [],
        "drive_bytes": {},
        "drive_wait_seconds": {},
    }
    record = defaults | record
    if "done" not in record:
        every = list(range(history["first_arms"]))
        record |= {"done": [[0, record["first"], every]], "arms": every, "shared": False}
    if not record.pop("shared", True):
        record[EVERY_ARM_SAVED] = True
    return record


def upgrade_streams(record: Record, saved: Iterator[Any], are_saved_now: Callable[[], list[bool]]) -> Iterator[Any]:
    """Leave out the arrays of arms that still share another's work. `are_saved_now` has a flag for each array."""
    return compress(saved, are_saved_now()) if record.pop(EVERY_ARM_SAVED, False) else saved


def upgrade_part(name: str, table: pa.Table) -> pa.Table:
    """Commit 3db6198 did not record the layer of a count of experts. Theirs were of one size in every layer."""
    if name == "usage" and "layer" not in table.column_names:
        return table.append_column("layer", [np.zeros(len(table), np.int64)])
    return table
