"""A new kind of attention takes one file, such as this one. Nothing else in the project knows of it."""

import json
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from decoding import answered, ask
from jax.tree_util import register_dataclass
from sited import assert_agree
from tiny import K3, LAYER, all_tensors, close, expected, ids, quiet, single_file

from kimi_k3 import Config, Edit, forward
from kimi_k3.kernels import Matrix, matmuls
from kimi_k3.mixers import MIXERS, Mixer, State
from kimi_k3.mixers.interface import Workspace
from kimi_k3.offload import load_weights
from kimi_k3.offload.generation.drafts import Draft
from kimi_k3.segments import each_segment, stacked, unstacked

HEADS, SIZE = 2, 8
TOY_LAYERS = (1, 3)  # in the places of a KDA layer and of an MLA layer


@register_dataclass
@dataclass(frozen=True)
class Average(State):
    values: jax.Array  # [heads, size]


class Projected(NamedTuple):
    value: jax.Array
    rate: jax.Array


@register_dataclass
@dataclass(frozen=True)
class MovingAverage(Mixer):
    """Each head moves its average toward each token's value, at a rate that the token gives."""

    name = "toy"
    site_names = ("toy_rate",)

    value: Matrix
    rate: Matrix
    output: Matrix

    def project(self, config, x):
        return Projected(*matmuls(x, self.value, self.rate))

    def attend(self, config, projected, segments, states, sites):
        rates = sites("toy_rate", 0.3 * jax.nn.sigmoid(projected.rate.astype(jnp.float32)))[..., None]

        def step(average, token):
            value, rate = token
            average += rate * (value - average)
            return average, average

        def one_sequence(state, tokens):
            last, averages = jax.lax.scan(step, state.values, tokens)
            return Average(last), averages

        before = states or [self.init_state(config, 0, jnp.float32)] * len(segments.table)
        tokens = projected.value.reshape(-1, HEADS, SIZE), rates
        after, averages = each_segment(one_sequence, segments, stacked(before), tokens)
        return sites("attn_heads", averages).reshape(segments.rows, -1), states and unstacked(after)

    @classmethod
    def specs(cls, config, scope):
        return cls(
            scope.matrix("v_proj", HEADS * SIZE, config.width),
            scope.matrix("rate_proj", HEADS, config.width),
            scope.matrix("o_proj", config.width, HEADS * SIZE),
        )

    @staticmethod
    def init_state(config, capacity, dtype):
        return Average(jnp.zeros((HEADS, SIZE), jnp.float32))

    @staticmethod
    def head_shape(config):
        return HEADS, SIZE

    @staticmethod
    def site_shapes(config, keys):
        return ((HEADS,),)

    @staticmethod
    def state_floats(config, capacity):
        return HEADS * SIZE

    @staticmethod
    def workspace(config, kernels, rows, capacity):
        return Workspace(3 * HEADS * SIZE, 4 * rows * HEADS * SIZE, 16 * rows * HEADS * SIZE)


del MIXERS["toy"]  # until this file's tests run, since pytest imports every file first


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    """k3-tiny, with two layers of the new kind."""
    from_dict = Config.from_dict

    def with_toy_layers(raw):
        config = from_dict(raw)
        return replace(config, mixers=tuple("toy" if n in TOY_LAYERS else old for n, old in enumerate(config.mixers)))

    width = from_dict(json.loads((K3 / "config.json").read_text())).width
    replaced = tuple(f"{LAYER}.{layer}.self_attn." for layer in TOY_LAYERS)
    tensors = {name: array for name, array in all_tensors(K3).items() if not name.startswith(replaced)}
    rng = np.random.default_rng(0)
    shapes = {"v_proj": (HEADS * SIZE, width), "rate_proj": (HEADS, width), "o_proj": (width, HEADS * SIZE)}
    for prefix in replaced:
        tensors |= {f"{prefix}{name}.weight": rng.normal(0, 0.3, shape).astype("f4") for name, shape in shapes.items()}
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(MIXERS, "toy", MovingAverage)
        patch.setattr(Config, "from_dict", with_toy_layers)
        yield single_file(tmp_path_factory.mktemp("toy") / "model", tensors)


def generated(model, prompt, count=12, **options):
    return model.generate(prompt, max_tokens=count, ignore_eos=True, **options)


@pytest.mark.slow
def test_it_decodes_as_forward_computes_it_and_has_its_sites(toy):
    result = generated(quiet(toy), ids("prompt5"), capture=["toy_rate", "attn_heads@3", "lens@8"])
    tokens = np.array([*ids("prompt5"), *result.token_ids[:-1]])
    truth = forward(*load_weights(toy), tokens, capture=["toy_rate", "attn_heads@3", "lens@8"])
    assert result.token_ids == truth.logits[4:].argmax(axis=1).tolist()
    assert result.token_ids != expected()["prompt5.greedy_ids"][:12].tolist()
    assert set(result.captured) == {"toy_rate@1", "toy_rate@3", "attn_heads@3", "lens@8"}
    assert_agree(result.captured, truth.captured)


@pytest.mark.parametrize("right", [0, 2])
def test_its_rejected_drafts_are_taken_back(toy, monkeypatch, right):
    plain = answered(quiet(toy), ids("prompt5"), 12)

    def propose(self, tokens, most, cost):
        following = plain.tokens[len(tokens) :][:most]
        return [(token + (place >= right)) % 280 for place, token in enumerate(following)]

    monkeypatch.setattr(Draft, "propose", propose)
    model = quiet(toy, draft="ngram", draft_tokens=3)
    stats = model.runtime.run([request := ask(model, ids("prompt5"), 12)])
    assert request.scores == plain.scores
    assert right <= stats.accepted_tokens < stats.draft_tokens


def test_it_resumes_from_the_prefix_cache_and_from_saved_state(toy, tmp_path):
    whole = answered(quiet(toy), ids("prompt5"), 12)
    model = quiet(toy)
    generated(model, ids("prompt5"), 4, reuse=True)
    model.save_state(tmp_path / "state")
    (another := quiet(toy)).load_state(tmp_path / "state")
    for resumed in model, another:
        request = answered(resumed, whole.tokens[:9], 8, reuse=True)
        assert (request.cached_tokens, request.token_ids) == (8, whole.token_ids[4:])
        close([score.logprob for score in request.scores], [score.logprob for score in whole.scores[4:]], 1e-4)


@pytest.mark.slow
def test_it_has_gradients_across_chunks(toy):
    prompt, wrt = ids("prompt150")[:131], ["embedding", "toy_rate@3"]
    found = quiet(toy).gradients(prompt, metric=lambda logits: logits[-1, 7], wrt=wrt)
    config, weights = load_weights(toy)

    def metric(zeros):
        probes = [Edit(key, lambda value, at, added=added: value + added) for key, added in zeros.items()]
        return forward(config, weights, prompt, edits=probes).logits[-1, 7]

    value, truth = jax.value_and_grad(metric)(jax.tree.map(jnp.zeros_like, found.gradients))
    close(found.value, value, 1e-4)
    assert np.abs(truth["toy_rate@3"][120:128]).min() > 0  # which reaches the metric only through the state
    assert_agree(found.gradients, truth)
