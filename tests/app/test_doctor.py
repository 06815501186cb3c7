import json

import numpy as np
import pytest
from command import kimi

from kimi_k3.experiments import selfcheck
from kimi_k3.kernels import cpu
from kimi_k3.offload import stages


@pytest.mark.slow
def test_every_path_agrees_with_the_stored_outputs(home):
    run = kimi("doctor", "--device", "cpu", "--json")
    report = json.loads(run.out)
    assert (run.status, report["passed"], report["backend"], report["home"]) == (0, True, "cpu", str(home))
    assert report["kernels"] == [cpu.instruction_sets()[0], "jax"]
    assert len({(check["kernels"], check["numerics"], check["backbone"]) for check in report["checks"]}) == 8


@pytest.fixture
def one_backbone(monkeypatch):
    monkeypatch.setattr(selfcheck, "BACKBONES", ["original"])


@pytest.mark.slow
def test_a_hidden_bf16_pass_fails_exact_and_a_lost_expert_fails_approx(monkeypatch, one_backbone):
    unembed, blend = stages.unembed, stages.blend
    with monkeypatch.context() as patch:
        patch.setattr(stages, "unembed", lambda head, x: unembed(head, x.astype("bfloat16").astype(x.dtype)))
        assert [check.passed for check in selfcheck.check_paths("cpu", ["tuned"])] == [False, True]
    monkeypatch.setattr(
        stages, "blend", lambda outputs, shares: blend(outputs, np.asarray(shares) * (np.arange(16) > 0))
    )
    _, approx = selfcheck.check_paths("cpu", ["tuned"])
    assert approx.prompt_error < approx.limit < approx.decoding_error
    assert not approx.passed


def test_a_path_that_does_not_compile_is_reported_with_its_cause(monkeypatch):
    def refuse(*_):
        raise RuntimeError("failed to legalize operation")

    monkeypatch.setattr(stages, "begin", refuse)
    run = kimi("doctor", "--device", "cpu")
    assert run.status == 1
    assert run.out.count("failed to legalize operation") == run.out.count("FAILED") == 8
