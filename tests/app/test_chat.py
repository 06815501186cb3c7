import io
import json
import signal
import subprocess

import pytest
from command import EXECUTABLE, kimi
from tiny import K3, add_tokenizer, quiet

from kimi_k3 import K3Error


@pytest.mark.slow
def test_a_conversation_goes_on_from_saved_state(monkeypatch, tmp_path):
    def say(lines, *flags):
        monkeypatch.setattr("sys.stdin", io.StringIO(lines))
        return kimi("chat", "--temperature", 0, "--backbone", "original", *flags)

    run = say("Hi\r\n/reset\n\nWhat is the capital of Peru?\n", "--save_state", tmp_path / "state")
    assert run.out == "Hello! How can I help?\nThe capital of Peru is Lima.\n"
    assert "Thinking: The user asks about Peru.\n" in run.err
    assert "holds saved state" in say("Hi\n", "--save_state", tmp_path / "state").err
    run = say("/help\n", "--save_state", tmp_path / "state", "--load_state", tmp_path / "state")
    assert (run.status, run.out) == (0, "") and "/reset starts again" in run.err
    result = json.loads(say("Thanks\n", "--load_state", tmp_path / "state", "--json").out)
    assert [message["role"] for message in result["messages"]] == ["user", "assistant"] * 2
    [stats] = (reply["stats"] for reply in result["replies"])
    assert stats["cached_tokens"] > 130 and stats["accepted_tokens"] == stats["draft_tokens"] == 10
    assert "no tokenizer" in say("", "--model", K3).err


def test_tokenize_gives_the_release_vectors(reference, tmp_path, monkeypatch):
    from kimi_k3.offload import load_tokenizer

    tokenizer = load_tokenizer(reference / "release")
    monkeypatch.setattr("kimi_k3.app.inference.load_tokenizer", lambda _: tokenizer)
    for case in json.loads((reference / "chat_vectors.json").read_text())["cases"]:
        (tmp_path / "chat").write_text(json.dumps(case["input"]), encoding="utf-8-sig")
        run = kimi("tokenize", "--chat", tmp_path / "chat", "--json")
        assert run.status == 2 if case.get("error") else json.loads(run.out)["token_ids"] == case["token_ids"], run.err


@pytest.mark.parametrize(
    ("text", "cause"),
    [("", "Not valid JSON"), ("[]", "An object"), ('{"messages": [{"role": "user", "content": 3}]}', "0.content")],
)
def test_a_bad_conversation(tmp_path, text, cause):
    (tmp_path / "chat").write_text(text)
    run = kimi("tokenize", "--chat", tmp_path / "chat")
    assert run.status == 2 and cause in run.err


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGHUP, signal.SIGTERM, signal.SIGKILL], ids=lambda ending: ending.name)
def test_a_signal_loses_no_reply_and_a_second_chat_is_refused(folder, tmp_path, monkeypatch, ending):
    state, model = tmp_path / "state", add_tokenizer(folder)
    flags = ["--model", model, "--backbone", "original", "--max_tokens", "2", "--save_state", state]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([EXECUTABLE, "chat", *flags], **pipes) as first:
        print("Hi\n/help" + "\n/reset\n/help" * (ending == signal.SIGHUP), file=first.stdin, flush=True)
        prompts = (line for line in first.stderr if "/reset starts again" in line)
        assert all(next(prompts) for _ in range(1 + (ending == signal.SIGHUP)))
        monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
        assert "Another process is saving" in kimi("chat", *flags, "--load_state", state).err
        with pytest.raises(K3Error, match="Another process is saving"):
            quiet(model).save_state(state)
        first.send_signal(ending)
        assert first.wait(120) == (-ending if ending == signal.SIGKILL else 128 + ending)
    roles = [message["role"] for message in quiet(model).load_state(state)]
    assert roles == ([] if ending == signal.SIGHUP else ["user", "assistant"])  # only the signal saves the /reset
