from dataclasses import replace

import numpy as np
import pytest
from tiny import close

from kimi_k3 import K3Error, TopK
from kimi_k3.experiments.bench.synthetic import K3
from kimi_k3.kernels import Dense
from kimi_k3.router import RouterWeights, route


def routed(logits, k, bias=0.0, **switches):
    config = replace(K3, moe=replace(K3.moe, experts=len(logits), **switches))
    weights = RouterWeights(Dense(np.eye(len(logits), dtype=np.float32)), np.float32(bias))
    routing = route(config, TopK(k), weights, np.array([logits], np.float32), layer=1)
    return routing.ids[0].tolist(), routing.weights[0]


def test_the_bias_chooses_but_does_not_weigh():
    chosen, weights = routed([0, 0, 3], 2, bias=[2, 1, 0])
    assert chosen == [0, 1]
    close(weights, [0.5, 0.5], 1e-6)


def test_softmax_without_renormalising():
    close(routed(np.log([1, 3, 4]), 2, softmax=True, renormalize=False, scaling=2.0)[1], [1, 0.75], 1e-6)


def test_only_the_best_groups_are_eligible():
    assert routed([9, -9, 1, 2], 2, groups=2, top_groups=1)[0] == [3, 2]


@pytest.mark.parametrize("k", [0, -1, 4])
def test_k_must_fit(k):
    with pytest.raises(K3Error, match="from 1 to 3"):
        routed([0, 0, 0], k)


def test_route_takes_a_function_and_not_terms():
    with pytest.raises(K3Error, match="policy must be a function"):
        route(K3, "k=2", None, np.zeros((1, 3)), 1)
