import json
from collections import Counter

import pytest
from command import kimi
from hub import ID
from installs import EXPERT_BYTES, local, routed, streaming
from tiny import K3, ids, quiet

from kimi_k3 import K3Error
from kimi_k3.experiments import rank_experts, warm


@pytest.fixture
def trace(tmp_path):
    quiet().generate(ids(), max_tokens=1, trace=tmp_path / "trace.parquet")
    return tmp_path / "trace.parquet"


def counts():
    chosen = local("prompt37").expert_ids
    return Counter((layer, int(expert)) for layer, experts in enumerate(chosen, 1) for expert in experts.flat)


def on_disk(install):
    return {(part.layer, part.expert) for part in install.ledger.parts("expert >= 0 AND state = 2")}


def test_the_plan_fetches_nothing_and_its_hit_rate_is_what_fetching_gives(hub, trace):
    install = streaming(hub)
    first, *_, last = json.loads(kimi("warm", "--model", ID, "--trace", trace, "--json").out)["plan"]
    assert (first["trace_hit_rate"], last["trace_hit_rate"], last["experts"]) == (0, 1, len(routed("prompt37")))
    assert last["expected_hit_rate"] == 1 - list(counts().values()).count(1) / counts().total()
    assert not hub.requests

    result = warm(ID, trace, fetch=30 * EXPERT_BYTES + 5, progress=False)
    assert result.fetched_bytes == hub.range_bytes() == 30 * EXPERT_BYTES
    hits = sum(counts()[key] for key in on_disk(install))
    assert hits == sum(count for _, count in counts().most_common(30))
    assert result.plan[-1].trace_hit_rate == hits / counts().total() > result.plan[-1].expected_hit_rate
    assert "Fetched" in kimi("warm", "--model", ID, "--trace", trace, trace, "--fetch", "1GB").out
    assert quiet(ID).logits(ids()).stats.fetched_bytes == 0


def test_warming_keeps_within_the_disk_cache_and_displaces_what_is_less_used(hub, trace):
    install = streaming(hub, disk_cache=20 * EXPERT_BYTES)
    quiet(ID).logits([7, 8, 9])
    result = warm(ID, [trace], fetch="1GB", progress=False)
    best = sum(count for _, count in counts().most_common(20))
    assert (
        sum(counts()[key] for key in on_disk(install)) == best == round(result.plan[-1].trace_hit_rate * result.choices)
    )


def test_preloading_turns_reads_into_hits_and_changes_no_bit(trace):
    model = quiet()
    model.preload(rank_experts(trace, model.config))
    result = model.logits(ids())
    assert result.logits.tobytes() == local("prompt37").logits.tobytes()
    assert (result.stats.expert_demand_reads, result.stats.expert_hits) == (0, len(routed("prompt37")))
    flags = ["generate", "--model", K3, "--ids", ids()[0], "--max_tokens", 1, "--expert_cache", 1_000_000, "--json"]
    cold, warmed = (json.loads(kimi(*flags, *more).out)["stats"] for more in ([], ["--preload", trace]))
    assert cold["expert_hits"] == 0 < warmed["expert_hits"] < 8 * 4


def test_preloading_fetches_nothing(hub, trace):
    streaming(hub)
    model = quiet(ID)
    model.preload(rank_experts(trace, model.config))
    model.logits([1])
    assert hub.range_bytes() == 8 * 4 * EXPERT_BYTES


def test_a_trace_of_another_model_is_refused(trace):
    with pytest.raises(K3Error, match="another model"):
        warm("k3-nano", trace)
    assert len(warm(K3, trace).plan) == 1
