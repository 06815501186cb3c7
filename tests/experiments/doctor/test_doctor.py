import json
import shutil

import numpy as np
import pytest
from command import kimi
from programs import altering
from tiny import K3, all_tensors, edit_json, single_file

from kimi_k3 import forward
from kimi_k3.experiments.doctor import selfcheck
from kimi_k3.kernels import library
from kimi_k3.offload import load_weights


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


@pytest.mark.slow
@pytest.mark.parametrize(("favourite", "status"), [(17374, 0), (17375, 1)])
def test_the_known_answer(reference, tmp_path, favourite, status):
    """A small model with K3's tokenizer, whose head is made to favour one token after the prompt."""
    tensors, folder, prompt = all_tensors(K3), tmp_path / "model", [1008, 10484, 318, 15383, 387]
    embedding, head = (next(name for name in tensors if part in name) for part in ("embed_tokens", "lm_head"))
    tensors[embedding] = np.resize(tensors[embedding], (163_840, 56))
    config, weights = load_weights(K3)
    tensors[head] = np.zeros_like(tensors[embedding])
    tensors[head][favourite] = forward(config, weights, np.array(prompt) % config.vocabulary).final_hidden[-1]
    edit_json(single_file(folder, tensors) / "config.json", lambda raw: raw["text_config"].update(vocab_size=163_840))
    for name in ("tiktoken.model", "tokenizer_config.json"):
        shutil.copy(reference / "release" / name, folder)
    run = kimi("doctor", "--model", folder, "--known_answer", "--json")
    answer = json.loads(run.out)["known_answer"]
    assert (run.status, answer["prompt_ids"], answer["best_ids"][0]) == (status, prompt, favourite)
    assert ("DOES NOT MATCH" in kimi("doctor", "--model", folder, "--known_answer").out) == bool(status)


def test_the_known_answer_is_not_asked_of_another_model():
    run = kimi("doctor", "--model", "k3-nano", "--known_answer")
    assert (run.status, "another vocabulary" in run.err) == (2, True)
