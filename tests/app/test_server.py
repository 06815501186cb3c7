"""The official client against a real server process, on k3-nano."""

import http.client
import json
import math
import signal
import time
from urllib.parse import urlsplit

import openai
import pytest
from serving import KEY, health, send, serving
from tiny import DATA

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client, of /v1/completions
CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "parameters": CITY}}]
UNIQUE = {"strict": True, "schema": {"type": "array", "uniqueItems": True}}
REQUESTS = json.loads((DATA / "requests.json").read_text())
ORIGIN = "http://localhost:3000"
ENDLESS = {"prompt": "import os\n" * 6, "max_tokens": 400, "temperature": 0}


def user(content):
    return {"role": "user", "content": content}


@pytest.fixture(scope="module")
def state(tmp_path_factory):
    return tmp_path_factory.mktemp("served") / "state"


@pytest.fixture(scope="module")
def server(state):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KIMI_K3_HOME", str(state.parent / "home"))
        limits = "--max_batch", 2, "--max_queue", 1, "--max_context", 500
        with serving(*limits, "--save_state", state, "--cors", f"{ORIGIN}/", "--allowed_hosts", "K3.lan") as started:
            yield started


@pytest.fixture
def client(server):
    return openai.OpenAI(base_url=server.url, api_key=KEY, max_retries=0)


def chat(client, messages, **options):
    return client.chat.completions.create(model="k3-nano", messages=messages, **{"temperature": 0} | options)


def complete(client, prompt, **options):
    return client.completions.create(model="k3-nano", prompt=prompt, **{"temperature": 0, "max_tokens": 8} | options)


def wait_for(server, **status):
    for _ in range(3000):
        if status.items() <= health(server).items():
            return
        time.sleep(0.01)
    raise AssertionError(health(server))


@pytest.mark.slow
def test_a_conversation_computes_each_token_once(client):
    first = chat(client, messages := [user("What is the capital of Peru?")], logprobs=True, top_logprobs=2)
    [choice] = first.choices
    assert (choice.message.content, choice.finish_reason) == ("The capital of Peru is Lima.", "stop")
    assert choice.message.reasoning_content == "The user asks about Peru."
    assert "".join(entry.token for entry in choice.logprobs.content) == choice.message.content
    assert all(entry.logprob == entry.top_logprobs[0].logprob <= 0 for entry in choice.logprobs.content)
    assert first.variant["top_k"] == 16 and [model.id for model in client.models.list()] == [first.model]
    second = chat(client, [*messages, choice.message, user("Thanks")])
    assert second.usage.prompt_tokens_details.cached_tokens == first.usage.total_tokens - 1
    assert chat(client, [user("Hi")], max_tokens=1).usage.prompt_tokens_details.cached_tokens > 60  # the effort message


def test_a_tool_call_and_its_result(client):
    messages = [user("What is the weather in Paris?")]
    [choice] = chat(client, messages, tools=TOOLS).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Paris"}
    chunks = chat(client, messages, tools=TOOLS, stream=True)
    assert [c.function.model_dump() for chunk in chunks for c in chunk.choices[0].delta.tool_calls or []] == [
        call.function.model_dump()
    ]
    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "sunny, 21 C"}]
    assert "sunny" in chat(client, messages, tools=TOOLS).choices[0].message.content


@pytest.mark.parametrize(
    ("text", "options"),
    [("你好", {}), ("¡Hola!", {"stop": ["é pu", "¿X"]}), ("Hi", {"reasoning_effort": "none", "temperature": 1.5})],
)
def test_streamed_text_equals_unstreamed_text(client, text, options):
    options |= {"seed": 5, "max_tokens": 60}
    whole = chat(client, [user(text)], **options)
    *chunks, last = chat(client, [user(text)], stream=True, stream_options={"include_usage": True}, **options)
    deltas, [choice] = [chunk.choices[0].delta.model_dump() for chunk in chunks], whole.choices
    for field in ("content", "reasoning_content"):
        assert "".join(delta.get(field) or "" for delta in deltas) == getattr(choice.message, field, "")
    assert (chunks[-1].choices[0].finish_reason, last.usage.total_tokens) == (
        choice.finish_reason,
        whole.usage.total_tokens,
    )
    assert choice.message.content.endswith("¿En qu") == ("stop" in options)


