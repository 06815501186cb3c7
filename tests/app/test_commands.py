import json
import re
import signal
import subprocess
import sys

import numpy as np
import pytest
from command import EXECUTABLE, kimi
from safetensors import safe_open
from safetensors.numpy import load_file
from tiny import K3, add_tokenizer, by_number, close, expected, ids

from kimi_k3.offload.disk.files import File
from kimi_k3.offload.disk.sizes import parse_size

IDS = ",".join(map(str, ids("prompt5")))
GREEDY = expected()["prompt5.greedy_ids"].tolist()


def test_generate_as_json():
    run = kimi(
        "generate", "--model", K3, "--ids", IDS, "--max-tokens", 16, "--backbone=original", "--ignore-eos", "--json"
    )
    result = json.loads(run.out)
    assert (result["token_ids"], result["text"], result["variant"]["as_released"]) == (GREEDY, None, True)
    assert all(
        result["stats"][key] > 0 for key in ("prefill_seconds", "seconds_per_token", "disk_bytes", "peak_rss_bytes")
    )
    assert "Memory plan" in run.err


def test_generate_streams_and_names_its_variant(folder):
    arguments = "generate", "--model", add_tokenizer(folder), "--prompt", "[red]hello", "--max_tokens", 9
    run = kimi(*arguments)
    assert run.out == json.loads(kimi(*arguments, "--json").out)["text"] + "\n"
    assert re.search("int8 backbone.*differs from the released model", run.err)


def test_logits(tmp_path):
    assert kimi("logits", "--model", K3, "--ids", IDS, "--out", tmp_path / "out").status == 0
    saved = load_file(tmp_path / "out")
    close(saved["logits"], expected()["prompt5.logits"], 1e-3)
    chosen, weights = by_number(saved["expert_ids"], saved["expert_weights"])
    close(weights, expected()["prompt5.router_weights"], 2e-5)
    np.testing.assert_array_equal(chosen, expected()["prompt5.router_ids"])
    with safe_open(tmp_path / "out", "numpy") as file:
        assert (file.metadata()["version"], json.loads(file.metadata()["variant"])["backbone"]) == ("2", "original")


def test_tokenize_needs_only_the_tokenizer(tmp_path):
    run = kimi("tokenize", "--model", add_tokenizer(tmp_path), "--prompt", "hello", "--json")
    assert json.loads(run.out) == {"token_ids": [256, 257, 111]}


@pytest.mark.slow
def test_bench():
    assert "Floor" in kimi("bench", "--model", K3, "--tokens", 2).out


def test_flags_from_a_file(tmp_path):
    (tmp_path / "flags").write_text(f"--model={K3}\r\n--ids={IDS}\n\n--backbone=original\n--max_tokens=3\n")
    assert kimi("generate", f"--flagfile={tmp_path / 'flags'}").out == ",".join(map(str, GREEDY[:3])) + "\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", "--ids", "1,x"], "'x' is not an integer"),
        (["generate", "--ids", "999"], "out of range"),
        (["generate", "--ids", ""], "empty"),
        (["generate", "--prompt", ""], "empty"),
        (["generate"], "--prompt --ids"),
        (["generate", "--ids", "1", "--memory", "lots"], "not a size"),
        (["generate", "--ids", "1", "--memory", "1MB"], "minimum is"),
        (["generate", "--ids", "1", "--top_k", "0"], "top_k"),
        (["generate", "--flagfile=/no/such/file"], "/no/such/file"),
        (["logits", "--ids", "1", "--out", "/dev/null/file"], "/dev/null is not a folder"),
        (["tokenize", "--prompt", "a"], "tiktoken.model"),
        (["bench", "--layers", "10"], "from 1 to 9"),
    ],
)
def test_a_mistake_gets_one_message_and_status_2(arguments, message):
    run = kimi(*arguments, "--model", K3)
    assert (run.status, run.out, len(run.err.splitlines())) == (2, "", 1)
    assert message in run.err


@pytest.mark.slow
def test_the_stated_minimum_runs_and_bounds_the_process():
    command = [EXECUTABLE, "generate", "--model", K3, "--ids", IDS, "--json", "--memory"]
    refused = subprocess.run([*command, "1MB"], capture_output=True, text=True)
    assert refused.returncode == 2
    [minimum] = re.findall(r"minimum is (\S+B)", refused.stderr)
    result = json.loads(subprocess.run([*command, minimum], capture_output=True, check=True).stdout)
    assert result["stats"]["peak_rss_bytes"] <= parse_size(minimum)


@pytest.mark.slow
@pytest.mark.parametrize(("how", "status"), [("interrupt", 130), ("close", 141)])
def test_ctrl_c_and_a_closed_pipe_end_it_quietly(how, status):
    command = [EXECUTABLE, "generate", "--model", K3, "--ids", IDS, "--max_tokens=9999", "--ignore_eos"]
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would pass on "ignore"
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        signal.signal(signal.SIGINT, previous)
        assert process.stdout.read(20)
        process.send_signal(signal.SIGINT) if how == "interrupt" else process.stdout.close()
        assert process.wait(60) == status
        assert b"Traceback" not in process.stderr.read()


INTERRUPTED = """
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would pass on "ignore"
sys.addaudithook(lambda event, names: event == "import" and names[0] == "jax" and signal.raise_signal(signal.SIGINT))
sys.argv[1:] = ["doctor"]
from kimi_k3.app.entry import run
run()
"""


def test_ctrl_c_during_the_imports():
    run = subprocess.run([sys.executable, "-P", "-c", INTERRUPTED], capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (130, "\nkimi-k3: interrupted\n")
    assert "kimi_k3.app.entry" in EXECUTABLE.read_text()


def test_output_files_get_their_folders(tmp_path):
    common = "--model", K3, "--ids", "1,2", "--backbone", "original"
    assert kimi("logits", *common, "--out", tmp_path / "a/b/logits").status == 0
    assert kimi("generate", *common, "--max_tokens", 1, "--trace", tmp_path / "c/trace").status == 0
    assert (tmp_path / "a/b/logits").is_file() and (tmp_path / "c/trace").is_file()
    assert "trace is not a folder" in kimi("logits", *common, "--out", tmp_path / "c/trace/logits").err


def test_each_drive_is_reported(monkeypatch):
    monkeypatch.setattr(File, "drive", property(lambda file: "/odd" if int(file.name[6:11]) % 2 else "/even"))
    command = "generate", "--model", K3, "--ids", "1,2", "--backbone", "original", "--max_tokens", 3
    stats = json.loads(kimi(*command, "--json").out)["stats"]
    assert stats["drive_bytes"].keys() == stats["drive_wait_seconds"].keys() == {"/odd", "/even"}
    assert min(stats["drive_bytes"].values()) > 0.3 * stats["disk_bytes"]
    assert sum(stats["drive_bytes"].values()) == pytest.approx(stats["disk_bytes"], rel=0.1)
    assert "Drive /even: read" in kimi(*command).err


def test_a_mistyped_flag_points_to_the_commands_own_help():
    run = kimi("generate", "--prompt", "It", "--topk=4")
    assert (run.status, "(is it --top_k?). See `kimi-k3 generate --help`" in run.err) == (2, True)
