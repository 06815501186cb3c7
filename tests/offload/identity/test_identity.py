"""What stored work knows a policy or an edit by."""

import json
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from changes import FAMILIES, NUDGED, VECTOR, evidence_of, policy, spec_of
from tiny import DATA, quiet

from kimi_k3 import Edit, TopK, edits, policies, router
from kimi_k3.offload.identity.evidence import Evidence
from kimi_k3.offload.identity.functions import edits_identity, policy_identity, spec_evidence

STORED = {name: Evidence(**fields) for name, fields in json.loads((DATA / "evidence.json").read_text()).items()}


@pytest.fixture
def runtime():
    return quiet(kernels="jax", device="cpu").runtime


def digests(runtime, given):
    """A study's, and that of saved state."""
    config = runtime.config
    spec = runtime.spec.with_routing(config, None, given) if isinstance(given, str) else spec_of(runtime, given)
    identity = edits_identity(config, spec) if spec.edits else policy_identity(config, spec.policy)
    return identity.digest, runtime.variant(spec).digest


def test_a_built_in_policy_is_known_by_what_its_terms_mean(runtime):
    alike = ["k@1-4=2,mask=3:1+5:2", "mask=5:2+3:1,k@0-2=2,k@3-4=2", "k=2,k@5-8=4,mask=3:1,mask=5:2,share=1"]
    assert len({digests(runtime, terms) for terms in alike}) == 1
    others = ["k=2", "k=3", "k@1-4=2", "share=0.7", "share=0.71", "share@3=0.7", "renormalize=off", "random=0"]
    others += ["random=1", "mask=3:1", "mask=3:2", "mask=4:1"]
    assert len({digests(runtime, terms)[0] for terms in others}) == len(others)


def test_what_is_built_in_keeps_its_digest_when_its_operations_change(runtime, monkeypatch):
    given = ["share=0.7", Edit.add("mlp_out@2", VECTOR, positions=3)]
    before = [digests(runtime, one) for one in given]
    monkeypatch.setattr(policies, "weigh", lambda *arguments: 1.0 * router.weigh(*arguments))
    monkeypatch.setattr(edits, "by_row", lambda flags, value: ~~flags[:, None])
    assert [digests(runtime, one) for one in given] == before


def test_a_ready_edit_is_known_by_its_arguments(runtime):
    by_layer = {"mlp_out@2": VECTOR, "mlp_out@3": NUDGED}
    assert len({digests(runtime, Edit.add("mlp_out@2", v)) for v in (VECTOR, VECTOR.tolist(), by_layer)}) == 1
    others = [
        Edit.add("mlp_out@2", VECTOR),
        Edit.add("mlp_out@2", NUDGED),
        Edit.add("mlp_out@3", VECTOR),
        Edit.add("attn_out@2", VECTOR),
        Edit.project_out("mlp_out@2", VECTOR),
        *(Edit.add("mlp_out@2", VECTOR, positions=where) for where in (1, -1, [1, 2], slice(1, 3), slice(1, None))),
        *(Edit.zero("mlp_out@2", index=index) for index in (None, 0, 1)),
        *(Edit.replace("mlp_out@2", np.stack([VECTOR, NUDGED]), positions=where) for where in ([0, 1], [1, 0])),
        replace(Edit.zero("mlp_out@2"), function=lambda value, at: 2 * value),
    ]
    assert len({digests(runtime, edit) for edit in others}) == len(others)


def test_a_users_function_is_known_without_its_names(runtime):
    def mine(config, scores):
        @jax.jit
        def halve(weights):
            return {"half": weights / 2}

        chosen, weights = TopK()(config, scores)
        return chosen, halve(weights)["half"]

    def renamed(settings, given):
        routes = TopK()(settings, given)
        return routes[0], jax.jit(lambda x: {"less": x / 2})(routes[1])["less"]

    def squash(x):
        return jnp.tanh(x)

    def through(inner):
        return Edit("mlp_out@2", lambda value, at: jax.jit(inner)(value))

    assert digests(runtime, mine) == digests(runtime, renamed) != digests(runtime, policy())
    assert digests(runtime, through(squash)) == digests(runtime, through(lambda y: jnp.tanh(y)))
    assert digests(runtime, through(squash)) != digests(runtime, through(lambda x: jnp.sin(x)))


@pytest.mark.parametrize(
    "name", [name if name == "sign" else pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES]
)
def test_under_another_jax_a_function_is_told_from_its_neighbours(name):
    stored = STORED[name]._replace(jax="another")  # which it is, but where the tests run on jax 0.5.0
    verdicts = [evidence_of(function).continues(stored) for function in FAMILIES[name]]
    assert verdicts == [True] + [False] * (len(verdicts) - 1)


@pytest.mark.slow
def test_under_the_same_jax_only_a_change_of_our_router_lets_another_program_pass(runtime, monkeypatch):
    def plain(config, scores):
        return TopK()(config, scores)

    def almost(config, scores):
        chosen, weights = TopK()(config, scores)
        return chosen, jnp.nextafter(weights, 1)

    def evidence(function):
        return spec_evidence(runtime.config, spec_of(runtime, function))

    stored, digest, weigh = evidence(plain), digests(runtime, plain), router.weigh
    assert not evidence(almost).continues(stored)
    monkeypatch.setattr(router, "weigh", lambda *arguments: 1.0 * weigh(*arguments))
    assert digests(runtime, plain) != digest
    assert evidence(plain).continues(stored)
    assert not evidence(policy(scale=1.0)).continues(stored)
