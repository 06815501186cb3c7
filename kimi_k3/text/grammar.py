"""The grammar of a reply whose tool calls or answer must fit JSON schemas, in llguidance's dialect of Lark.

It begins inside the `response` element. Tags are given as token ids, so they are spelled as `chat.render` spells them.
"""

import functools
import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from kimi_k3.text import chat
from kimi_k3.text.tokenizer import Tokenizer

Schema = Mapping[str, Any]

ANY_OBJECT: Schema = {"type": "object"}
TYPES = ["string", "number", "boolean", "null", "object", "array"]
DEFINITIONS = ("$defs", "definitions")
NOTES = {"$comment", "$schema", "default", "deprecated", "description", "examples", "title", *DEFINITIONS}
# The keywords that hold a schema for each name, and those that hold plain values. A `$ref` may point into any other.
NAMING = ("patternProperties", "properties", *DEFINITIONS)
VALUES = ("const", "default", "enum", "example", "examples")
OTHER_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')
MAX_UNORDERED = 5  # arguments that may come in any order, which takes a rule for each subset
MAX_CHOICES = 32  # of one argument; nested choices multiply
MAX_SHORT_FRACTIONS = 4  # of one bound; a longer one can still be written, with a 0 after it
MAX_DEPTH = 4  # of `$ref` and `anyOf`, which may be circular
# A space may follow a separator. Free whitespace would let a model write nothing else until it ran out of tokens.
STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


@dataclass(frozen=True)
class Rules:
    answer: Schema | None  # None for free text
    tools: Mapping[str, Schema]  # the parameters of those that may be called
    must_call: bool = False
    one_call: bool = False


class _NeedsJSON(Exception):
    """A schema that cannot be enforced argument by argument."""


def reply_grammar(tokenizer: Tokenizer, rules: Rules) -> str:
    def ids(segments: list[chat.Segment]) -> str:
        return " ".join(f"<[{token}]>" for token in chat.encode(tokenizer, segments))

    def element(tag: str, body: str, **attributes: object) -> str:
        return f"{ids(chat.open_tag(tag, **attributes))} {body} {ids(chat.close_tag(tag))}"

    def rule(body: str) -> str:
        lines.append(f"rule_{len(lines)}: {body}")
        return f"rule_{len(lines) - 1}"

    def arguments(schema: Schema) -> str:
        """The model's own way is an element for each argument. The format can also hold them all as one JSON text."""
        try:
            members = [(key, _few(_values(own, schema))) for key, own in _properties(schema).items()]
        except (_NeedsJSON, AttributeError, KeyError, TypeError):
            return element("json", rule(json_rule({**ANY_OBJECT, **schema})), type="object")
        choices = {key: [element("argument", rule(v), key=key, type=t) for t, v in values] for key, values in members}
        names, required = {key: rule(" | ".join(own)) for key, own in choices.items()}, set(schema.get("required", ()))
        if len(names) > MAX_UNORDERED:  # then in the order in which the prompt shows them
            return " ".join(names[key] + "?" * (key not in required) for key in sorted(names))

        @functools.cache
        def any_order(left: frozenset[str]) -> str:
            choice = " | ".join(f"{names[key]} {any_order(left - {key})}" for key in sorted(left))
            return rule(f"({choice}){'?' * left.isdisjoint(required)}") if left else ""

        return any_order(frozenset(names))

    def call(name: str, schema: Schema) -> str:
        *start, _, quote, sep = chat.open_tag("call", tool=name, index=1)
        return f"{ids(start)} /[1-9][0-9]?/ {ids([quote, sep])} {arguments(schema)} {ids(chat.close_tag('call'))}"

    lines: list[str] = []
    answer = f"<[0-{min(tokenizer.control.values()) - 1}]>*" if rules.answer is None else rule(json_rule(rules.answer))
    answered = ids(chat.close_tag("response"))
    end = ids([*chat.close_tag("message"), chat.Segment(chat.END_OF_MESSAGE, True)])
    ways = [] if rules.must_call else [f"{answer} {answered}"]
    if rules.tools:
        calls = rule(" | ".join(call(*tool) for tool in rules.tools.items())) + "+" * (not rules.one_call)
        aside = answer if rules.answer is None and not rules.must_call else ""
        ways.append(f"{aside} {answered} {element('tools', calls)}")
    return "\n".join([f"start: ({' | '.join(ways)}) {end}", *lines])


def json_rule(schema: Schema, lenient: bool = True) -> str:
    """A lenient rule passes over the keywords that llguidance lacks. A strict schema has been found to have none."""
    schema = rewritten(schema, _with_short_fractions)
    return "%json " + json.dumps({**schema, "x-guidance": STYLE | {"lenient": lenient}})


