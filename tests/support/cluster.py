"""Real processes on loopback."""

import contextlib
import socket
import subprocess
import sys
from types import SimpleNamespace

from command import EXECUTABLE


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


@contextlib.contextmanager
def started(commands, prelude=None):
    """One `kimi-k3` for each list of arguments, after the Python in `prelude`."""
    address, count = free_address(), len(commands)
    program = (
        [sys.executable, "-P", "-c", f"{prelude}\nfrom kimi_k3.app.main import run; run()"] if prelude else [EXECUTABLE]
    )
    processes = [
        subprocess.Popen(
            [
                *program,
                *map(str, args),
                f"--coordinator={address}",
                f"--num_processes={count}",
                f"--process_id={index}",
            ],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for index, args in enumerate(commands)
    ]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()


def ended(process, seconds=400):
    out, err = process.communicate(timeout=seconds)
    return SimpleNamespace(status=process.returncode, out=out, err=err)


def together(commands):
    with started(commands) as processes:
        return [ended(process) for process in processes]
