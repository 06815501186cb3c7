"""What k3-nano cannot show: a long silence, and images."""

import asyncio
import base64

import pytest
from decoding import ask
from tiny import K3, add_tokenizer, quiet

from kimi_k3 import K3Error
from kimi_k3.app.server import exchange, uploads
from kimi_k3.app.server.bodies import ChatBody
from kimi_k3.app.server.choices import TextChoice
from kimi_k3.offload.api.service import Service
from kimi_k3.offload.generation.conversation import check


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
