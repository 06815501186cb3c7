"""The generations of a study of tasks, as commit 20bc4ac stored them: texts, without their tokens."""

from collections.abc import Iterable
from typing import Any

import pyarrow as pa

KIND = "generations"


def stored_texts(parts: Iterable[pa.Table]) -> dict[tuple[int, int], dict[str, Any]]:
    """By arm and request, the columns of a sample that are known."""
    rows = (row for part in parts for row in part.to_pylist())
    return {(row["arm"], row["request"]): {"reasoning": "", "response": row["text"]} for row in rows}
