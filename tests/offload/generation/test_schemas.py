"""The numbers that llguidance's matcher lets through, against those that `jsonschema` finds valid."""

import json
import math
import random
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import jsonschema
import pytest
from llguidance import LLMatcher, LLTokenizer

from kimi_k3.errors import FieldError
from kimi_k3.offload.generation.schemas import enforceable
from kimi_k3.text.grammar import Schema, json_rule

BYTES = LLTokenizer("byte")
SIZES = [0, 1e-30, 0.001, 0.09373711634780513, 0.5, 1, 1.5, 2, 10, 10.25, 935.5999898403429]
SIZES += [2**53 - 1, 2**53, 2**53 + 1, 2**60, 1234567890123456789, 2**63 - 1, 2**64, 1e30]
BOUNDS = sorted({sign * size for size in SIZES for sign in (1, -1)})
# Each gives a schema that holds another, and the text that then holds a value.
PLACES: list[Callable[[Schema], tuple[Schema, str]]] = [
    lambda inner: (inner, "%s"),
    lambda inner: ({"type": "object", "properties": {"const": inner}, "required": ["const"]}, '{"const":%s}'),
    lambda inner: ({"type": "array", "items": {"anyOf": [inner, {"type": "null"}]}}, "[%s]"),
    lambda inner: ({"$ref": "#/$defs/enum", "$defs": {"enum": inner}}, "%s"),
    lambda inner: ({"$ref": "#/components/Size", "components": {"Size": inner}}, "%s"),
    lambda inner: ({"allOf": [{key: value} for key, value in inner.items()]}, "%s"),
]


def accepted(schema: Schema, texts: list[str], strict: bool = True) -> list[str]:
    matcher = LLMatcher(BYTES, f"start: {json_rule(enforceable(schema, strict, 'tools'))}", log_level=0)
    return [text for text in texts if matcher.validate_tokens([*text.encode(), BYTES.eos_token]) > len(text)]


def texts_near(number: float) -> list[str]:
    doubles = [float(number), math.nextafter(number, math.inf), math.nextafter(number, -math.inf)]
    near = [Decimal(str(value)) for value in [*doubles, *map(int, doubles)]]
    near += [Decimal(str(number)) + sign * Decimal(step) for step in ("0", "1e-20", "0.0001", "1") for sign in (1, -1)]
    return ["-0", "-0.0", *(f"{value:f}" for value in near), f"{int(number)}.0"]


@pytest.mark.parametrize("place", range(len(PLACES)))
def test_no_number_that_is_let_through_breaks_its_bounds(place: int) -> None:
    rng = random.Random(place)
    enforced = 0
    for _ in range(50):
        start = rng.randrange(len(BOUNDS) - 1)
        lower = (rng.choice(["minimum", "exclusiveMinimum"]), BOUNDS[start])
        upper = (rng.choice(["maximum", "exclusiveMaximum"]), rng.choice(BOUNDS[start + 1 : start + 5]))
        bounds = dict(rng.choice([[lower], [upper], [lower, upper], [lower, upper]]))
        schema, form = PLACES[place]({"type": rng.choice(["number", "number", "integer"]), **bounds})
        texts = [form % text for bound in bounds.values() for text in texts_near(bound)]
        try:
            texts = accepted(schema, texts, strict=rng.random() < 0.5)
        except FieldError:
            continue
        enforced += bool(texts)
        validator = jsonschema.Draft202012Validator(schema)
        assert [text for text in texts if not validator.is_valid(json.loads(text))] == [], schema
    assert enforced > 30


@pytest.mark.parametrize(
    ("bounds", "inside", "outside"),
    [
        ({"exclusiveMinimum": 0, "maximum": 0.5}, ["0.5", "0.25", "0.0000001"], ["0", "0.0", "0.51"]),
        ({"exclusiveMinimum": 0, "exclusiveMaximum": 0.001}, ["0.0009", "0.0001"], ["0", "0.001"]),
        ({"minimum": -1.5, "exclusiveMaximum": -1}, ["-1.5", "-1.01"], ["-1", "-1.0"]),
        ({"minimum": 0, "exclusiveMaximum": 1}, ["0", "0.9", "0.99"], ["1", "0." + "9" * 20]),
        ({"minimum": 2, "exclusiveMinimum": True, "maximum": 2.5, "exclusiveMaximum": False}, ["2.1", "2.5"], ["2"]),
        ({"minimum": 0.1, "maximum": 0.155}, ["0.1", "0.15", "0.155"], ["0.16"]),
        ({"type": ["number", "null"], "exclusiveMinimum": -1}, ["-0.9", "-0.99", "null"], ["-1"]),
        ({"exclusiveMinimum": 1.2, "exclusiveMaximum": 1.5, "multipleOf": 0.1}, ["1.3", "1.4"], ["1.2", "1.5"]),
        ({"minimum": 3, "exclusiveMinimum": 1}, ["3"], ["2"]),
        ({"exclusiveMinimum": 0, "maximum": 0.9, "multipleOf": 0.25}, ["0.25", "0.75"], ["0", "0.3"]),
        ({"minimum": -3.4e38, "maximum": math.inf}, ["0", "-1.5", str(10**18)], [str(-(10**39))]),
        ({"type": "integer", "exclusiveMinimum": 0, "exclusiveMaximum": 3}, ["1", "2"], ["0", "3"]),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, ["-7", "1234567890123456789"], [str(2**63)]),
        ({"type": "integer", "minimum": 2**53 + 1}, [str(2**53 + 2)], [str(2**53)]),
        ({"type": "integer", "minimum": 10**18}, [str(10**18)], [str(10**18 - 1)]),
        ({"enum": [2**53, 0.1, math.pi], "default": {"const": 2**53 + 1}}, [str(2**53), "0.1", str(math.pi)], ["0"]),
    ],
)
def test_ordinary_schemas_keep_their_numbers(bounds: Schema, inside: list[str], outside: list[str]) -> None:
    assert accepted({"type": "number", **bounds}, inside + outside) == inside


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    ("inner", "named"),
    [
        ({"type": "integer", "enum": [1, 1234567890123456789]}, 1234567890123456789),
        ({"const": 9007199254740993}, 9007199254740993),
        ({"const": {"ids": [-9007199254740993]}}, -9007199254740993),
        ({"type": "integer", "const": 10**22}, 10**22),
        ({"const": 935.5999898403429}, 935.5999898403429),
        ({"type": "integer", "exclusiveMinimum": 2**64}, 2**64),
        ({"type": "number", "maximum": -1e30}, "-1e\\+30"),
    ],
)
def test_a_number_that_cannot_be_written_is_refused_by_name(inner: Schema, named: Any, strict: bool) -> None:
    for place in PLACES:
        with pytest.raises(FieldError, match=f"cannot write .*{named}"):
            enforceable(place(inner)[0], strict, "tools")


def test_bounds_that_hold_no_double_are_refused_by_name() -> None:
    with pytest.raises(FieldError, match=f"cannot write .*{2**53 + 1}"):
        enforceable({"type": "integer", "minimum": 2**53 + 1, "maximum": 2**53 + 1}, False, "tools")
