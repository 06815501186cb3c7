import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sited import assert_agree, in_memory, sites
from tiny import K3, close, expected, ids

from kimi_k3 import Capture, Edit, K3Error, TopK, forward, init_state, route
from kimi_k3.kernels import matmul
from kimi_k3.offload import load_prompt, load_weights
from kimi_k3.site_table import parse_site, shape_of

pytestmark = pytest.mark.usefixtures("unoptimised")
CONFIG, WEIGHTS = in_memory()


@pytest.fixture(scope="module")
def run():
    return forward(CONFIG, WEIGHTS, ids(), capture=sites(CONFIG))


def test_every_site_has_its_shape_and_the_oracles_values(run):
    for name in sites(CONFIG):
        for layer in parse_site(CONFIG, name)[1]:
            value = run.captured[name if name in ("embedding", "final") else f"{name}@{layer}"]
            assert value.shape == (37, *shape_of(CONFIG, name, layer, k=4, keys=37))
    assert len(sites(CONFIG)) == 23
    close(np.stack([run.captured[f"block_sum@{n}"] for n in range(9)]), expected()["prompt37.hidden"], 2e-5)
    close(run.captured["final"], expected()["prompt37.final_hidden"], 3e-4)
    chosen = np.sort([run.captured[f"expert_ids@{n}"] for n in CONFIG.moe_layers])
    np.testing.assert_array_equal(chosen, expected()["prompt37.router_ids"])


def test_sites_are_what_their_names_say(run):
    at, layer = {key.removesuffix("@3"): value for key, value in run.captured.items()}, WEIGHTS.layers[3]
    close(at["block_sum"], at["block_sum@2"] + at["attn_out"] + at["mlp_out"], 1e-5)
    close(at["block_sum@4"], at["attn_out@4"] + at["mlp_out@4"], 1e-5)  # a block begins
    close(at["attn_out"], matmul(at["attn_heads"].reshape(37, -1), layer.attention.mixer.output), 1e-5)
    close(at["latent_out"], (at["expert_weights"][..., None] * at["expert_out"]).sum(axis=1), 1e-5)
    close(at["lens@8"], at["final"], 1e-6)
    close(at["attn_mix"].sum(axis=1), 1, 1e-6)
    close(at["mla_pattern"].sum(axis=2), 1, 1e-6)
    assert not np.triu(at["mla_pattern"][:, 0], 1).any()
    assert -5 <= at["kda_decay@2"].min() < at["kda_decay@2"].max() <= 0 < at["kda_beta@2"].min()
    routing = route(CONFIG, TopK(), layer.feed_forward.router, at["mlp_in"], 3)
    close(routing.scores.affinity, at["router_affinity"], 1e-6)
    np.testing.assert_array_equal(routing.ids, at["expert_ids"])


@pytest.mark.slow
def test_ready_edits(run):
    before, direction = np.asarray(run.captured["attn_out@1"]), np.linspace(-1, 2, 56)
    other = np.arange(37 * 56, dtype=np.float32).reshape(37, 56) / 999

    def after(edit):
        return np.asarray(forward(CONFIG, WEIGHTS, ids(), capture="attn_out@1", edits=edit).captured["attn_out@1"])

    def only(rows, values):
        return np.where(np.isin(np.arange(37), rows)[:, None], values, before)

    close(after(Edit.add("attn_out@1", direction, positions=[3, 5])), only([3, 5], before + direction), 1e-5)
    close(after(Edit.zero("attn_out@1", positions=slice(4, 9, 2))), only([4, 6, 8], 0), 1e-5)
    close(after(Edit.zero("attn_out@1", index=7)), before * (np.arange(56) != 7), 1e-5)
    close(after(Edit.replace("attn_out@1", {"attn_out@1": other[:20]})), only(range(20), other), 1e-5)
    close(after(Edit.replace("attn_out@1", other[[30, 2]], positions=[30, 2])), only([2, 30], other), 1e-5)
    close(after(Edit.replace("attn_out@1", other[3:6], positions=slice(3, 6))), only([3, 4, 5], other), 1e-5)
    with pytest.raises(K3Error, match="would choose expert 0"):
        Edit.zero("expert_ids@1")
    with pytest.raises(K3Error, match="all zeros"):
        Edit.project_out("attn_out@1", 0 * direction)
    with pytest.raises(K3Error, match="too long to square"):
        Edit.project_out("attn_out@1", 1e25 * jnp.asarray(direction))
    projected = after(Edit.project_out("attn_out@1", direction))
    close(projected, before - np.outer(before @ direction, direction) / (direction @ direction), 1e-5)


@pytest.mark.slow
def test_under_jit_vmap_and_grad():
    def steered(strength):
        edit = Edit("mlp_out@7", lambda value, at: value + strength)
        output = forward(CONFIG, WEIGHTS, ids("prompt5"), edits=[edit], capture=Capture("mlp_out@7", positions=-1))
        return output.logits[-1, 3], output.captured["mlp_out@7"]

    (values, captured), slopes = jax.jit(jax.vmap(jax.value_and_grad(steered, has_aux=True)))(
        jnp.array([-1e-3, 0, 1e-3])
    )
    close(captured[2] - captured[1], np.full((1, 56), 1e-3), 1e-6)
    assert float(slopes[1]) == pytest.approx(float(values[2] - values[0]) / 2e-3, rel=0.02)


@pytest.mark.slow
def test_positions_go_on_from_the_state():
    edits, seen = Edit.zero("attn_out@1", positions=[4]), []

    def policy(config, scores):
        seen.append((scores.tokens.tolist(), scores.positions.tolist()))
        return TopK()(config, scores)

    whole = forward(CONFIG, WEIGHTS, ids("prompt5"), edits=edits)
    state = forward(CONFIG, WEIGHTS, ids("prompt5")[:4], init_state(CONFIG, 8)).state
    close(forward(CONFIG, WEIGHTS, ids("prompt5")[4:], state, edits=edits).logits, whole.logits[4:], 1e-4)
    forward(CONFIG, WEIGHTS, ids("prompt5")[4:], state, policy=policy)
    assert seen[0] == ([ids("prompt5")[4]], [4])


@pytest.mark.slow
def test_images():
    config, weights = load_weights(K3, vision=True)
    prompt, images = load_prompt(K3, expected()["image.input_ids"].tolist(), [K3 / "image.png"])
    close(forward(config, weights, prompt, images=images).logits, expected()["image.logits"], 1e-3)
    with pytest.raises(K3Error, match="vision=True"):
        forward(CONFIG, WEIGHTS, prompt, images=images)


@pytest.mark.slow
def test_the_tuned_kernels_have_the_same_gradient_for_weights_too():
    def gradient(weights):
        own = jax.grad(lambda w: forward(CONFIG, w, ids("prompt5")).logits[-1, 3], allow_int=True)(weights)
        parts = (
            own.embedding,
            own.head.values,
            own.layers[3].attention.mixer.expand.values,
            own.layers[1].attention.after.norm,
        )
        return {str(n): np.asarray(part, np.float32) for n, part in enumerate(parts)}

    assert_agree(gradient(in_memory(kernels="auto")[1]), gradient(WEIGHTS), 5e-3)  # they are bf16


@pytest.mark.parametrize(
    ("text", "layers"), [("kda_beta@2-5", [2, 4, 5]), (" MLP_out @ 8", [8]), ("expert_ids", list(range(1, 9)))]
)
def test_layers(text, layers):
    assert parse_site(CONFIG, text)[1] == layers
