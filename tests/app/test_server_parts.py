"""What k3-nano cannot show: a long silence, images, and bytes that are no text."""

import asyncio
import base64
from types import SimpleNamespace

import numpy as np
import pytest
from decoding import ask
from tiny import K3, add_tokenizer, quiet

from kimi_k3 import K3Error
from kimi_k3.app.server import exchange, uploads
from kimi_k3.app.server.bodies import ChatBody, CompletionBody
from kimi_k3.app.server.choices import Event, TextChoice, usage
from kimi_k3.app.server.host_names import HostNames
from kimi_k3.offload.api.service import Service
from kimi_k3.offload.generation.conversation import check
from kimi_k3.offload.generation.logprobs import Scored
from kimi_k3.offload.generation.recorders import PromptScorer
from kimi_k3.text.reply import Delta


def test_keep_alives_and_then_an_error_in_the_stream(monkeypatch):
    monkeypatch.setattr(exchange, "KEEP_ALIVE_SECONDS", 0.001)

    async def events():
        request = ask(model := quiet(), [1])
        stream = exchange.Exchange([request], TextChoice, "tiny", model, echo=False).stream(False)
        silence = [await anext(stream), await anext(stream)]
        request.end("error", K3Error("A non-finite value"))
        return silence, [event async for event in stream if event.startswith("data")]

    silence, [error, done] = asyncio.run(events())
    assert silence == [": keep-alive\n\n"] * 2 and "non-finite" in error and done == "data: [DONE]\n\n"


def test_images_come_as_data_urls_alone(folder):
    def requests(*urls):
        content = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
        return check(ChatBody, {"messages": [{"role": "user", "content": content}], "max_tokens": 1}).requests(service)

    service = Service(quiet(add_tokenizer(folder)))
    url = "data:image/png;base64," + base64.b64encode((K3 / "image.png").read_bytes()).decode()
    assert [placed.image.size for placed in requests(url, url)[0].prompt.images] == [(75, 50)] * 2
    for urls, cause in ([str(K3 / "image.png")], "data URL"), ([None], "data URL"), ([url] * 17, "16 images"):
        with pytest.raises(K3Error, match=cause):
            requests(*urls)
    service.close()


def test_large_bodies_share_a_bound_and_a_silent_one_is_dropped(monkeypatch):
    monkeypatch.setattr(uploads, "LARGE_BODIES_BYTES", 700_000)
    monkeypatch.setattr(uploads, "SILENT_SECONDS", 0.2)
    receiver = uploads.Uploads()

    class Upload:
        headers = {}  # noqa: RUF012

        def __init__(self, size, stalls=False):
            self.size, self.stalls = size, stalls

        async def stream(self):
            yield bytes(self.size)
            await asyncio.sleep(60 * self.stalls)

    async def outcome(upload):
        try:
            async with receiver.receive(upload) as (_, worker):
                return worker._thread_name_prefix.rpartition("-")[2]
        except exchange.Refusal as refusal:
            return refusal.status

    async def outcomes():
        first = await asyncio.gather(*map(outcome, [Upload(600_000, stalls=True), Upload(300_000), Upload(200_000)]))
        return [*first, await outcome(Upload(300_000))]

    assert asyncio.run(outcomes()) == [408, 429, "small", "large"]


@pytest.mark.parametrize(
    ("address", "allowed", "answered", "refused"),
    [
        ("127.0.0.1", [], ["LocalHost.:80", "127.0.0.2", "[::1]"], ["localhost.example", "127.0.0.1.example:80", ""]),
        ("::1", ["k3.lan"], ["k3.lan", "localhost"], ["a.k3.lan", "localhost:80@page.example", "192.0.2.1"]),
        ("127.0.0.1", ["*"], ["page.example"], []),
        ("0.0.0.0", [], ["page.example"], []),
        ("192.0.2.1", ["k3.lan"], ["k3.lan", "192.0.2.1:8000"], ["page.example"]),
    ],
)
def test_the_names_that_are_answered(address, allowed, answered, refused):
    names = HostNames(address, address, allowed)
    assert list(filter(names.accepts, answered + refused)) == answered


def test_an_allowed_host_that_could_never_match_is_refused():
    with pytest.raises(K3Error, match="no scheme or port"):
        HostNames("localhost", "127.0.0.1", ["http://k3.lan:8000"])


def test_saved_state_keeps_clients_apart(tmp_path):
    def cached(model, **client):
        service = SimpleNamespace(model=model, capacity=2, max_context=100)
        requests = check(CompletionBody, {"prompt": [5, 6, 7], "max_tokens": 1, "n": 2, **client}).requests(service)
        model.runtime.run(requests)
        counts = usage(requests)
        assert counts["prompt_tokens"] == 3
        return counts["prompt_tokens_details"]["cached_tokens"]

    cached(first := quiet(), user="ann")
    first.save_state(tmp_path / "state")
    (second := quiet()).load_state(tmp_path / "state")
    clients = [{}, {"user": "bob"}, {"cache_salt": "ann"}, {"user": "ann", "cache_salt": "x"}, {"user": "ann"}]
    assert [cached(second, **client) for client in clients] == [0, 0, 0, 0, 3]


@pytest.mark.parametrize(
    ("has_tokenizer", "prompt", "reply", "offsets"),
    [
        (True, b"a", "你é!".encode(), [0, 1, 1, 1, 2, 2, 3]),
        (True, b"a", b"\x80\x80b\xe4c", [0, 1, 2, 3, 4, 5]),  # each stray byte is a U+FFFD
        (True, b"a\xc3", b"\xa9b", [0, 1, 2, 3]),
        (False, b"\x05\x64", b"\x0a\x01", [0, 2, 6, 9]),  # 5,100,10,1
    ],
)
def test_text_offset_is_the_character_in_which_a_token_begins(folder, has_tokenizer, prompt, reply, offsets):
    model = quiet(add_tokenizer(folder) if has_tokenizer else folder)
    request = ask(model, list(prompt), recorder=PromptScorer(np.array(list(prompt)), 0, model.config.vocabulary))
    request.recorder.scores = [Scored(token, 0.0, []) for token in prompt[1:]]
    choice = TextChoice(0, request, model.tokenizer, echo=True)
    for token in reply:
        choice.chunk(Event(0, Delta(), Scored(token, 0.0, []), ""))
    assert choice.whole()["logprobs"]["text_offset"] == offsets
