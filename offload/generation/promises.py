"""What a request's tools and response format promise of the reply, as rules for constrained decoding."""

from collections.abc import Mapping, Sequence
from typing import Any

from kimi_k3.config import Config
from kimi_k3.errors import FieldError
from kimi_k3.offload.generation.schemas import enforceable
from kimi_k3.text import chat
from kimi_k3.text.grammar import ANY_OBJECT, Rules, Schema

NO_ARGUMENTS: Schema = {"type": "object", "properties": {}}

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
    """None if nothing is promised."""
    mode, names = read_choice(tool_choice)
    functions = {str(function.get("name")): function for function in map(_function, tools)}
    if unknown := set(names or ()) - functions.keys():
        raise FieldError("tool_choice", f"There is no tool {min(map(str, unknown))!r:.80}.")
    functions = {
        name: function for name, function in functions.items() if mode != "none" and (names is None or name in names)
    }
    must_call = mode == "required" and bool(functions)
    one_call = bool(functions) and (not parallel or (names is not None and tool_choice["type"] == "function"))
    form = response_format or {}
    is_json, wrapper = form.get("type") in ("json_object", "json_schema"), form.get("json_schema")
    is_strict = isinstance(wrapper, Mapping) and bool(wrapper.get("strict"))
    has_strict_tool = any(function.get("strict") for function in functions.values())
    if not (is_json or is_strict or must_call or one_call or has_strict_tool or names is not None):
        return None
    schema = chat.response_schema(form) if form.get("type") == "json_schema" else ANY_OBJECT
    parameters = {
        name: enforceable(function.get("parameters") or NO_ARGUMENTS, bool(function.get("strict")), "tools")
        for name, function in functions.items()
    }
    return Rules(
        enforceable(schema, is_strict, "response_format") if is_json else None, parameters, must_call, one_call
    )


def _function(tool: Any) -> Json:
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    return function if isinstance(function, Mapping) else {}
