"""A model whose layers have different numbers of experts. The truth is the whole model under the mask that made it."""

import json
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
from sited import assert_agree
from studies import corpus
from tiny import K3, close, edit_json, ids, nvidia, on_instruction_set, quiet, squeezed

from kimi_k3 import Edit, K3Error, forward
from kimi_k3.experiments import ablate, prune, routing
from kimi_k3.offload import load_weights

COUNTS = [0, 5, 20, 4, 31, 9, 17, 6, 12]
KEPT = {n: sorted(np.random.default_rng(n).permutation(32)[:count].tolist()) for n, count in enumerate(COUNTS) if n}
KEEP = "keep=" + "+".join(f"{layer}:{expert}" for layer, experts in KEPT.items() for expert in experts)


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    folder = tmp_path_factory.mktemp("uneven")
    (folder / "mask.json").write_text(json.dumps({"format": "kimi-k3-mask", "version": 1, "kept": KEPT}))
    return prune(K3, folder / "mask.json", out=folder / "model", progress=False).out


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("options", "spare_bytes"),
    [
        ({}, 0),
        ({"backbone": "int8"}, 10**8),
        slow({"kernels": "jax"}, 0),
        slow({"gpu": "apple"}, 0),
        slow({"gpu": "nvidia"}, 0),
        slow({"gpu": "nvidia"}, 10**9),
    ],
)
def test_logits_and_decoding(monkeypatch, uneven, options, spare_bytes):
    """With room to spare, a GPU has its experts in stacks."""
    if "gpu" in options and not nvidia():
        options = {}
    elif options.get("gpu") == "nvidia":
        on_instruction_set("cuda", monkeypatch)
    model, whole = squeezed(spare_bytes, uneven, **options), quiet(policy=KEEP, **options)
    result, truth = model.logits(ids()), whole.logits(ids())
    close(result.logits, truth.logits, 1e-4)
    renumbered = [np.take(KEPT[layer], chosen) for layer, chosen in zip(KEPT, result.expert_ids, strict=True)]
    np.testing.assert_array_equal(renumbered, truth.expert_ids)
    ours, theirs = (one.generate(ids(), max_tokens=6, ignore_eos=True).token_ids for one in (model, whole))
    assert ours == theirs


@pytest.mark.slow
def test_forward_and_gradients(uneven):
    whole = quiet(policy=KEEP)
    close(forward(*load_weights(uneven), ids()).logits, whole.logits(ids()).logits, 1e-3)
    asked = {"metric": lambda logits: logits[-1].max(), "wrt": "embedding,expert_weights"}
    assert_agree(squeezed(10**6, uneven).gradients(ids(), **asked).gradients, whole.gradients(ids(), **asked).gradients)


def test_all_layers_have_one_shape_and_so_share_their_programs(uneven):
    blocks = quiet(uneven).runtime.index.backbone[3:18:2]
    assert len({(block.capacity, block.tree.router.gate.shape) for block in blocks}) == 1
    assert len({block.nbytes for block in blocks}) == 8


def test_an_expert_that_a_layer_lacks_is_never_chosen(uneven):
    model = quiet(uneven)
    result = model.logits(ids(), policy="random", capture="router_affinity@1")
    assert result.expert_ids.max(axis=(1, 2)).tolist() == [count - 1 for count in COUNTS[1:]]
    assert (result.captured["router_affinity@1"] > 0).sum(axis=0).tolist() == [37] * 5 + [0] * 26

    def the_sixth(config, scores):
        return jnp.full((len(scores.affinity), 1), 5), scores.affinity[:, :1]

    for options, message in [
        ({"policy": the_sixth}, "an expert that layer 1 does not have"),
        ({"edits": Edit("expert_ids@3", lambda chosen, at: chosen + 1)}, "an expert that layer 3 does not have"),
        ({"policy": "mask=1:5"}, "does not have expert 5 in layer 1"),
        ({"policy": "mask=3:0"}, "leaves layer 3 fewer than 4"),
        ({"top_k": 5}, "from 1 to 4, the fewest experts in a layer"),
    ]:
        with pytest.raises(K3Error, match=message):
            model.logits(ids(), **options)


@pytest.mark.slow
def test_a_softmax_is_over_the_layers_own_experts(uneven, tmp_path):
    folder = tmp_path / "softmax"
    shutil.copytree(uneven, folder)
    edit_json(folder / "config.json", lambda config: config["text_config"].update(moe_router_activation_func="softmax"))
    affinity = quiet(folder).logits(ids(), capture="router_affinity@1").captured["router_affinity@1"]
    close(affinity[:, :5].sum(axis=1), 1, 1e-6)


def test_a_routing_study_counts_each_layers_own_experts(uneven, tmp_path):
    result = routing(uneven, corpus(tmp_path, [ids("prompt150")]), out=tmp_path / "out", mask_share=0.5, progress=False)
    assert np.bincount(result.tables["experts"]["layer"]).tolist() == COUNTS
    third = result.tables["layers"].to_pylist()[2]
    assert (third["unused"], third["entropy_bits"]) == (0, 2)
    assert "4 of 4 to 31 experts" in (result.out / "report.html").read_text()
    masked = json.loads((result.out / "mask.json").read_text())["masked"]
    assert [len(masked[str(layer)]) for layer in KEPT] == [1, 10, 0, 15, 4, 8, 2, 6]
    assert all(expert < COUNTS[int(layer)] for layer, experts in masked.items() for expert in experts)


@pytest.mark.slow
def test_arms_are_those_of_the_whole_model_under_the_mask(uneven, tmp_path):
    path, terms = corpus(tmp_path, [ids("prompt150")]), ["k=2", "k@4=3,share=0.8"]
    ours = ablate(uneven, path, arms=terms, out=tmp_path / "ours", progress=False)
    masked = [f"{term},{KEEP}" for term in terms]
    theirs = ablate(K3, path, policy=KEEP, arms=masked, out=tmp_path / "theirs", progress=False)
    close(*([arm["kl_mean"] for arm in result.summary["arms"]] for result in (ours, theirs)), 1e-4)