def test_sampling_seeds_and_the_expert_count(client):
    def texts(**options):
        return [choice.text for choice in complete(client, "It was", **options).choices]

    assert len(set(sampled := texts(temperature=1.2, seed=1, n=3))) == 3
    assert texts(temperature=1.2, seed=1) == sampled[:1] != texts(temperature=1.2, seed=2)
    assert texts(temperature=1.2, top_p=1e-9) == texts()
    few, all = (complete(client, "It was", logprobs=0, extra_body={"experts_per_token": k}) for k in (1, None))
    assert few.variant["top_k"] == 1 and few.choices[0].logprobs != all.choices[0].logprobs


def test_echo_scores_the_prompt(client):
    [written] = complete(client, "It was", logprobs=2).choices
    [read] = complete(client, "It was" + written.text, max_tokens=0, echo=True, logprobs=2).choices
    assert read.text == "".join(read.logprobs.tokens) == "It was" + written.text
    assert read.logprobs.token_logprobs[0] is None and read.logprobs.text_offset[-8] == len("It was")
    assert read.logprobs.token_logprobs[-8:] == pytest.approx(written.logprobs.token_logprobs, abs=1e-3)
    assert all(sum(map(math.exp, top.values())) <= 1 for top in read.logprobs.top_logprobs[1:])


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"presence_penalty": 0.5}, "presence_penalty"),
        ({"top_k": 4}, "use experts_per_token"),
        ({"temperature": "1"}, "temperature"),
        ({"reasoning_effort": "extreme"}, "reasoning_effort"),
        ({"reasoning_effort": "none", "thinking": {"type": "enabled"}}, "contradict"),
        ({"chat_template_kwargs": {"colour": 1}}, "chat_template_kwargs.colour"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "f"}}}, "no tool 'f'"),
        ({"messages": [user("Hi") | {"partial": True}]}, "can be partial"),
        ({"messages": [user("")] * 100_000}, "65,536 messages"),
        ({"messages": [user("")] * 60_000}, "more tokens than the limit of 500"),
        ({"messages": [user("A word. " * 2_000_000)]}, "more tokens than the limit of 500"),
        ({"experts_per_token": 81}, "from 1 to 80"),
        ({"max_tokens": 500}, "limit of 500"),
        ({"n": 4}, "3 choices"),
        ({"tool_choice": {"type": "function"}}, "tool_choice"),
        ({"response_format": {"type": "json_schema", "json_schema": UNIQUE}}, "cannot be enforced.*uniqueItems"),
        ({"messages": [{"role": "robot"}]}, "messages.0.role"),
        ({"messages": [{"role": "tool", "content": ""}]}, "matches no call"),
        ({"messages": [user([{"type": "image_url", "image_url": {"url": "a.png"}}])]}, "no vision tower"),
    ],
)
def test_a_field_that_cannot_be_honoured(client, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause) as refusal:
        chat(client, [user("Hi")], frequency_penalty=0, user="someone", extra_body=fields)
    assert refusal.value.type == "invalid_request_error"


def answer(client, name, **changes):
    request = REQUESTS[name] | changes
    [choice] = chat(client, request.pop("messages"), extra_body=request).choices
    return choice


def test_a_partial_message_is_gone_on_with(client):
    message = answer(client, "partial").message
    assert (message.content, hasattr(message, "reasoning_content")) == (" Peru is Lima.", False)


@pytest.mark.parametrize("changes", [{}, {"tools": TOOLS, "tool_choice": "none"}])
def test_no_call_where_no_tool_is_offered(client, changes):
    choice = answer(client, "no_tools", **changes)
    assert (choice.message.tool_calls, choice.finish_reason) == (None, "stop")


def test_the_ways_to_set_thinking(client):
    def outcome(name, **changes):
        message = answer(client, name, **changes).message
        return message.content, getattr(message, "reasoning_content", None)

    off = outcome("no_tools", reasoning_effort="none")
    assert outcome("thinking") == outcome("template_kwargs") == off and off[1] is None
    medium, high = (chat(client, [user("Hi there")], max_tokens=1, reasoning_effort=e) for e in ("medium", "high"))
    assert high.usage.prompt_tokens_details.cached_tokens > medium.usage.prompt_tokens_details.cached_tokens + 60
    assert outcome("effort_medium") == outcome("no_tools", reasoning_effort="high")


@pytest.mark.parametrize("name", ["strict_tool", "named_tool", "one_call"])
def test_one_call_whose_arguments_fit(client, name):
    choice = answer(client, name)
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Paris"} and choice.message.reasoning_content


@pytest.mark.slow
def test_content_that_fits_a_schema_in_each_choice(client):
    request = REQUESTS["strict_schema"] | {"n": 2, "temperature": 0.3, "seed": 1}
    for choice in chat(client, request.pop("messages"), extra_body=request).choices:
        assert json.loads(choice.message.content) in ({"sky": "clear"}, {"sky": "cloudy"})


