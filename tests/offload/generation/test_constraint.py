"""Constrained decoding. Random logits stand in for a model that would write anything."""

import itertools
import json

import jsonschema
import numpy as np
import pytest
from decoding import drain

from kimi_k3 import K3Error
from kimi_k3.offload import load
from kimi_k3.offload.generation.conversation import Conversation, chat_stop_ids
from kimi_k3.offload.generation.request import Request, Sampling
from kimi_k3.text import chat

ASKED = [{"role": "user", "content": "What is the weather in Paris?"}]
SHORT = {"type": "string", "maxLength": 6}
SMALL = {"type": "integer", "minimum": -5, "maximum": 90}


def closed(properties, required=None, **rest):
    required = list(properties) if required is None else required
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False, **rest}


NATIVE = {
    "none": closed({}),
    "scalars": closed({"city": SHORT | {"minLength": 2}, "days": SMALL, "hot": {"type": "boolean"}}),
    "optional": closed({"a": {"type": ["string", "null"], "maxLength": 3}, 'b "&c': {"const": 7}}, []),
    "enums": closed({"unit": {"enum": ["°C", 'a"b', "", 3, None]}, "both": {"anyOf": [SHORT, {"type": "null"}]}}),
    "nullable": closed({"unit": {"type": ["string", "null"], "enum": ["C", "F"]}}),
    "const": closed({"unit": {"enum": ["C", "F", 1], "const": "F"}, "n": {"enum": [1, 2], "const": 2}, "day": SMALL}),
    "bounds": closed({"rate": {"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}}),
    "wide": closed({key: {"type": "boolean"} for key in "gfedcba"}, ["c", "f"]),
    "nested": closed(
        {"at": {"$ref": "#/$defs/Place"}, "all": {"type": "array", "items": {"$ref": "#/$defs/Place"}, "maxItems": 2}},
        **{"$defs": {"Place": closed({"name": SHORT, "floor": SMALL})}},
    ),
}
AS_JSON = {
    "pattern": closed({"code": {"type": "string", "pattern": "^[A-Z]{2}\\d$"}}),
    "either": {"anyOf": [closed({"a": SMALL}), closed({"b": SHORT})]},
    "many": closed({"n": {"anyOf": [{"const": n} for n in range(40)]}}),
    "impossible": closed({"unit": {"enum": ["C"], "const": "F"}, "day": SMALL}, ["day"]),
    "recursive": closed({"next": {"anyOf": [{"type": "null"}, {"$ref": "#"}]}}),
}


@pytest.fixture(scope="module")
def model():
    with load(progress=False) as loaded:
        yield loaded


def tool(schema, name="get_weather", **rest):
    return {"type": "function", "function": {"name": name, "parameters": schema, **rest}}


def formatted(schema, strict=True):
    return {"type": "json_schema", "json_schema": {"name": "reply", "strict": strict, "schema": schema}}


def request_for(model, messages=ASKED, sampling=(), **form):
    checkpoint, conversation = model.runtime.checkpoint, Conversation(messages=messages, **form)
    prompt, reader = conversation.prompt(checkpoint), conversation.reader(checkpoint, ())
    stop_ids, constraint = chat_stop_ids(checkpoint), conversation.constraint(checkpoint)
    return Request(prompt, model.runtime.spec, 3000, Sampling(*sampling), stop_ids, reader, False, 1, None, constraint)


def babble(model, seed, **form):
    """Control tokens are favoured, so that free text ends soon, and every way to break the format is tried."""
    request, rng = request_for(model, **form), np.random.default_rng(seed)
    request.logprobs, favour = None, np.isin(range(model.config.vocabulary), list(model.tokenizer.control.values()))
    settings = model.runtime.settings
    while not (reason := request.choose(rng.gumbel(size=len(favour)).astype(np.float32) + 6 * favour, settings)):
        pass
    request.end(reason)
    return request


@pytest.mark.parametrize("name", NATIVE | AS_JSON)
def test_any_call_fits_its_schema(model, name):
    schema, texts = (NATIVE | AS_JSON)[name], set()
    for seed in range(8):
        request = babble(model, seed, tools=[tool(schema, strict=True)], tool_choice="required", thinking=seed % 2)
        assert request.finish_reason == "tool_calls" and not request.reader.text
        for call in request.reader.calls:
            jsonschema.validate(json.loads(call.arguments), schema)
            texts.add(call.arguments)
        assert ("<|open|>json" in model.tokenizer.decode(request.token_ids)) == (name in AS_JSON)
    assert len(texts) > 1 or name == "none"


@pytest.mark.parametrize("name", NATIVE | AS_JSON)
def test_any_answer_fits_its_schema(model, name):
    for seed in range(4):
        request = babble(model, seed, response_format=formatted(schema := (NATIVE | AS_JSON)[name]))
        assert request.finish_reason == "stop"
        jsonschema.validate(json.loads(request.reader.text), schema)


def test_a_few_arguments_may_come_in_any_order(model):
    tools = [tool(closed({key: {"const": 1} for key in "cba"}, ["b"]), strict=True)]
    calls = (call for n in range(60) for call in babble(model, n, tools=tools, tool_choice="required").reader.calls)
    orders = {"".join(json.loads(call.arguments)) for call in calls}
    assert orders == {"b", "ab", "ba", "bc", "cb", *map("".join, itertools.permutations("abc"))}


def test_which_tools_are_called_and_how_often(model):
    def called(**form):
        tools = [tool(NATIVE["none"], name, strict=True) for name in ("get", "get_more", "put")]
        return {tuple(call.name for call in babble(model, n, tools=tools, **form).reader.calls) for n in range(40)}

    def named(name):
        return {"type": "function", "function": {"name": name}}

    assert {min(2, len(calls)) for calls in called()} == {0, 1, 2}
    assert called(parallel_tool_calls=False) == {(), ("get",), ("get_more",), ("put",)}
    assert called(tool_choice=named("get")) == {("get",)}
    some = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named("get"), named("put")]}}
    assert called(tool_choice=some, parallel_tool_calls=False) == {("get",), ("put",)}
    assert called(tool_choice="none") == {()}


