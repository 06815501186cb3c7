"""What k3-nano cannot show: a long silence, and images."""

import asyncio
import base64

import pytest
from decoding import ask
from tiny import K3, add_tokenizer, quiet

from kimi_k3 import K3Error
from kimi_k3.app.server import exchange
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
