"""Captures, edits and policies on the paged model, against `forward`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cluster import free_address
from command import kimi
from programs import compilations
from safetensors.numpy import load_file
from sited import assert_agree, every_edit, in_memory, nudge, sites
from tiny import DATA, K3, close, expected, ids, quiet, squeezed

from kimi_k3 import Capture, Edit, K3Error, TopK, forward

slow = pytest.mark.slow
CONFIG = in_memory()[0]
IDENTITY_EDITS = [
    Edit(name, lambda value, at: value * jnp.where(at.positions[0] < 0, 2, 1))
    for name in sites(CONFIG, ["mla_pattern", "kda_state"])
]
CASES = [
    pytest.param("k3-tiny", {}, id="tuned"),
    pytest.param("linear-tiny", {}, marks=slow, id="linear"),
    pytest.param("k3-tiny", {"kernels": "jax"}, marks=slow, id="jax"),
]


def truth(name, prompt, **options):
    config, weights = in_memory(name)
    output = forward(config, weights, np.array(prompt, np.int32), capture=sites(config), **options)
    return {"logits": output.logits, **output.captured}


@slow
@pytest.mark.parametrize(("name", "options"), CASES)
def test_every_site_and_edit_across_chunks_and_passes(name, options):
    model, prompt = squeezed(0, DATA / name, **options), ids("prompt150", name)
    for edits in ([], every_edit(model.config)):
        run = model.logits(prompt, capture=sites(model.config), edits=edits)
        assert_agree({"logits": run.logits, **run.captured}, truth(name, prompt, edits=edits), 2e-4)


@slow
@pytest.mark.parametrize("draft", [None, K3])
def test_every_site_and_edit_in_decoding(draft, monkeypatch):
    """The draft model has no edits, so some of its tokens are rejected."""
    monkeypatch.setattr("kimi_k3.offload.generation.drafts.Draft.width", lambda self, streak, most, cost: most)
    edits = [*every_edit(CONFIG), Edit("final", lambda value, at: jnp.where(at.positions[:, None] % 4, value, -value))]
    run = quiet(draft=draft).generate(ids()[:26], max_tokens=12, ignore_eos=True, capture=sites(CONFIG), edits=edits)
    true = truth("k3-tiny", [*ids()[:26], *run.token_ids[:-1]], edits=edits)
    assert true.pop("logits")[25:].argmax(axis=1).tolist() == run.token_ids
    assert_agree(run.captured, true, 2e-4)
    assert not draft or 0 < run.stats.accepted_tokens < run.stats.draft_tokens


@pytest.mark.parametrize(
    "options",
    [
        {},
        *(
            pytest.param(o, marks=slow, id=str(o))
            for o in ({"numerics": "approx", "backbone": "int8"}, {"kernels": "jax"})
        ),
    ],
)
def test_captures_and_identity_edits_leave_the_bits_alone(options):
    model, prompts = quiet(**options), [ids(), ids("prompt5")]
    plain, captured = model.logits_batch(prompts), model.logits_batch(prompts, capture=sites(CONFIG))
    for runs in (captured, model.logits_batch(prompts, edits=IDENTITY_EDITS)):
        for run, before in zip(runs, plain, strict=True):
            np.testing.assert_array_equal(run.logits, before.logits)
    if options != {"numerics": "approx", "backbone": "int8"}:
        hidden = [captured[0].captured[f"block_sum@{layer}"] for layer in range(9)]
        close(hidden, expected()["prompt37.hidden"], 2e-5)
        chosen = np.sort([captured[1].captured[f"expert_ids@{layer}"] for layer in range(1, 9)])
        np.testing.assert_array_equal(chosen, expected()["prompt5.router_ids"])
        total = np.einsum("tk,tkl->tl", *(captured[1].captured[key] for key in ("expert_weights@2", "expert_out@2")))
        close(total, captured[1].captured["latent_out@2"], 1e-5)


@slow
@pytest.mark.parametrize("options", [{}, {"kernels": "jax"}, {"backbone": "int8"}])
def test_nor_do_they_in_decoding(options):
    model = quiet(**options)
    plain, *others = (
        model.generate(ids("prompt5"), max_tokens=4, ignore_eos=True, **{"capture": "final"} | hooks).captured["final"]
        for hooks in ({}, {"capture": sites(CONFIG)}, {"edits": IDENTITY_EDITS})
    )
    np.testing.assert_array_equal(others, [plain, plain])


@slow
def test_positions_and_reductions():
    model, some = quiet(), [-1, 3, 130, 3]
    whole = model.logits(ids("prompt150"), capture="mlp_out@2,mla_pattern@3").captured
    captures = [
        Capture("mlp_out@2", positions=some),
        Capture("mla_pattern@3", positions=some),
        Capture(
            "mlp_out@1-2",
            positions=slice(-30, None, 7),
            name="sum",
            reduce=lambda v, at: v.sum(1) + at.layer * at.positions,
        ),
        Capture("mla_pattern@3", name="own", reduce=lambda v, at: v[jnp.arange(len(v)), :, at.positions]),
    ]
    found = model.logits(ids("prompt150"), capture=captures).captured
    np.testing.assert_array_equal(found["mlp_out@2"], whole["mlp_out@2"][some])
    close(found["mla_pattern@3"], whole["mla_pattern@3"][some], 1e-6)
    close(found["sum@2"], (whole["mlp_out@2"].sum(1) + 2 * np.arange(150))[120::7], 1e-4)
    close(found["own@3"], np.einsum("tht->th", whole["mla_pattern@3"]), 1e-6)


def test_an_edit_compiles_one_program_whatever_its_layer_and_its_arrays():
    model, vector = quiet(), np.ones(56, np.float32)
    with compilations(plain := set()):
        model.logits(np.resize(ids(), 128))
    edited, results = set(), []
    for site in ("mlp_out@2", "mlp_out@2", "mlp_out@5", "mlp_out@1-8"):
        vector[:] *= 0.5
        edit = Edit(site, lambda v, at: v - 3 * jnp.sin(v) * vector)
        with compilations(edited):
            results.append(model.logits(np.resize(ids(), 128), edits=edit))
    added = [name for name, _ in edited - plain if name != "apply_experts"]  # whose size follows the reads' timing
    assert added == ["checked_after_experts"]
    assert len({run.logits.tobytes() for run in results}) == len({run.variant.digest for run in results}) == 4


def test_an_edit_may_take_its_layer_as_a_python_number():
    vectors = {1: 0.0, 2: 0.5}
    run = quiet().logits(ids(), capture="mlp_out", edits=Edit("mlp_out@1-2", lambda v, at: 0 * v + vectors[at.layer]))
    assert [np.unique(run.captured[f"mlp_out@{layer}"]).tolist() for layer in (1, 2)] == [[0.0], [0.5]]


def by_token(config, scores):
    chosen, weights = TopK()(config, scores)
    return chosen.at[:, -1].set((scores.tokens + scores.positions) % config.moe.experts), weights


def test_a_policy_sees_tokens_and_positions_in_prompts_and_in_decoding():
    run = quiet(policy=by_token).generate(ids(), max_tokens=3, ignore_eos=True, capture="expert_ids@4")
    tokens = np.array([*ids(), *run.token_ids[:-1]])
    np.testing.assert_array_equal(run.captured["expert_ids@4"][:, -1], (tokens + np.arange(39)) % 32)
    assert (run.variant.policy, run.variant.as_released) == ("by_token", False)


def test_terms_top_k_and_a_calls_own_policy():
    model = quiet(top_k=2, policy="mask=1:0")
    assert (model.variant.top_k, model.variant.policy) == (2, "mask=1:0")
    close(model.logits(ids(), policy="k=1").logits, expected()["prompt37.logits_top1"], 1e-3)
    close(model.logits(ids(), top_k=4).logits, expected()["prompt37.logits"], 1e-3)
    with pytest.raises(K3Error, match="given twice"):
        model.logits(ids(), top_k=2, policy="k=2")


def test_the_prefix_cache_and_saved_state_match_edits_and_policies(tmp_path):
    vector = np.ones(56)
    steer = [Edit.add("mlp_out@2", vector)]
    model = quiet(edits=steer)

    def cached(**options):
        return model.generate(ids(), max_tokens=1, reuse=True, **options).stats.cached_tokens

    assert [cached(), cached(), cached(edits=steer), cached(policy="share=0.5"), cached(policy="share=0.5")] == [
        0,
        37,
        0,
        0,
        37,
    ]
    model.save_state(tmp_path / "state")
    vector[0] = 2
    assert cached() == 0
    for options in ({}, {"edits": steer}, {"edits": Edit.add("mlp_out@2", np.ones(56)), "policy": "share=0.5"}):
        with pytest.raises(K3Error, match="another variant"):
            quiet(**options).load_state(tmp_path / "state")
    (model := quiet(edits=Edit.add("mlp_out@2", np.ones(56)))).load_state(tmp_path / "state")
    assert cached() == 37


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"capture": "mlp_output"}, "Did you mean mlp_out. This model's sites are embedding, attn_mix"),
        ({"capture": "kda_beta@3"}, "no kda_beta in layer 3. It is in layers 0-2, 4-6"),
        ({"capture": "mlp_out@9"}, "within 0-8"),
        ({"capture": "final@8"}, "belongs to no layer"),
        ({"capture": Capture("mlp_out", positions=[37])}, "position 37, and there are 37"),
        ({"capture": ["mlp_out", Capture("mlp_out@2", positions=0)]}, "in two ways"),
        ({"capture": Capture("mlp_out", reduce=lambda v, at: v.mean(0))}, "must keep a row for each"),
        ({"capture": Capture("mlp_out", reduce=lambda v, at: jnp.zeros((len(v), 10**9)))}, "capture fewer sites"),
        ({"edits": Edit("mlp_out@1", lambda v, at: v[:, :3])}, r"turned the shape \[\d+, 56\] into"),
        ({"edits": Edit("mlp_out@1", lambda v: v)}, "function of `value` and `at`"),
        ({"edits": Edit("mlp_out@1", lambda v, at: None)}, "must return an array"),
        ({"edits": Edit("expert_ids@1", lambda v, at: v / 2)}, "must return integers"),
        ({"edits": Edit("mla_pattern", nudge)}, "not edited"),
        ({"edits": Edit.add("mlp_out", np.ones(3))}, r"shape \[56\], not \[3\]"),
        ({"edits": Edit.replace("mlp_out@1-2", {"mlp_out@1": np.ones((4, 56))})}, "given no mlp_out@2"),
        ({"edits": [nudge]}, "needs a site and a function"),
        ({"edits": Edit.zero("attn_heads@1", index=99)}, "from 0 to 3, not 99"),
        ({"edits": Edit.zero("mlp_out", positions=[3, 37])}, "for position 37, and there are 37"),
        ({"edits": Edit.replace("mlp_out@1", np.ones((1, 56)))}, "1 rows, and the prompt has 37"),
        ({"edits": Edit.replace("mlp_out@1", np.ones((38, 56)))}, "38 rows, and the prompt has 37"),
        ({"edits": Edit.replace("mlp_out@1", np.ones((2, 56)), positions=slice(3, 6))}, "none for position 5"),
        ({"capture": Capture("mlp_out", positions=slice(40, 50))}, "none of the 37"),
        ({"policy": TopK}, "is a class"),
        ({"policy": lambda config, scores: TopK(2 if scores.layer else 1)(config, scores)}, "use `jnp.where`"),
        ({"policy": "k=99"}, "from 1 to 32"),
    ],
)
def test_mistakes_are_named_before_any_weight_is_read(options, message):
    model = quiet()
    with pytest.raises(K3Error, match=message):
        model.logits(ids(), **options)
    assert model.runtime.runner.traffic.total_bytes == 0


def test_an_edit_that_returns_nan_is_named_and_the_model_goes_on():
    model = quiet()
    with pytest.raises(K3Error, match="edit of mlp_out@2 returned NaN"):
        model.logits(ids(), edits=Edit("mlp_out@2", lambda value, at: jnp.log(value)))
    unit = Edit("mlp_out@2", lambda value, at: value / jnp.linalg.norm(value, axis=1, keepdims=True))
    assert np.isfinite(model.logits(ids(), edits=unit).logits).all()  # padding is no row of zeros to it


def test_the_lens_through_the_head():
    model = squeezed(0)
    run = model.logits(ids(), capture="lens@8")
    close(model.unembed(run.captured["lens@8"].reshape(37, 1, 56))[:, 0], run.logits, 1e-5)


def test_the_command(tmp_path):
    flags = "--model", K3, "--ids", str(ids().tolist()), "--out", tmp_path / "out", "--json"
    run = kimi("logits", *flags, "--capture", "block_sum@3-4,final", "--positions=-2:", "--policy", "k=4")
    shapes = {"block_sum@3": [2, 56], "block_sum@4": [2, 56], "final": [2, 56], "positions": [2]}
    assert json.loads(run.out)["captured"] == shapes and load_file(tmp_path / "out")["positions"].tolist() == [35, 36]
    assert "sets k twice" in kimi("logits", *flags, "--policy", "k=4", "--policy", "k=2").err
    close(load_file(tmp_path / "out")["block_sum@4"], expected()["prompt37.hidden"][4, -2:], 2e-5)


PROCESS = """
import sys
from kimi_k3.offload import load
from programs import compilations
from safetensors.numpy import save_file
from sited import every_edit, sites
from tiny import K3, ids

address, index, out = sys.argv[1:]
model = load(K3, progress=False, coordinator=address, num_processes=2, process_id=int(index))
run = model.logits(ids(), capture=sites(model.config), edits=every_edit(model.config))
back = model.gradients(ids(), metric=lambda logits: logits[-1, 3], wrt="embedding")
save_file({"logits": run.logits, **run.captured, "gradient": back.gradients["embedding"]}, f"{out}/{index}")
"""


@slow
def test_two_processes(tmp_path):
    env, address = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2] / "support")}, free_address()
    processes = [subprocess.Popen([sys.executable, "-P", "-c", PROCESS, address, n, tmp_path], env=env) for n in "01"]
    assert [process.wait(600) for process in processes] == [0, 0]
    config, weights = in_memory()
    gradient = jax.grad(
        lambda zeros: forward(config, weights, ids(), edits=Edit("embedding", lambda v, at: v + zeros)).logits[-1, 3]
    )
    true = truth("k3-tiny", ids(), edits=every_edit(config)) | {"gradient": gradient(jnp.zeros((37, 56)))}
    for index in "01":
        assert_agree(load_file(tmp_path / index), true, 2e-4)
