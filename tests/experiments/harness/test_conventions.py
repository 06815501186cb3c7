"""The harness's rules for tokens, and its command line."""

import json
import subprocess
from types import SimpleNamespace

import pytest
from command import EXECUTABLE, kimi

from kimi_k3.experiments.harness import HarnessModel


@pytest.fixture(scope="module")
def harness():
    return HarnessModel.create_from_arg_string("progress=False,device=cpu", {"device": "cuda:7", "batch_size": "auto"})


def scores(harness, *pairs):
    return [score for score, _ in harness.loglikelihood([SimpleNamespace(args=pair) for pair in pairs])]


@pytest.mark.parametrize("pair", [("She opened th", "e"), ("She opened th", "e door"), ("She opened ", "the door")])
def test_a_continuation_that_merges_with_its_context_is_scored_whole(harness, pair):
    context, continuation = harness._encode_pair(*pair)
    assert harness.model.tokenizer.decode(context + continuation) == "".join(pair)
    assert context == harness.tok_encode(pair[0].rstrip()) and scores(harness, pair)[0] < -0.01


def test_an_empty_context_is_bos_as_for_the_harnesss_own_models(harness):
    control, ids = harness.model.tokenizer.control, harness.tok_encode("It was")
    asked = ([(None, [control[name]], ids)] for name in ("[BOS]", "[EOS]"))
    after_bos, after_eos = (harness._loglikelihood_tokens(one)[0][0] for one in asked)
    assert scores(harness, ("", "It was")) == [after_bos] != [after_eos]
    assert harness.loglikelihood_rolling([SimpleNamespace(args=("It was",))]) == [after_bos]
    assert scores(HarnessModel(progress=False, prefix_token_id=control["[EOS]"]), ("", "It was")) == [after_eos]


@pytest.mark.slow
def test_the_command_passes_its_arguments_on(tmp_path):
    rows = [{"text": "She opened the", "choices": [" door", " import"], "label": 0}]  # model-written
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {"task": "mine", "output_type": "multiple_choice", "dataset_path": "json", "test_split": "test"}
    task["dataset_kwargs"] = {"data_files": {"test": str(tmp_path / "rows.jsonl")}}
    task |= {"doc_to_text": "text", "doc_to_choice": "choices", "doc_to_target": "label", "target_delimiter": ""}
    (tmp_path / "mine.yaml").write_text(json.dumps(task))
    usual = "--tasks", tmp_path / "mine.yaml", "--device", "cuda:0", "--batch_size", 8, "--trust_remote_code"
    own = "--model", "k3-nano", "--model_args", "top_k=4", "--output_path", tmp_path / "out"
    run = subprocess.run([EXECUTABLE, "eval", *map(str, usual + own)], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    [results] = (json.loads(path.read_text()) for path in tmp_path.glob("out/**/results*.json"))
    assert (results["results"]["mine"]["acc,none"], results["config"]["variant"]["top_k"]) == (1, 4)
    assert "|mine" in run.stdout
    for flags, cause in (["--model_args", "dtype=half"], "dtype is not"), (["--policy", "bits=2"], "not a term"):
        run = kimi("eval", *usual, *flags)
        assert run.status == 2 and cause in run.err
