"""The part of the routing report in which one clicks on experts and tokens. A layer is decoded when it is chosen."""

import base64
import json
from importlib import resources
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kimi_k3.experiments.report.page import Report


def add_explorer(report: Report, tables: dict[str, pa.Table]) -> None:
    if "expert_domains" not in tables:
        return
    domains, sample = pc.unique(tables["expert_domains"]["domain"]), tables.get("sample")
    data: dict[str, Any] = {"domains": domains.to_pylist()}
    data["layers"] = [_layer(tables, layer, domains) for layer in pc.unique(tables["experts"]["layer"]).to_pylist()]
    if sample is not None:
        spelled = sample["bytes"].to_pylist()
        data |= {
            "bytes": _packed(np.frombuffer(b"".join(spelled), np.uint8), "u1"),
            "ends": _packed(np.cumsum(list(map(len, spelled))), "u4"),
        }
        data |= {"stretches": _packed(sample["stretch"], "u2"), "shown": _packed(np.flatnonzero(sample["shown"]), "u2")}
        data["shownDomains"] = _packed(pc.index_in(sample.filter(sample["shown"])["domain"], domains), "u1")
    report.heading("The experts, one by one")
    guide = "Choose a layer, and click an expert; darker ones are used more."
    if sample is not None:
        guide += (
            " Top tokens are those that gave it the most weight, in a sample of the trace. Click a token of a text "
            "for its experts. A dot is a token that only goes on with the character before it."
        )
    report.paragraph(guide)
    script, text = (resources.files(__package__) / "explorer.js").read_text(), json.dumps(data).replace("<", "\\u003c")
    report.body.append(
        f'<div id="explorer"></div><script id="routes" type="application/json">{text}</script><script>{script}</script>'
    )


def _layer(tables: dict[str, pa.Table], layer: int, domains: pa.Array) -> dict[str, Any]:
    def of(name: str) -> pa.Table:
        return tables[name].filter(pc.equal(tables[name]["layer"], layer))

    used, overall = of("expert_domains"), of("experts")
    experts = len(overall)
    loads = np.zeros((len(domains), experts))
    loads[pc.index_in(used["domain"], domains).to_numpy(), used["expert"].to_numpy()] = used["load"].to_numpy()
    against_even = experts * loads / loads.sum(axis=1, keepdims=True).clip(1)
    data = {
        "layer": layer,
        "load": _packed(overall["load"], "u4"),
        "reap": _packed(overall["reap"].fill_null(np.nan), "f4"),
    }
    data["use"] = _packed(
        np.rint(16 * np.sqrt(against_even)).clip(0, 255), "u1"
    )  # a byte each: there may be 64 domains
    if "routes" in tables:
        top, routes = of("expert_tokens"), of("routes")
        data["topEnds"] = _packed(np.cumsum(np.bincount(top["expert"], minlength=experts)), "u2")
        data |= {"topRows": _packed(top["row"], "u2"), "topCounts": _packed(np.minimum(top["count"], 65_535), "u2")}
        weights = np.array(routes["weights"].to_pylist())
        shares = np.ceil(255 * weights / weights.sum(axis=1, keepdims=True).clip(1e-30)).clip(0, 255)
        data |= {"ids": _packed(pc.list_flatten(routes["ids"]), "u2"), "shares": _packed(shares, "u1")}
    return data


def _packed(values: Any, dtype: str) -> str:
    return base64.b64encode(np.asarray(values).astype(f"<{dtype}").tobytes()).decode()
