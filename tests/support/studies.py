import json

import pyarrow.parquet as pq

from kimi_k3.experiments.report.page import Report


def corpus(folder, documents, domains=None):
    rows = [{"ids": [int(token) for token in ids], "domain": domains and domains[n]} for n, ids in enumerate(documents)]
    (folder / "corpus.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder / "corpus.jsonl"


def positions(result, arm):
    return pq.read_table(result.out / "positions.parquet", filters=[("arm", "=", arm)]).to_pydict()


def undrawn(monkeypatch):
    """Drawing takes longer than a tiny sweep."""
    for study in ("ablation", "verification", "routes", "tasks"):
        monkeypatch.setattr(f"kimi_k3.experiments.{study}.study.draw", lambda *_: Report("", ""))
