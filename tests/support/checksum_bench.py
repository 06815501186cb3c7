"""What checking the int8 copy costs: `python -P tests/support/checksum_bench.py MODEL MEMORY`.

Give a budget in which the backbone is paged. Steps alternate between three ways of reading, in one process.
"""

import statistics
import sys
import time

from kimi_k3.offload import load
from kimi_k3.offload.checkpoint import checked
from kimi_k3.offload.disk.files import File
from kimi_k3.offload.generation.prompts import make_prompt
from kimi_k3.offload.generation.request import Request, TeacherForcing

WAYS = {"unchecked": (File.read, 1), "as shipped": (checked.CheckedFile.read, checked.RECHECK)}
WAYS["every piece, as in a first pass"] = checked.CheckedFile.read, 1
ROUNDS = 30


def main(folder, memory):
    runtime, seconds = load(folder, backbone="int8", memory=memory, expert_cache=0).runtime, {way: [] for way in WAYS}
    steps = len(WAYS) * ROUNDS
    request = Request(make_prompt(runtime.checkpoint, [1]), runtime.spec, steps + 4, TeacherForcing(text=range(999)))
    with runtime.submitted([request]) as step:
        step(), step()
        for way in list(WAYS) * ROUNDS:
            checked.CheckedFile.read, checked.RECHECK = WAYS[way]
            start = time.perf_counter()
            step()
            seconds[way].append(time.perf_counter() - start)
    for way, own in seconds.items():
        ratio = statistics.median(ours / plain for ours, plain in zip(own, seconds["unchecked"], strict=True))
        print(f"{way}: {statistics.median(own):.3f} s a token, {ratio:.3f} of unchecked")


if __name__ == "__main__":
    main(*sys.argv[1:])
