"""Kill a job, or fail one of its writes, at a chosen step; then run it again, and compare with an undisturbed run.

A step is any call from Python that changes a file or a folder, a sync, or a statement that changes the ledger.
What tensorstore writes lies between two steps. As a benchmark: `python -P tests/support/faults.py 1000`.
"""

import contextlib
import errno
import hashlib
import io
import itertools
import json
import multiprocessing
import os
import random
import shutil
import signal
import sqlite3
import sys
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

TINY = Path(__file__).parents[1] / "data" / "k3-tiny"
EVENTS = ("os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.symlink", "os.truncate", "shutil.rmtree")
MODES = ("kill", "fail")
_step = None  # called at each step, while a fault is planned


def _audit(event, arguments):
    if _step and (event in EVENTS or (event == "open" and (arguments[2] or 0) & (os.O_WRONLY | os.O_RDWR))):
        _step(OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), str(arguments[1 if event == "os.symlink" else 0]))


sys.addaudithook(_audit)


@contextlib.contextmanager
def disturbed(folder, mode, at):
    """Yields a counter of the steps taken within `folder`."""
    global _step
    from kimi_k3.offload.installer.ledger import Ledger

    taken, fsync, query = itertools.count(), os.fsync, Ledger.query

    def step(error, path=str(folder)):
        if path.startswith(str(folder)) and next(taken) == at:
            if mode == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise error

    def syncing(descriptor):
        step(OSError(errno.EIO, os.strerror(errno.EIO)))
        fsync(descriptor)

    def querying(ledger, statement, *values):
        if statement.startswith(("INSERT", "UPDATE", "CREATE")) and not statement.startswith("INSERT OR IGNORE"):
            with ledger._translating():
                step(sqlite3.OperationalError("database or disk is full"))
        return query(ledger, statement, *values)

    with mock.patch("os.fsync", syncing), mock.patch.object(Ledger, "query", querying):
        _step = step
        try:
            yield taken
        finally:
            _step = None


def _digest(paths):
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}


def download(folder):
    from kimi_k3.offload import download

    download("someone/tiny", dir=folder / "install", progress=False)
    return _digest((folder / "install").glob("*.*"))


def int8(folder):
    from kimi_k3.offload.checkpoint.rounded import RoundedCopy
    from kimi_k3.offload.installer.opening import open_checkpoint
    from kimi_k3.offload.machine.progress import Terminal

    (copy := RoundedCopy(open_checkpoint(TINY).index, TINY, "int8")).build(Terminal(quiet=True))
    return _digest(copy.folder.iterdir())


def sweep(folder):
    """Two waves, each with a save in its middle. The report is left out, since drawing it is slow."""
    import pyarrow.parquet as pq
    from tiny import one_item_a_wave

    from kimi_k3.experiments import ablate
    from kimi_k3.experiments.report.page import Report
    from kimi_k3.experiments.sweep import resuming

    def after_layer(run, documents, layer, *rest, real=resuming.ResumableRun._after_layer):
        with mock.patch.object(resuming, "SAVE_SECONDS", 0 if layer == 4 else 1e9):
            real(run, documents, layer, *rest)

    with (
        mock.patch.object(resuming.ResumableRun, "_after_layer", after_layer),
        one_item_a_wave(),
        mock.patch("kimi_k3.experiments.ablation.study.draw", lambda *_: Report("", "")),
    ):
        result = ablate(TINY, folder.parent / "corpus.jsonl", out=folder / "out", top_k=2, progress=False)
    return result.summary["arms"], pq.read_table(folder / "out" / "positions.parquet").to_pydict()


def chat(folder):
    """Says whichever of two messages the saved conversation still lacks."""
    from command import kimi

    from kimi_k3.offload.disk.saves import Saves
    from kimi_k3.offload.generation.saved_state import STEPS, VERSION

    saves, flags = Saves(folder / "state" / STEPS, VERSION), ["--save_state", folder / "state"]
    said = len(saves.record()["messages"]) // 2 if saves.latest() else 0
    flags += ["--load_state", folder / "state"] * bool(said)
    with mock.patch("sys.stdin", io.StringIO("".join(["Hi\n", "More\n"][said:]))):
        run = kimi("chat", "--model", folder.parent / "talker", "--backbone", "original", "--max_tokens", 3, *flags)
    if run.status:
        raise OSError(run.err)
    record = saves.record()
    return record["messages"], [record["crc32"][n] for prefix in record["prefixes"][-1] for n in prefix]


JOBS = {job.__name__: job for job in (download, int8, sweep, chat)}


def prepare(base):
    from tiny import add_tokenizer

    (base / "corpus.jsonl").write_text("\n".join(json.dumps({"ids": list(range(n, n + 9))}) for n in (1, 50)))
    add_tokenizer(Path(shutil.copytree(TINY, base / "talker")))


def run(job, folder, mode=None, at=None):
    """The job's result, and the number of its steps."""
    with mock.patch.dict(os.environ, {"KIMI_K3_HOME": str(folder / "home")}):
        with disturbed(folder, mode, at) as taken:
            result = JOBS[job](folder)
        return result, next(taken)


def trial(job, folder, mode, at):
    """Whether the fault stopped the job, and the result of the run that follows."""
    from kimi_k3 import K3Error

    if mode == "kill":
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["kimi_k3.app.main", "orbax.checkpoint"])
        (child := context.Process(target=run, args=(job, folder, mode, at))).start()
        child.join()
        assert child.exitcode in (0, -signal.SIGKILL)
        stopped = bool(child.exitcode)
    else:
        try:
            stopped = not run(job, folder, mode, at)
        except (K3Error, OSError):
            stopped = True
    result, _ = run(job, folder)
    shutil.rmtree(folder)
    return stopped, result


def campaign(base, job, count, every_step=False, seed=0):
    """Yield the outcomes of `count` trials, or of enough for `every_step`. Each step gets one fault, then the other."""
    wanted, steps = run(job, base / f"{job}-whole")
    order = random.Random(seed).sample(range(steps), steps)
    for number in range(max(count, steps * every_step)):
        mode, at = MODES[sum(divmod(number, steps)) % 2], order[number % steps]
        stopped, result = trial(job, base / f"{job}-{mode}-{at}", mode, at)
        yield {"steps": steps, "mode": mode, "at": at, "stopped": stopped, "same": result == wanted}


def main(total, jobs):
    from hub import Hub

    (hub := Hub()).serve(TINY)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"HF_ENDPOINT": hub.url, "HF_HOME": scratch, "JAX_PLATFORMS": "cpu"}
        os.environ |= {"JAX_COMPILATION_CACHE_DIR": scratch, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
        prepare(Path(scratch))
        for job in jobs or JOBS:
            outcomes = list(campaign(Path(scratch), job, total // len(JOBS), every_step=True))
            counts = Counter(f"{o['mode']}: {'stopped' if o['stopped'] else 'went on'}" for o in outcomes)
            wrong = [outcome for outcome in outcomes if not outcome["same"]]
            print(
                f"{job}: {outcomes[0]['steps']} steps, {dict(counts)}; other bits after {wrong or 'none'}", flush=True
            )


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parent))
    main(int(sys.argv[1]), sys.argv[2:])
