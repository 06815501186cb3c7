"""The paths through the HTTP server, beside `generate_batch` on the same prompts."""

import contextlib
import http.client
import json
import secrets
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from kimi_k3.errors import K3Error
from kimi_k3.experiments.bench.paths.floors import moved_by_call
from kimi_k3.experiments.bench.paths.path import Sample, Stopwatch, TimedPath
from kimi_k3.experiments.bench.paths.sizes import Sizes, Texts
from kimi_k3.experiments.bench.paths.subject import Subject
from kimi_k3.offload import Model

Address = tuple[str, int]
# Serves a model under an API key. The server lies above the benchmarks, so the command passes it in.
Serve = Callable[[Model, str], contextlib.AbstractContextManager[Address]]


def server_paths(sizes: Sizes, backbone: str, serve: Serve) -> Iterator[TimedPath]:
    for name, clients, tokens in ("one", 1, sizes.token_steps), ("many", sizes.batch, sizes.batch_steps):
        texts = Texts(clients, sizes.short_tokens)
        work = f"{texts.described('prompt')} and {tokens} new ones"
        plain = f"server.{name}.plain"
        yield TimedPath(plain, f"generate: {work}", partial(_generate, texts, tokens), None, backbone, extra="serve")
        title = f"the server, streaming to a client for each prompt: {work}"
        yield TimedPath(f"server.{name}", title, partial(_ask, serve, texts, tokens), plain, backbone, extra="serve")


def _prompts(subject: Subject, texts: Texts) -> list[list[int]]:
    """The same for both calls, so that a reply which stops early does so in both."""
    return np.random.default_rng(0).integers(subject.config.vocabulary, size=texts).tolist()


def _generate(texts: Texts, tokens: int, subject: Subject, watch: Stopwatch) -> Sample:
    model = subject.model()
    watch.start()
    results = model.generate_batch(_prompts(subject, texts), max_tokens=tokens)
    seconds = watch.seconds
    stats = results[0].stats
    lengths = [len(result.token_ids) for result in results]
    moved = moved_by_call(model.runtime.index, stats, max(lengths)).times(max(lengths))
    return Sample(seconds, moved, {"tokens": sum(lengths)}, seconds - stats.load_seconds)


def _ask(serve: Serve, texts: Texts, tokens: int, subject: Subject, watch: Stopwatch) -> Sample:
    api_key = secrets.token_hex()
    with ThreadPoolExecutor(texts.number) as clients, serve(subject.model(), api_key) as address:
        watch.start()
        received = sum(clients.map(partial(_complete, address, api_key, tokens), _prompts(subject, texts)))
        return Sample(watch.seconds, counts={"tokens": received})


def _complete(address: Address, api_key: str, tokens: int, prompt: list[int]) -> int:
    """Returns the number of new tokens. The salt keeps the prefix cache from answering a repeated prompt."""
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "cache_salt": secrets.token_hex()}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    with contextlib.closing(http.client.HTTPConnection(*address)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body), {"Authorization": f"Bearer {api_key}"})
        lines = connection.getresponse().read().splitlines()
    *_, last = (json.loads(line.removeprefix(b"data: ")) for line in lines if line.endswith(b"}"))
    if "error" in last:
        raise K3Error(f"The server answered: {last['error']['message']}")
    return last["usage"]["completion_tokens"]
