"""No result depends on sharing, on how the waves fall, or on when an arm was added."""

import json
import re
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow.parquet as pq
import pytest
from command import kimi
from studies import corpus, undrawn
from tiny import K3, ids, quiet

from kimi_k3 import K3Error, TopK, weigh
from kimi_k3.experiments import ablate
from kimi_k3.experiments.sweep import resuming, sharing, sweep, waves
from kimi_k3.offload.memory.demand import Demand
from kimi_k3.offload.runner import loop

ARMS = ["k@7=2", "k@3=6", "k@3=6,zero=attn_out@6", "quantize=head:int4", "quantize=kda:int4@4", "k=4,share@8=0.5"]


@pytest.fixture
def run(tmp_path, monkeypatch):
    undrawn(monkeypatch)
    path = corpus(tmp_path, [ids("prompt5"), ids("prompt150"), ids()], "aab")
    return lambda out, arms=ARMS, **options: ablate(K3, path, out=tmp_path / out, arms=arms, progress=False, **options)


def results(result):
    return result.summary["arms"], result.tables["arms"], pq.read_table(result.out / "positions.parquet")


def only_room_for(monkeypatch, chunks):
    """So many chunks of one arm each, however short."""
    monkeypatch.setattr(waves.Waves, "_rows_for", lambda _, lengths: 128 * sum(-(-length // 128) for length in lengths))
    demand_of_load = waves.Waves._demand_of_load

    def limited(self, arms, load):
        is_too_much = load * len(waves.with_baseline(arms)) > 128 * chunks
        return demand_of_load(self, arms, load) + Demand(state_bytes=is_too_much << 60)

    monkeypatch.setattr(waves.Waves, "_demand_of_load", limited)


def test_owners():
    owners = sharing.find_owners({0: "aaaa", 2: "aabb", 5: "aabc", 7: "baaa"})
    assert [list(own.values()) for own in owners] == [[0, 0, 0, 7]] * 2 + [[0, 2, 2, 7]] + [[0, 2, 5, 7]] * 2


def fewer_from_layer_6(config, scores):
    _, chosen = jax.lax.top_k(scores.selection, config.moe.top_k)
    return chosen, weigh(config, scores, chosen, (scores.layer < 6) | (jnp.arange(config.moe.top_k) < 2))


def unbiased_in_layer_3(config, scores):
    _, chosen = jax.lax.top_k(jnp.where(scores.layer == 3, scores.affinity, scores.selection), config.moe.top_k)
    return chosen, weigh(config, scores, chosen)


def keeping(test):
    def policy(config, scores):
        _, chosen = jax.lax.top_k(scores.selection, config.moe.top_k)
        return chosen, weigh(config, scores, chosen, test(scores)[..., None] | (jnp.arange(config.moe.top_k) < 2))

    return policy


def within(table, index):
    return jnp.ones(table, bool).at[index].get(mode="fill", fill_value=False)


@pytest.mark.parametrize(
    ("policy", "plain"),
    [
        (fewer_from_layer_6, [1, 2, 3, 4, 5]),
        (unbiased_in_layer_3, [1, 2, 4, 5, 6, 7, 8]),
        (keeping(lambda scores: (scores.positions != 12345) | (scores.layer == 2)), [2]),
        (keeping(lambda scores: within(3, scores.layer)), [1, 2]),
        (keeping(lambda scores: within(200, scores.tokens)), []),
    ],
)
def test_a_users_policy_is_top_k_only_where_it_can_do_nothing_else(policy, plain):
    model = quiet()
    spec = model.runtime.spec.with_policy(model.config, policy).layered(model.config)
    assert [layer for layer in model.config.moe_layers if spec.policy_in(layer) == TopK(4)] == plain


@pytest.mark.slow
def test_a_users_policy_shares_the_layers_that_it_leaves_alone(run, monkeypatch):
    arms = {"late": fewer_from_layer_6, "one": unbiased_in_layer_3}
    shared = run("shared", arms)
    assert shared.summary["token_layers"]["computed"] == 192 * (9 + 3 + 6)
    monkeypatch.setattr("kimi_k3.offload.runner.frozen_policy.layers_of_top_k", lambda *_: [])
    apart = run("apart", arms)
    assert apart.summary["token_layers"]["computed"] == 192 * (9 + 8 + 8)
    for ours, theirs in zip(shared.summary["arms"], apart.summary["arms"], strict=True):
        assert ours["kl_mean"] == pytest.approx(theirs["kl_mean"], rel=1e-4)


@pytest.mark.slow
def test_sharing_few_arms_at_a_time_and_added_arms(run, monkeypatch):
    whole = run("whole")
    assert whole.summary["token_layers"] == {"computed": 192 * (9 + 2 + 6 + 3 + 0 + 5 + 1), "if_alone": 192 * 63}
    with monkeypatch.context() as patch:
        patch.setattr(sweep, "course_of", lambda arm, config: [arm.name] * config.layers)
        assert results(run("apart")) == results(whole)

    run("added", ARMS[4:1:-1])
    added = run("added")
    assert results(added) == results(whole)
    assert added.summary["token_layers"]["if_alone"] == whole.summary["token_layers"]["if_alone"]
    with pytest.raises(K3Error, match="give all the earlier ones"):
        run("added", ARMS[1:])

    only_room_for(monkeypatch, 7)
    few = run("few")
    assert results(few) == results(whole) and few.summary["waves"] == 5
    min((few.out / "progress").glob("usage+*")).unlink()
    assert results(run("few")) == results(whole)


@pytest.mark.slow
@pytest.mark.parametrize("layer", [3, 8])
def test_an_interrupted_wave_resumes_with_more_arms(run, monkeypatch, layer):
    after_layer = resuming.ResumableRun._after_layer

    def interrupted(self, wave, number, *rest):
        monkeypatch.setattr(resuming, "SAVE_SECONDS", 0 if number == layer else 600)
        after_layer(self, wave, number, *rest)
        if number == layer:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(resuming.ResumableRun, "_after_layer", interrupted)
        run("out", ARMS[:4])
    layers, run_layer = [], loop.run_layer
    monkeypatch.setattr(loop, "run_layer", lambda number, *rest: layers.append(number) or run_layer(number, *rest))
    resumed = run("out")
    assert layers == [*range(layer + 1, 9), *range(9)]
    assert results(resumed) == results(run("whole"))


@pytest.mark.slow
def test_a_wave_that_a_release_saved_for_every_arm_goes_on_shared(run, monkeypatch):
    """In the samples of those releases, no two arms are still alike at the saved layer."""
    after_layer, arms = resuming.ResumableRun._after_layer, ["k@7=2", "k@1=2", "k@3=6", "k@1=2,k@5=2"]

    def interrupted(self, wave, layer, *rest):
        self.progress["shared"] = False
        monkeypatch.setattr(resuming, "SAVE_SECONDS", 0 if layer == 2 else 600)
        after_layer(self, wave, layer, *rest)
        if layer == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(sweep, "course_of", lambda arm, config: [arm.name] * config.layers)
        patch.setattr(resuming.ResumableRun, "_after_layer", interrupted)
        run("out", arms)
    layers, run_layer = [], loop.run_layer
    monkeypatch.setattr(loop, "run_layer", lambda number, *rest: layers.append(number) or run_layer(number, *rest))
    resumed = run("out", arms)
    assert layers == [*range(3, 9)]
    assert results(resumed) == results(run("whole", arms))


@pytest.mark.slow
def test_an_added_arm_that_fails_is_forgotten(run):
    first = run("out", {"two": "k=2"})
    with pytest.raises(K3Error, match="outside"):
        run("out", {"two": "k=2", "bad": lambda *given: (TopK()(*given)[0] + 99, TopK()(*given)[1])})
    assert run("out", {"two": "k=2"}).summary["arms"] == first.summary["arms"]


def test_a_plan_needs_only_the_config_and_writes_nothing(tmp_path):
    (bare := tmp_path / "bare").mkdir()
    shutil.copy(K3 / "config.json", bare)
    path, before = corpus(tmp_path, [ids("prompt150")] * 3), None
    for model in bare, K3:
        done = kimi(
            "ablate", "--model", model, "--corpus", path, "--scan", "k=2", "--plan", "--out", tmp_path / "out", "--json"
        )
        plan = json.loads(done.out)["plan"]
        assert (plan["waves"], plan["tokens"], len(plan["arms"])) == (1, 450, 9)
        assert plan["shared"] == pytest.approx((9 + 36) / 81) and before in (None, plan["disk_bytes"])
        before = plan["disk_bytes"]
    assert (
        0.8 < before / sum(shard.stat().st_size for shard in K3.glob("model-*")) < 1 and not (tmp_path / "out").exists()
    )
    assert "Give --out" in kimi("ablate", "--model", K3, "--corpus", path).err


@pytest.mark.slow
def test_a_plan_gives_the_waves_that_are_run_and_leaves_out_what_is_done(run, monkeypatch):
    only_room_for(monkeypatch, 7)
    plan, done = run("out", plan=True).summary["plan"], run("out").summary
    assert plan["waves"] == done["waves"] and plan["shared"] == np.divide(*done["token_layers"].values())
    assert done["disk_bytes"] <= 1.1 * plan["disk_bytes"]
    assert (
        run("out", plan=True).summary["plan"]["waves"]
        == 0
        < run("out", [*ARMS, "k=1"], plan=True).summary["plan"]["waves"]
        < 5
    )
    with pytest.raises(K3Error, match=f"{re.escape(ARMS[0])}' is left out or changed"):
        run("out", ARMS[1:], plan=True)


@pytest.mark.slow
def test_plans_for_k3(reference, tmp_path):
    def plan(tokens, length, **options):
        rows = np.ones((tokens // length, length), int)
        return ablate(
            reference / "release", rows, seq_len=length, plan=True, memory="16GB", device="cpu", **options
        ).summary["plan"]

    default = plan(51_200, 512)
    assert default["disk_bytes"] / default["waves"] == pytest.approx(1.56e12, rel=0.01)
    assert default["waves"] > default["with_more_memory"][0]["waves"] > default["with_more_memory"][-1]["waves"] == 1
    assert plan(8192, 8192)["waves"] > 1
    scan = plan(5120, 512, scan="k=4")
    assert len(scan["arms"]) == 93 and scan["shared"] <= 0.6
