"""Two hosts in network namespaces, each with folders of its own, on a link that is slowed and then cut.

It needs Linux, root and iproute2: `python -P tests/support/network_bench.py`.
"""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TINY = Path(__file__).parents[1] / "data" / "k3-tiny"
SPACES = [f"kimi-k3-{os.getpid()}-{host}" for host in (0, 1)]
PROGRAM = """
from kimi_k3.experiments.sweep import resuming
from kimi_k3.app.main import run
resuming.SAVE_SECONDS = 0
run()
"""


def within(host, command):
    subprocess.run(["ip", "netns", "exec", SPACES[host], *command.split()], check=True)


@contextlib.contextmanager
def network():
    try:
        for space in SPACES:
            subprocess.run(["ip", "netns", "add", space], check=True)
        within(0, f"ip link add wire type veth peer name wire netns {SPACES[1]}")
        for host in (0, 1):
            for command in (f"addr add 10.77.0.{host + 1}/24 dev wire", "link set wire up", "link set lo up"):
                within(host, f"ip {command}")
        yield
    finally:
        for space in SPACES:
            subprocess.run(["ip", "netns", "delete", space])


def start(base, out):
    def one(host):
        own = base / f"host{host}"
        command = ["ablate", "--model", own / "model", "--corpus", own / "corpus.jsonl", "--out", own / out, "--json"]
        command += ["--top_k=2", "--coordinator=10.77.0.1:7000", "--num_processes=2", f"--process_id={host}"]
        return subprocess.Popen(
            ["ip", "netns", "exec", SPACES[host], sys.executable, "-P", "-c", PROGRAM, *command],
            env=os.environ | {"KIMI_K3_HOME": str(own / "home"), "JAX_PLATFORMS": "cpu"},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    return [one(host) for host in (0, 1)]


def finish(name, processes):
    begun = time.monotonic()
    try:
        ended = [process.communicate(timeout=300) for process in processes]
    finally:
        for process in processes:
            process.kill()
    print(f"{name}: statuses {[process.returncode for process in processes]} after {time.monotonic() - begun:.0f} s")
    for _, err in ended:
        lines = err.splitlines()
        for line in [line for line in lines if re.match(r"Resuming|kimi-k3: |F\d|\w*Error", line)][:3]:
            print(f"  {line:.300}")
    return None if processes[0].returncode else json.loads(ended[0][0])["arms"]


def main(base):
    for own in (base / "host0", base / "host1"):
        shutil.copytree(TINY, own / "model")
        (own / "corpus.jsonl").write_text("\n".join(json.dumps({"ids": list(range(n, n + 200))}) for n in range(6)))
    wanted = finish("A fast link", start(base, "fast"))
    for host in (0, 1):
        within(host, "tc qdisc add dev wire root tbf rate 2mbit burst 16kb latency 400ms")
    processes = start(base, "cut")
    while not list(base.glob("host0/cut/progress/state/[3-9]")) and processes[0].poll() is None:
        time.sleep(0.05)
    within(0, "ip link set wire down")
    finish("At 2 Mb/s, then cut", processes)
    within(0, "ip link set wire up")
    print("The same results:", finish("Joined again", start(base, "cut")) == wanted is not None)


if __name__ == "__main__":
    with network(), tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
