"""A new back end takes one file, such as this one. Nothing else in the project knows of it."""

import jax.numpy as jnp
import numpy as np
import pytest
from programs import names_of_programs
from sited import assert_agree
from tiny import close, expected, ids, quiet

from kimi_k3 import K3Error, moe
from kimi_k3.kernels import Kernels, with_kernels
from kimi_k3.kernels.formats import dequantize
from kimi_k3.offload.api import settings
from kimi_k3.offload.machine.backend import Backend, Sum
from kimi_k3.offload.machine.compiled import compiled
from kimi_k3.offload.memory import footprint


def multiply(x, matrices):
    return [jnp.dot(x, dequantize(matrix).T, precision="highest") for matrix in matrices]


def multiply_transposed(x, matrix):
    return jnp.dot(x, dequantize(matrix), precision="highest")


KERNELS = Kernels("toy", multiply=multiply, multiply_transposed=multiply_transposed)


@compiled(static_argnames="config")
def toy_expert(config, packed, z, shares, total):
    return total + shares[:, None] * moe.expert(config, with_kernels(packed.unpack(), KERNELS), z)


class EveryRow:
    """Each expert meets every row, with a weight of 0 where it was not chosen."""

    any_order = False

    def __init__(self, config, works):
        self.config, self.works, self.inputs, self.totals = config, works, [], []

    def put_input(self, place, z):
        self.inputs.append(z)
        self.totals.append(jnp.zeros(z.shape, jnp.float32))

    def apply(self, arrived):
        for expert, packed in arrived.items():
            for place, work in enumerate(self.works):
                shares = np.pad((work.weights * (work.ids == expert)).sum(axis=1), (0, work.rows - len(work.ids)))
                self.totals[place] = toy_expert(self.config, packed, self.inputs[place], shares, self.totals[place])
        return self.totals

    def get_sum(self, place):
        return Sum(self.totals[place], None)


class ToyBackend(Backend):
    decoding_stacks = (4,)

    def joins_stages(self, is_decoding):
        return is_decoding

    def batch(self, config, works, piece_rows):
        return EveryRow(config, works)

    def workspace_bytes(self, config, rows, top_k, expert_bytes, on_gpu):
        return footprint.workspace_bytes(config, rows) + footprint.decoded_bytes(config)


TOY = ToyBackend(KERNELS, KERNELS)


@pytest.fixture
def model(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(settings, "choose_backend", lambda platform: TOY)
        return quiet()


@pytest.mark.slow
def test_it_reads_prompts_and_decodes_as_the_oracle_does(model):
    result = model.logits(ids("prompt37"))
    assert result.variant.kernels == "toy"
    close(result.logits, expected()["prompt37.logits"], 1e-3)
    with names_of_programs(names := []):
        batch = model.generate_batch([ids("prompt5"), ids("prompt37")], max_tokens=6, ignore_eos=True)
    for prompt, generation in zip(("prompt5", "prompt37"), batch, strict=True):
        assert generation.token_ids == expected()[f"{prompt}.greedy_ids"][:6].tolist()
    assert {"toy_expert", "attention_half", "route_and_prepare"} <= set(names)
    assert names.count("attend") == model.config.layers  # for the prompts: it asked for decoding's stages to be joined


def test_its_saved_state_is_not_taken_for_anothers(model, tmp_path):
    model.generate(ids("prompt5"), max_tokens=1, reuse=True)
    model.save_state(tmp_path / "state")
    with pytest.raises(K3Error, match="toy kernels"):
        quiet().load_state(tmp_path / "state")


@pytest.mark.slow
def test_it_has_gradients(model):
    options = {"metric": lambda logits: logits[-1, 7], "wrt": ["embedding"]}
    ours, theirs = (each.gradients(ids("prompt5"), **options).gradients for each in (model, quiet()))
    assert_agree(ours, theirs)
