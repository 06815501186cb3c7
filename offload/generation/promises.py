"""What a request's tools and response format promise of the reply, as rules for constrained decoding."""

import importlib.util
from collections.abc import Mapping, Sequence
from typing import Any

from absl import logging

from kimi_k3.config import Config
from kimi_k3.errors import FieldError, K3Error
from kimi_k3.text import chat
from kimi_k3.text.grammar import ANY_OBJECT, Rules, Schema

NO_ARGUMENTS: Schema = {"type": "object", "properties": {}}
INSTALL = "Install the extra: pip install 'kimi-k3-jax[serve]'."

Json = Mapping[str, Any]


def grammar_bytes(config: Config) -> int:
    """What llguidance's index of the vocabulary takes."""
    return 800 * config.vocabulary


def read_choice(tool_choice: Any) -> tuple[str, list[str] | None]:
    """`auto`, `none` or `required`; and the names of the tools that may be called, if not all may."""
    match tool_choice:
        case None | "auto" | "none" | "required":
            return tool_choice or "auto", None
        case {"type": "function", "function": {"name": str(name)}}:
            return "required", [name]
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(tools)}}:
            return mode, [_function(tool).get("name", "") for tool in tools]
    named = '{"type": "function", "function": {"name": ...}}'
    raise FieldError("tool_choice", f"It is auto, none, required, or {named}.")


def find_rules(tools: Sequence[Json], tool_choice: Any, parallel: bool, response_format: Json | None) -> Rules | None:
    """None if nothing is promised. A schema that cannot be enforced is refused only if it is `strict`."""
    mode, names = read_choice(tool_choice)
    functions = {str(function.get("name")): function for function in map(_function, tools)}
    if unknown := set(names or ()) - functions.keys():
        raise FieldError("tool_choice", f"There is no tool {min(map(str, unknown))!r:.80}.")
    functions = {name: own for name, own in functions.items() if mode != "none" and (names is None or name in names)}
    must_call = mode == "required" and bool(functions)
    one_call = bool(functions) and (not parallel or (names is not None and tool_choice["type"] == "function"))
    form = response_format or {}
    is_json, wrapper = form.get("type") in ("json_object", "json_schema"), form.get("json_schema")
    is_strict = isinstance(wrapper, Mapping) and bool(wrapper.get("strict"))
    is_needed = is_strict or one_call or names is not None or any(own.get("strict") for own in functions.values())
    if not (is_needed or must_call or is_json):
        return None
    if not importlib.util.find_spec("llguidance"):
        if is_needed:
            raise K3Error(f"strict, a named tool and parallel_tool_calls=False need llguidance. {INSTALL}")
        logging.warning("Without llguidance the model is told of the format, and is not held to it. %s", INSTALL)
        return None
    schema = chat.response_schema(form) if form.get("type") == "json_schema" else ANY_OBJECT
    parameters = {
        name: _enforceable(own.get("parameters") or NO_ARGUMENTS, bool(own.get("strict")), "tools")
        for name, own in functions.items()
    }
    return Rules(
        _enforceable(schema, is_strict, "response_format") if is_json else None, parameters, must_call, one_call
    )


def _function(tool: Any) -> Json:
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    return function if isinstance(function, Mapping) else {}


def _enforceable(schema: Any, strict: bool, field: str) -> Schema:
    from kimi_k3.offload.generation.constraint import problem_with

    if not (problem := problem_with(schema) if isinstance(schema, Mapping) else "A schema is an object."):
        return schema
    if strict:
        raise FieldError(field, f"This strict schema cannot be enforced: {problem}")
    logging.warning("A schema in %s cannot be enforced, so any JSON object is allowed: %s", field, problem)
    return ANY_OBJECT
