"""A finished study's summary and tables as earlier releases wrote them. They are upgraded in memory alone."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kimi_k3.offload.identity.functions import digest_of_top_k

Summary = dict[str, Any]
Tables = dict[str, pa.Table]

MISFITTED = (
    "An earlier release analysed this trace. Its cache curves are of the first tokens alone, and it counted "
    "experts that a policy gave no weight. Its pinned cache and its loyalty were wrong, and are left out. "
    "Run the `routing` command again, which repeats only the analysis."
)


def upgrade(summary: Summary, tables: Tables) -> tuple[Summary, Tables]:
    if "arms" in summary:
        summary = summary | {"arms": _with_top_k_by_terms(summary["arms"])}
    if summary["study"] == "eval" and _lacks(tables, "documents", "weight"):
        documents = tables["documents"]
        tables = tables | {"documents": documents.append_column("weight", [np.ones(len(documents))])}
    if summary["study"] == "routing" and _lacks(tables, "cache", "trace_tokens"):
        summary = summary | {"note": f"{summary.get('note', '')} {MISFITTED}".strip()}
        tables = {name: table for name, table in tables.items() if name != "tokens"}
        tables["cache"] = tables["cache"].filter(pc.field("policy") != "pinned")
    return summary, tables


def upgrade_positions(table: pa.Table) -> pa.Table:
    """Some rows of `positions.parquet`. Commit 3db6198 counted every position."""
    if "counted" in table.column_names:
        return table
    return table.append_column("counted", [np.ones(len(table), bool)])


def _lacks(tables: Tables, name: str, column: str) -> bool:
    return name in tables and column not in tables[name].column_names


def _with_top_k_by_terms(arms: list[Summary]) -> list[Summary]:
    """So that a report pairs its arms with a later study's. Other policies cannot be told without the model."""
    digests = {arm["policy_sha256"]: digest_of_top_k(arm["top_k"]) for arm in arms if _is_top_k(arm)}
    return [
        arm | {"policy_sha256": digests[arm["policy_sha256"]]} if arm.get("policy_sha256") in digests else arm
        for arm in arms
    ]


def _is_top_k(arm: Summary) -> bool:
    """Commit 3db6198 stored no terms. The logits of `verify --against` are an arm without a policy."""
    return "policy_sha256" in arm and (arm["as_released"] or arm.get("terms", arm["name"]) == f"k={arm['top_k']}")
