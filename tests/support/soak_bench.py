"""Many clients against a real server on k3-nano, some of them rude. A benchmark: `python -P THIS_FILE [SECONDS]`."""

import contextlib
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parent))
from serving import health, send, serving

CLIENTS = 50
QUESTIONS = ["Hi", "你好", "What is the capital of Peru?", "Add 3 and 4.", "Repeat: one two three"]
MALFORMED = [b"", b"{", b"[" * 5000, b"\xff\xfe", b'{"messages": 3}', b'{"messages": [{"role": "user"}], "n": -1}']


def request(rng):
    body = {"temperature": rng.random() * 1.5, "top_p": rng.random(), "stream": rng.random() < 0.5}
    body |= {"max_tokens": rng.randint(1, 24), "experts_per_token": rng.choice([4, 16])}
    if rng.random() < 0.5:
        return "/v1/chat/completions", body | {"messages": [{"role": "user", "content": rng.choice(QUESTIONS)}]}
    prompt = [rng.randrange(4000) for _ in range(rng.randint(1, 100))]
    return "/v1/completions", body | {"prompt": prompt, "echo": rng.random() < 0.3, "logprobs": rng.choice([None, 2])}


def visit(server, rng):
    (path, body), manner = request(rng), rng.choice(["polite"] * 4 + ["leaves", "malformed", "half a body"])
    if manner == "half a body":
        send(server, path, b'{"mess', **{"Content-Length": "99"}).close()
        return manner
    with contextlib.closing(send(server, path, rng.choice(MALFORMED) if manner == "malformed" else body)) as connection:
        if manner == "leaves":
            time.sleep(rng.random() * 2)
            return manner
        response = connection.getresponse()
        if b'"server_error"' in response.read():
            return "FAILED"
        time.sleep(int(response.headers.get("Retry-After", 0)))
        return response.status


def main(seconds):
    with serving("--draft", "ngram") as server:
        process = psutil.Process(server.process.pid)

        def client(seed, end):
            rng, outcomes = random.Random(seed), Counter()
            while time.monotonic() < end:
                outcomes[visit(server, rng)] += 1
            return outcomes

        for phase, length in ("compiling", 45), ("measured", seconds):
            end, sizes = time.monotonic() + length, []
            with ThreadPoolExecutor(CLIENTS) as pool:
                results = pool.map(client, [f"{phase}{n}" for n in range(CLIENTS)], [end] * CLIENTS)
                while time.monotonic() < end:
                    time.sleep(length / 8)
                    sizes.append(process.memory_info().rss // 10**6)
                print(phase, dict(sum(results, Counter())), "MB:", sizes)
        time.sleep(1)
        print(health(server))


if __name__ == "__main__":
    main(float(sys.argv[1]) if sys.argv[1:] else 120)
