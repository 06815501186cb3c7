import json

import pytest
from command import kimi
from programs import altering

from kimi_k3.experiments.doctor import selfcheck
from kimi_k3.kernels import library


@pytest.mark.slow
def test_every_path_agrees_with_the_stored_outputs(home):
    run = kimi("doctor", "--device", "cpu", "--json")
    report = json.loads(run.out)
    assert (run.status, report["passed"], report["backend"], report["home"]) == (0, True, "cpu", str(home))
    assert report["kernels"] == [library.instruction_sets()[0], "jax"]
    assert len({(check["kernels"], check["numerics"], check["backbone"]) for check in report["checks"]}) == 12


@pytest.fixture
def one_backbone(monkeypatch):
    monkeypatch.setattr(selfcheck, "BACKBONES", ["original"])


@pytest.mark.slow
def test_a_hidden_bf16_pass_fails_exact_and_a_lost_expert_fails_approx(one_backbone):
    def in_bf16(unembed, head, x, so_far):
        return unembed(head, x.astype("bfloat16").astype(x.dtype), so_far)

    with altering("checked_unembed", in_bf16):
        assert [check.passed for check in selfcheck.check_paths("cpu", ["tuned"])] == [False, True]
    with altering("add_terms", lambda add, terms, *rest: add(terms.at[0].set(0), *rest)):
        _, approx = selfcheck.check_paths("cpu", ["tuned"])
    assert approx.prompt_error < approx.limit < approx.decoding_error
    assert not approx.passed


def test_a_path_that_does_not_compile_is_reported_with_its_cause():
    def refuse(*_):
        raise RuntimeError("failed to legalize operation")

    with altering("begin", refuse):
        run = kimi("doctor", "--device", "cpu")
    assert run.status == 1
    assert run.out.count("failed to legalize operation") == run.out.count("FAILED") == 12
