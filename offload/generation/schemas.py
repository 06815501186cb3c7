"""How much of a JSON schema decoding can be held to."""

import json
import math
import operator
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from absl import logging
from llguidance import LLMatcher, LLTokenizer

from kimi_k3.errors import FieldError
from kimi_k3.text.grammar import Schema, json_rule, rewritten

# Each bound's keyword, with the test that a number must pass.
LOWER = {"minimum": operator.ge, "exclusiveMinimum": operator.gt}
UPPER = {"maximum": operator.le, "exclusiveMaximum": operator.lt}
LARGEST = 2**63 - 1024  # llguidance makes a double of each number, and a 64-bit integer of its whole part
LARGEST_OPEN = 10**18 - 128  # llguidance fails on a range that begins beyond this and has no end
SMALLEST = 1e-40  # llguidance nests a pattern for each decimal place of a bound


class _Unwritable(Exception):
    """Says which number or range of a schema llguidance cannot write."""


def enforceable(schema: Any, strict: bool, field: str) -> Schema:
    """A strict schema is enforced whole or refused. Of another, all is enforced but the keywords that cannot be."""
    if not isinstance(schema, Mapping):
        raise FieldError(field, "A schema is a JSON object.")
    try:
        schema = rewritten(schema, _with_exact_numbers)
    except _Unwritable as error:
        cause = f"llguidance cannot write {error}, as its numbers have about 16 digits and stay below 2**63."
        raise FieldError(field, f"No reply can be held to this schema: {cause} Use a string instead.") from None
    except RecursionError:
        raise FieldError(field, "This schema is nested too deeply.") from None
    if not (lacking := _problem_with(schema)):
        return schema
    if strict:
        raise FieldError(field, f"This strict schema cannot be enforced: {lacking} Change it, or leave out strict.")
    loosened = rewritten(schema, _loosened)
    if problem := _problem_with(loosened, lenient=True):
        raise FieldError(field, f"No reply can be held to this schema: {problem} Correct the schema.")
    logging.warning("A schema in %s is enforced but for the keywords that llguidance lacks: %s", field, lacking)
    return loosened


def reason_in(message: str) -> str:
    """One of llguidance's messages, without its place in our grammar."""
    return re.sub(r"^at \d+\(\d+\): ", "", message.partition("\n")[0])[:300].rstrip(".:") + "."


def _problem_with(schema: Schema, lenient: bool = False) -> str | None:
    failed, messages = LLMatcher.validate_grammar_with_warnings(f"start: {json_rule(schema, lenient)}")
    return reason_in(messages[0]) if failed else None


def _loosened(schema: Schema) -> Schema:
    """Even the lenient mode fails on some patterns, such as a lookahead. So they are left out here.

    So is an unknown format, which lets a tool's argument be written as a plain string.
    """
    kept = dict(schema)
    for keyword in ("format", "pattern"):
        if keyword in kept and _problem_with({"type": "string", keyword: kept[keyword]}):
            del kept[keyword]
    patterns = kept.get("patternProperties")
    if isinstance(patterns, Mapping) and _problem_with({"patternProperties": dict.fromkeys(patterns, True)}):
        del kept["patternProperties"]
        kept.pop("additionalProperties", None)  # which would now apply to the keys that the patterns matched
    return kept


def _with_exact_numbers(schema: Schema) -> Schema:
    """Leaves only inclusive bounds, placed so that whatever llguidance lets through is within the given ones.

    llguidance lets 0 through for (0, 0.5], as it does any whole exclusive bound that is less than 1 from the other.
    For [0, 1) it lets 0.99999999999999999999 through, which is read as 1. And it rounds every number in a schema.
    """
    _require_writable([schema.get("const"), schema.get("enum")])
    kept = dict(schema)
    for inclusive, exclusive in (LOWER, UPPER):
        if isinstance(kept.get(exclusive), bool) and kept.pop(exclusive) and inclusive in kept:  # as in draft 4
            kept[exclusive] = kept.pop(inclusive)
    lower = {keyword: kept.pop(keyword) for keyword in LOWER if _is_number(kept.get(keyword))}
    upper = {keyword: kept.pop(keyword) for keyword in UPPER if _is_number(kept.get(keyword))}
    least = max((_inclusive(keyword, bound) for keyword, bound in lower.items()), default=-LARGEST)
    most = min((_inclusive(keyword, bound) for keyword, bound in upper.items()), default=LARGEST)
    given_in_order = all(low <= high for low in lower.values() for high in upper.values())
    if least > most and given_in_order:
        raise _Unwritable(f"a number within {json.dumps(lower | upper):.200}")
    if lower or most < -LARGEST_OPEN:
        kept.setdefault("minimum", least)
    if upper or least > LARGEST_OPEN:
        kept.setdefault("maximum", most)
    return kept


def _inclusive(keyword: str, bound: float) -> float:
    """The nearest number that is within the bound as llguidance reads it. It is infinite if there is none."""
    is_within = (LOWER | UPPER)[keyword]
    inwards = math.inf if keyword in LOWER else -math.inf
    number = float(min(max(bound, -LARGEST), LARGEST))
    while abs(number) <= LARGEST:
        if 0 < abs(number) < SMALLEST:
            number = math.copysign(SMALLEST, number) if number * inwards > 0 else 0.0
        given = int(number) if number.is_integer() else number
        read = float(_written(given))
        # In a range of the type `number`, a large bound is spelled as its shortest digits and then zeros.
        spelled = int(Decimal(repr(read))) if read.is_integer() else read
        if is_within(read, bound) and is_within(spelled, bound):
            return given
        number = math.nextafter(number, inwards)
    return inwards


def _require_writable(value: Any) -> None:
    if isinstance(value, Mapping):
        _require_writable(list(value.values()))
    elif isinstance(value, list | tuple):
        for inner in value:
            _require_writable(inner)
    elif _is_number(value) and (abs(value) > LARGEST or _written(value) != value):
        raise _Unwritable(f"the number {value!s:.80}")


def _written(number: float) -> float:
    """What llguidance writes for this constant. We ask it, as its parser does not always find the nearest double."""
    if isinstance(number, int) and abs(number) <= 2**53:
        return number
    matcher = LLMatcher(LLTokenizer("byte"), f"start: {json_rule({'const': number})}", log_level=0)
    written: float = json.loads(matcher.compute_ff_bytes())
    return written


def _is_number(value: Any) -> bool:
    """Anything else in a number's place, NaN too, is left for llguidance to refuse."""
    return not math.isnan(value) if isinstance(value, float) else isinstance(value, int) and not isinstance(value, bool)