def test_stalled_uploads_hold_no_place_in_the_queue(server, client):
    stalled = [send(server, "/v1/completions", b"{", **{"Content-Length": "1000"}) for _ in range(40)]
    health(server)
    assert complete(client, "It").usage.completion_tokens == 8
    for connection in stalled:
        connection.close()


def test_only_the_named_origin_is_allowed(server):
    def allowed(origin):
        asking = {"Origin": origin, "Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "a"}
        connection = http.client.HTTPConnection(urlsplit(server.url).netloc)
        connection.request("OPTIONS", "/v1/models", "", asking)
        return connection.getresponse().getheader("Access-Control-Allow-Origin")

    assert (allowed(ORIGIN), allowed("http://localhost:3001")) == (ORIGIN, None)
    plain = {"Content-Type": "text/plain", "Origin": "http://localhost:3001"}  # which needs no preflight
    assert send(server, "/v1/completions", {"prompt": "It"}, **plain).getresponse().status == 403
    assert "chat completions" in json.load(send(server, "/v1/responses", {}).getresponse())["error"]["message"]


def test_only_loopback_names_and_the_allowed_ones_are_answered(server):
    def status(host, path="/v1/models", body=None):
        return send(server, path, body, Host=host).getresponse().status

    port = urlsplit(server.url).port
    assert {status(host) for host in (f"localhost:{port}", "127.0.0.1", f"[::1]:{port}", "k3.lan:443")} == {200}
    other = f"page.example:{port}"
    assert {status(other), status(other, "/health"), status(other, "/v1/completions", {"prompt": "It"})} == {403}
    assert "--allowed_hosts" in json.load(send(server, "/health", Host=other).getresponse())["error"]["message"]


@pytest.mark.parametrize("field", ["user", "safety_identifier", "cache_salt"])
def test_clients_share_no_prefix(client, field):
    def cached(name):
        options = {"max_tokens": 1, "extra_body": {field: name}}
        replies = complete(client, f"A secret {field}", **options), chat(client, [user(field)], **options)
        return [reply.usage.prompt_tokens_details.cached_tokens for reply in replies]

    assert cached("ann") == cached("bob") == [0, 0]
    assert cached(None)[0] == 0
    assert min(cached("ann")) > 0


def test_other_refusals(server, client):
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="other").models.list()
    bodies = [b"", b"[]", b"\xff", b"[" * 9999, b'{"prompt": "\\ud800"}', b'{"prompt": [1e99]}', b'{"prompt": [99999]}']
    cases = [("/v1/completions", body, {}, 400) for body in bodies]
    cases += [("/v1/completions", b"", {"Content-Length": "20000001"}, 413), ("/v1/embeddings", b"", {}, 404)]
    for path, body, headers, status in cases:
        response = send(server, path, body, **headers).getresponse()
        assert (response.status, bool(json.load(response)["error"]["message"])) == (status, True), body


def test_a_full_queue_and_clients_that_leave(server, client):
    before = health(server)["passes"]
    connections = [send(server, "/v1/completions", ENDLESS | {"stream": stream}) for stream in (True, False, True)]
    wait_for(server, running=2, queued=1)
    with pytest.raises(openai.RateLimitError) as refusal:
        complete(client, "It")
    assert int(refusal.value.response.headers["Retry-After"]) >= 1
    for connection in connections:
        connection.close()
    wait_for(server, running=0, queued=0)
    assert health(server)["passes"] - before < 400
    assert complete(client, "It").usage.completion_tokens == 8


def test_a_policy_for_one_request_which_reads_no_file(client):
    def scores(**extra):
        return complete(client, "It was", logprobs=0, extra_body=extra).choices[0].logprobs.token_logprobs

    assert scores(policy="k=2") == scores(experts_per_token=2) != scores()
    assert scores(policy="share=0.5") != scores()
    for policy, message in ("mask=pyproject.toml", "No file is read"), ("k=0", "from 1 to"), ("best", "not a term"):
        with pytest.raises(openai.BadRequestError, match=message) as refusal:
            scores(policy=policy)
        assert refusal.value.param == "policy"


def test_stopping_answers_the_clients_and_saves_the_state(server, state):
    connection = send(server, "/v1/completions", ENDLESS)
    wait_for(server, running=1)
    server.process.send_signal(signal.SIGHUP)
    assert connection.getresponse().status == 503
    server.process.wait(60)
    assert list(state.glob("steps/1/arrays"))
