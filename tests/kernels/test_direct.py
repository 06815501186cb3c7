"""Experts that are applied without XLA."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matrices import random_matrix

from kimi_k3 import moe
from kimi_k3.experiments.bench.synthetic import K3
from kimi_k3.kernels import library
from kimi_k3.kernels.cpu.direct import HostExpert, WeightedSum
from kimi_k3.offload.backends.cpu import DECODES_ON
from kimi_k3.ops import MLPWeights

SHAPES = {"mxfp4": (96, 64), "int8": (96, 64), "bf16": (64, 96)}
IDS = np.array([[3, 0, 1], [1, 1, 2]], np.int32)
WEIGHTS = np.array([[0.5, 2, 0], [1, -3, 0.25]], np.float32)


@pytest.mark.parametrize("caps", [None, (4.0, 25.0)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (jnp.bfloat16, 2e-2)])
def test_the_sum_is_the_models_in_whatever_order_the_experts_come(caps, dtype, tolerance):
    matrices = [[jax.device_get(random_matrix(f, *shape, seed)) for f, shape in SHAPES.items()] for seed in range(4)]
    x = np.random.default_rng(0).standard_normal((3, 64)).astype(dtype)  # the last row is padding

    def summed(*arrivals):
        own = WeightedSum(DECODES_ON[library.instruction_sets()[0]], x, IDS, WEIGHTS, caps or (None, None))
        with ThreadPoolExecutor(1) as thread:
            for experts in arrivals:
                own.start({expert: HostExpert(*matrices[expert]) for expert in experts}, thread).result()
        return own.total(), own.norms

    total, norms = summed([0, 1, 2, 3])
    np.testing.assert_equal(summed([2], [], [3, 1], [0]), (total, norms))
    outputs = np.stack([moe.expert(replace(K3, situ_caps=caps), MLPWeights(*own), x) for own in matrices])
    terms = WEIGHTS[..., None] * outputs[IDS, np.arange(2)[:, None]]
    np.testing.assert_allclose(total[:2], terms.sum(axis=1), atol=tolerance * abs(terms).max())
    np.testing.assert_allclose(norms, np.linalg.norm(terms, axis=-1), rtol=tolerance)
    assert not total[2].any()