@pytest.mark.slow
def test_a_model_that_keeps_the_format_writes_what_it_would_have_and_in_fewer_passes(model):
    city = closed({"city": {"type": "string"}})
    free, held = (model.chat(ASKED, tools=[tool(city)], temperature=0, parallel_tool_calls=p) for p in (True, False))
    assert held.token_ids == free.token_ids and held.reasoning and held.finish_reason == "tool_calls"
    assert held.stats.passes < free.stats.passes - 10


@pytest.mark.slow
def test_drafts_and_shared_passes_change_no_bit(model):
    def requests(model):
        form = {"response_format": formatted(NATIVE["nested"]), "sampling": (0.7, 1.0, 3)}
        calling = {"tools": [tool(NATIVE["scalars"])], "tool_choice": "required", "parallel_tool_calls": False}
        return [request_for(model, thinking=False, **own) for own in (form, calling)]

    for request in (alone := requests(model)):
        request.expected = lambda *_: []
        assert model.runtime.run([request]).draft_tokens == 0
    with load(draft="ngram", progress=False) as drafting:
        assert drafting.runtime.run(together := requests(drafting)).accepted_tokens > 10
    assert [request.scores for request in together] == [request.scores for request in alone]
    jsonschema.validate(json.loads(alone[0].reader.text), NATIVE["nested"])


@pytest.mark.slow
def test_a_grammar_that_fails_ends_only_its_own_request(model):
    form = {"response_format": formatted(closed({"sky": {"const": "clear"}})), "thinking": False}
    failing, sound = request_for(model, **form), request_for(model, **form)
    failing.constraint._matcher.consume_token(0)
    model.runtime.engine.waiting += [failing, sound]
    drain(model.runtime.engine)
    assert "cannot be held to its schema" in str(failing.error) and json.loads(sound.reader.text) == {"sky": "clear"}


def test_a_partial_message_counts_towards_the_schema(model):
    def begun(text):
        messages = [*ASKED, {"role": "assistant", "content": text, "partial": True}]
        schema = closed({"sky": {"enum": ["clear", "wet"]}})
        return babble(model, 0, messages=messages, response_format=formatted(schema))

    assert begun('{"sky": "c').reader.text == 'lear"}'
    with pytest.raises(K3Error, match="not the start of a reply"):
        begun("The sky")


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({"content": "It is"}, "think<|sep|><|close|>think<|sep|><|open|>response<|sep|>It is"),
        ({"reasoning_content": "Well", "name": "Ann"}, '"Ann"<|sep|><|open|>think<|sep|>Well'),
    ],
)
def test_a_partial_message_is_left_open_after_the_system_messages(fields, ending):
    segments = chat.render([*ASKED, {"role": "assistant", "partial": True, **fields}], tool_choice="none")
    text = "".join(segment.text for segment in segments)
    assert text.endswith(ending) and text.count('role="assistant"') == 1


@pytest.mark.slow
def test_medium_effort_is_high(model):
    high, medium = (model.chat(ASKED, thinking_effort=effort, max_tokens=1).stats for effort in ("high", "medium"))
    assert medium.passes == 0 < high.passes  # the same prompt, so its logits were cached


# A keyword that llguidance lacks, with the rest of its schema.
LACKING = {
    "uniqueItems": ({"uniqueItems": True}, {"type": "array", "items": SMALL, "maxItems": 2}),
    "format": ({"format": "path"}, SHORT),
    "lookahead": ({"pattern": "^(?!-)[0-9]*$"}, SHORT),
    "not": ({"not": {"const": 3}}, SMALL),
    "overlap": ({"patternProperties": {"a": SMALL, "b": SMALL}}, {"type": "object", "maxProperties": 0}),
}


@pytest.mark.parametrize("name", LACKING)
def test_a_keyword_that_cannot_be_enforced_leaves_the_rest_in_force(model, name):
    keyword, rest = LACKING[name]
    schema, enforced = (closed({"pattern": value, "day": SMALL}) for value in (rest | keyword, rest))
    for seed in range(2):
        answer = babble(model, seed, response_format=formatted(schema, strict=False), thinking=False)
        jsonschema.validate(json.loads(answer.reader.text), enforced)
        calling = babble(model, seed, tools=[tool(schema)], tool_choice="required", thinking=False)
        jsonschema.validate(json.loads(calling.reader.calls[0].arguments), enforced)
        assert ("<|open|>json" in model.tokenizer.decode(calling.token_ids)) == (name == "not")
    with pytest.raises(K3Error, match="tools: This strict schema cannot be enforced"):
        request_for(model, tools=[tool(schema, strict=True)])


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (closed({"a": {"type": "str"}}), "Invalid type: str"),
        (closed({"a": {"$ref": "#/$defs/Lost"}}), "does not exist"),
        (closed({"a": SMALL | {"minimum": 99}}), "Unsatisfiable"),
        ("object", "A schema is a JSON object"),
    ],
)
def test_a_schema_that_nothing_fits_is_refused_though_it_is_not_strict(model, schema, cause):
    with pytest.raises(K3Error, match=f"response_format: .*{cause}"):
        request_for(model, response_format=formatted(schema, strict=False))
