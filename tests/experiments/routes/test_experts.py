"""REAP's criterion, and what the report shows of single experts."""

import base64
import json
import re

import numpy as np
import pytest
from tiny import add_tokenizer, close, quiet

from kimi_k3 import K3Error
from kimi_k3.experiments import routing

ROWS = [
    {"text": "</script><b>你好 hello hello", "domain": "<i>a"},
    {"text": "another text, and a longer one", "domain": "b"},
]


@pytest.mark.slow
def test_reap_by_domain_top_tokens_and_routes(folder, tmp_path):
    options = {"out": tmp_path / "out", "mask_by": "reap", "mask_share": 0.75, "progress": False}
    with pytest.raises(K3Error, match="no domain 'c'"):
        routing(add_tokenizer(folder), ROWS, mask_domain="c", **options)
    result = routing(folder, ROWS, mask_domain="b", **options)
    runs = quiet(folder).logits_batch(
        [row["text"] for row in ROWS], capture="expert_ids@5,expert_weights@5,expert_out@5"
    )
    chosen, weights, outputs = (
        [run.captured[f"expert_{site}@5"] for run in runs] for site in ("ids", "weights", "out")
    )
    saliency = [weight * np.linalg.norm(output, axis=-1) for weight, output in zip(weights, outputs, strict=True)]

    def reap(*documents):
        experts, values = (np.concatenate([own[n] for n in documents]) for own in (chosen, saliency))
        return np.array([values[experts == e].mean() if e in experts else 0 for e in range(32)])

    def rows(table):
        return [row for row in result.tables[table].to_pylist() if row["layer"] == 5]

    close([row["reap"] for row in rows("experts")], reap(0, 1), 1e-4)
    close([row["reap"] for row in rows("expert_domains") if row["domain"] == "b"], reap(1)[reap(1) > 0], 1e-4)
    masked = json.loads((result.out / "mask.json").read_text())["masked"]["5"]
    assert set(range(32)) - set(masked) == set(np.argsort(-reap(1))[:8])

    tokens, chosen, weights = (
        np.concatenate([run.input_ids for run in runs]),
        np.concatenate(chosen),
        np.concatenate(weights),
    )
    expert = np.bincount(chosen.ravel()).argmax()
    given, top = (
        (weights * (chosen == expert)).sum(axis=1),
        next(r for r in rows("expert_tokens") if r["expert"] == expert),
    )
    assert (
        top["token"] == np.bincount(tokens, given).argmax()
        and top["row"] == (given * (tokens == top["token"])).argmax()
    )

    page = (result.out / "report.html").read_text()
    assert "<i>" not in page and page.count("</script>") == 2
    data = json.loads(re.search('application/json">(.*?)</script>', page)[1])
    assert base64.b64decode(data["bytes"]).decode() == "".join(row["text"] for row in ROWS)
    assert np.frombuffer(base64.b64decode(data["layers"][4]["ids"]), "<u2").tolist() == chosen.ravel().tolist()
