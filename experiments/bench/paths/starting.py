"""The paths that start something: a new process, the release's index, and processes that share the experts."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from kimi_k3.errors import K3Error
from kimi_k3.experiments.bench import synthetic
from kimi_k3.experiments.bench.opening import write_hollow
from kimi_k3.experiments.bench.paths.path import Sample, Stopwatch, TimedPath
from kimi_k3.experiments.bench.paths.subject import Subject
from kimi_k3.experiments.bench.release_config import release_config
from kimi_k3.offload import load

GENERATE = ["-c", "from kimi_k3.app.entry import run; run()", "generate", "--prompt", "It was", "--max_tokens", "1"]
COLLECTIVE = ["-m", "kimi_k3.experiments.bench.paths.collective"]


def starting_paths() -> Iterator[TimedPath]:
    title = "k3-nano's first token on the CPU, in a new process"
    yield TimedPath("start.warm", f"{title} that finds its programs compiled", _start_warm)
    yield TimedPath("start.cold", f"{title} with an empty cache folder", _start_cold, "start.warm")
    yield TimedPath("open", "loading the headers of a checkpoint of K3's size", _open_release)
    for count in (2, 4):
        title = f"a token's collective between {count} CPU processes on loopback"
        yield TimedPath(f"collective.{count}", title, partial(_collective, count))


def _start_warm(subject: Subject, watch: Stopwatch) -> Sample:
    home = subject.scratch / "warm"
    if not home.exists():
        _first_token(home, Stopwatch())
    return _first_token(home, watch)


def _start_cold(subject: Subject, watch: Stopwatch) -> Sample:
    with tempfile.TemporaryDirectory(dir=subject.scratch) as home:
        return _first_token(Path(home), watch)


def _first_token(home: Path, watch: Stopwatch) -> Sample:
    """Each program that the process compiles leaves an entry in its cache folder."""
    entries = partial(home.glob, "compiled/*-cache")
    before = set(entries())
    watch.start()
    with _python(GENERATE, home) as process:
        _output_of(process)
    return Sample(watch.seconds, counts={"programs": len(set(entries()) - before)})


def _open_release(subject: Subject, watch: Stopwatch) -> Sample:
    subject.release()
    folder = subject.scratch / "hollow"
    if not folder.exists():
        folder.mkdir()
        write_hollow(release_config(synthetic.K3), folder)
    watch.start()
    with load(folder, **subject.study_options) as model:
        return Sample(watch.seconds, counts={"tensors": len(model.runtime.checkpoint.tensors)})


def _collective(count: int, subject: Subject, watch: Stopwatch) -> Sample:
    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = f"127.0.0.1:{unused.getsockname()[1]}"
    with contextlib.ExitStack() as stack:
        commands = ([*COLLECTIVE, address, str(count), str(rank)] for rank in range(count))
        processes = [stack.enter_context(_python(command, subject.scratch / "collective")) for command in commands]
        seconds = max(float(_output_of(process).split()[-1]) for process in processes)
    return Sample(seconds, call_seconds=watch.seconds)


@contextlib.contextmanager
def _python(arguments: list[str], home: Path) -> Iterator[subprocess.Popen[str]]:
    """On the CPU, since this process has taken the GPU's memory, and with no cache but that in `home`."""
    environment = os.environ | {"KIMI_K3_HOME": str(home), "JAX_PLATFORMS": "cpu"}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    command = [sys.executable, "-P", *arguments]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, env=environment, stdout=pipe, stderr=pipe, text=True, errors="replace") as process:
        try:
            yield process
        finally:
            process.kill()


def _output_of(process: subprocess.Popen[str]) -> str:
    output, errors = process.communicate()
    if process.returncode:
        raise K3Error(f"Its process ended with status {process.returncode}: {errors.strip()[-300:]}")
    return output