def rewritten(schema: Any, change: Callable[[Schema], Schema]) -> Any:
    """A copy, with the change made to the schema and to each one within it."""
    if isinstance(schema, list | tuple):
        return [rewritten(inner, change) for inner in schema]
    if not isinstance(schema, Mapping):
        return schema
    copied = dict(schema)
    for keyword, value in schema.items():
        if keyword in NAMING and isinstance(value, Mapping):
            copied[keyword] = {name: rewritten(inner, change) for name, inner in value.items()}
        elif keyword not in VALUES:
            copied[keyword] = rewritten(value, change)
    return change(copied)


def _with_short_fractions(schema: Schema) -> Schema:
    """llguidance's ranges lack the fractions with which a bound begins, such as 0.9 and 0.99 for a maximum of 0.999.

    So ranges that end at them are offered too. The schema's own bounds still apply, so no invalid number is added.
    """
    typed = {"type": schema["type"]} if "type" in schema else {}  # without it, each range is compiled for every type
    ranges = []
    for keyword, sign in (("minimum", -1), ("maximum", 1)):
        if isinstance(bound := schema.get(keyword), float) and sign * bound > 0:
            whole, _, places = f"{Decimal(str(bound)):f}".partition(".")
            ends = [float(f"{whole}.{places[:count]}") for count, digit in enumerate(places[:-1], 1) if digit != "0"]
            if ends:
                ranges += [typed | {keyword: end} for end in [*ends[:MAX_SHORT_FRACTIONS], bound]]
    others = schema.get("allOf", [])
    if not ranges or schema.get("type") == "integer" or not isinstance(others, list):
        return schema
    return {**schema, "allOf": [*others, {"anyOf": ranges}]}


def _properties(schema: Schema) -> Mapping[str, Any]:
    properties, others = schema["properties"], schema.keys() - NOTES - {"additionalProperties", "required", "type"}
    open_ended = not properties and schema.get("additionalProperties", False) is not False
    if OTHER_REFERENCE.search(json.dumps(schema)):
        raise _NeedsJSON
    if others != {"properties"} or open_ended or not properties.keys() >= set(schema.get("required", ())):
        raise _NeedsJSON
    return properties


def _few(values: Iterator[tuple[str, str]]) -> list[tuple[str, str]]:
    if not 0 < len(listed := list(itertools.islice(values, MAX_CHOICES + 1))) <= MAX_CHOICES:
        raise _NeedsJSON
    return listed


def _values(schema: Any, root: Schema, depth: int = 0) -> Iterator[tuple[str, str]]:
    """Each type that an argument may have, with its grammar. A string is written raw, and the rest as JSON."""
    schema = {key: value for key, value in ({} if schema is True else schema).items() if key not in NOTES}
    if depth > MAX_DEPTH:
        raise _NeedsJSON
    if schema.keys() == {"$ref"}:
        _, place, name = [*schema["$ref"].split("/", 2), "", ""][:3]
        yield from _values(root[place][name], root, depth + 1)
    elif schema.keys() == {"anyOf"} and schema["anyOf"]:
        yield from (value for branch in schema["anyOf"] for value in _values(branch, root, depth + 1))
    elif schema.keys() & {"$ref", "allOf", "anyOf", "if", "not", "oneOf"}:
        raise _NeedsJSON
    else:
        listed = schema.get("enum")
        if "const" in schema:
            listed = [schema["const"]] if listed is None or schema["const"] in listed else []
        if listed == []:
            raise _NeedsJSON
        kinds = schema.get("type")
        possible = [chat.JSON_TYPES.get(type(value), "null") for value in listed] if listed else TYPES
        definitions = {place: root[place] for place in DEFINITIONS if place in root and "$ref" in str(schema)}
        for kind in [kinds] if isinstance(kinds, str) else dict.fromkeys(kinds or possible):
            if (named := "number" if kind == "integer" else kind) in possible:
                own = schema | definitions | {"type": kind}
                yield named, _string(schema, listed) if kind == "string" else json_rule(own)


def _string(schema: Schema, listed: list[Any] | None) -> str:
    limits = schema.get("minLength", 0), schema.get("maxLength", "")
    if schema.keys() & {"pattern", "format"} or not all(type(limit) is int or limit == "" for limit in limits):
        raise _NeedsJSON
    if listed is None:
        return "/(?s:.{{{},{}}})/".format(*limits)
    if limits != (0, "") or not (texts := [value for value in listed if isinstance(value, str)]):
        raise _NeedsJSON
    return " | ".join(json.dumps(text, ensure_ascii=False) for text in texts)
