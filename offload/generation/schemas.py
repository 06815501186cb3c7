"""How much of a JSON schema decoding can be held to."""

import re
from collections.abc import Mapping
from typing import Any

from absl import logging
from llguidance import LLMatcher

from kimi_k3.errors import FieldError
from kimi_k3.text.grammar import DEFINITIONS, Schema, json_rule

# The keywords that hold schemas: one or a list of them; and one for each name.
NESTING = ("additionalItems", "additionalProperties", "allOf", "anyOf", "items", "oneOf", "prefixItems")
NAMING = ("patternProperties", "properties", *DEFINITIONS)


def enforceable(schema: Any, strict: bool, field: str) -> Schema:
    """A strict schema is enforced whole or refused. Of another, all is enforced but the keywords that cannot be."""
    if not isinstance(schema, Mapping):
        raise FieldError(field, "A schema is a JSON object.")
    if not (lacking := _problem_with(schema)):
        return schema
    if strict:
        raise FieldError(field, f"This strict schema cannot be enforced: {lacking} Change it, or leave out strict.")
    loosened = _loosened(schema)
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


def _loosened(schema: Any) -> Any:
    """Even the lenient mode fails on some patterns, such as a lookahead. So they are left out here.

    So is an unknown format, which lets a tool's argument be written as a plain string.
    """
    if isinstance(schema, list):
        return list(map(_loosened, schema))
    if not isinstance(schema, Mapping):
        return schema
    kept = dict(schema)
    for keyword, value in schema.items():
        if keyword in NESTING:
            kept[keyword] = _loosened(value)
        elif keyword in NAMING and isinstance(value, Mapping):
            kept[keyword] = {name: _loosened(inner) for name, inner in value.items()}
        elif keyword in ("format", "pattern") and _problem_with({"type": "string", keyword: value}):
            del kept[keyword]
    patterns = kept.get("patternProperties")
    if isinstance(patterns, Mapping) and _problem_with({"patternProperties": dict.fromkeys(patterns, True)}):
        del kept["patternProperties"]
        kept.pop("additionalProperties", None)  # which would now apply to the keys that the patterns matched
    return kept
