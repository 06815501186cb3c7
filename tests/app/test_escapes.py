"""Escape codes in a name, a file or a model's text are shown, and never reach the terminal."""

import io
import subprocess
import sys

import pytest
from command import EXECUTABLE, kimi
from studies import corpus
from tiny import K3, ids

from kimi_k3 import K3Error
from kimi_k3.app.flags import print_rows
from kimi_k3.offload import load
from kimi_k3.offload.machine.progress import Terminal

CODES = "\x1b]0;title\x07\x9b2J\r"
SHOWN = r"\x1b]0;title\x07\x9b2J\r"


def assert_shown(text):
    assert SHOWN in text and not set(text) & set("\x1b\x07\x9b\r")


@pytest.mark.parametrize("flags", [["--model", CODES, "--prompt", "a"], ["--chat", CODES], ["--prompt", "a", CODES]])
def test_a_refusal(flags):
    run = kimi("tokenize", *flags)
    assert run.status == 2
    assert_shown(run.err)


def test_an_error_in_a_traceback():
    with pytest.raises(K3Error) as refusal:
        load(CODES)
    assert_shown(str(refusal.value))


def test_messages_and_rows(capsys):
    Terminal(quiet=False).say(f"Read :smile: [red]{CODES}")
    print_rows({"Folder": CODES})
    out, err = capsys.readouterr()
    assert (out, err) == (f"Folder       {SHOWN}\n", f"Read :smile: [red]{SHOWN}\n")


@pytest.mark.parametrize(("is_terminal", "written"), [(True, SHOWN), (False, CODES)])
def test_a_models_text_is_as_it_was_written_only_in_a_pipe(monkeypatch, is_terminal, written):
    monkeypatch.setattr(sys, "stdout", out := io.StringIO(newline=""))
    out.isatty = lambda: is_terminal
    Terminal(quiet=True).write(f"a\t{CODES}\n")
    assert out.getvalue() == f"a\t{written}\n"


@pytest.mark.slow
def test_paths_in_results_and_warnings(tmp_path):
    (folder := tmp_path / CODES).mkdir()
    assert_shown(kimi("logits", "--model", K3, "--ids", "1,2", "--out", folder / "logits").out)
    (texts := folder / "texts").mkdir()
    corpus(texts, [ids("prompt5")])
    (texts / "loop").symlink_to(texts)
    flags = ["--model", K3, "--corpus", texts, "--sites", "embedding", "--out", folder / "out"]
    run = subprocess.run([EXECUTABLE, "capture", *flags], capture_output=True)
    assert run.returncode == 0
    lines = run.stderr.decode().split("\n")
    for start in ("kimi-k3: WARNING", "Report:"):
        assert_shown(next(line for line in lines if line.startswith(start)))
    assert_shown((run.stdout + run.stderr).decode())
