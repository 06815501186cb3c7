"""All that has been released: names, arguments with their defaults, fields, flags and routes.

`public.txt` may gain lines and never loses one. `python -P tests/test_public.py >> tests/public.txt` adds the new ones.
"""

import argparse
import dataclasses
import inspect
import re
from pathlib import Path
from types import SimpleNamespace

import kimi_k3
from kimi_k3 import experiments, offload
from kimi_k3.app.main import make_parser
from kimi_k3.app.server.bodies import ChatBody, CompletionBody
from kimi_k3.app.server.routes import make_app

RELEASED = Path(__file__).with_name("public.txt")
METHODS = {
    "Model": "generate generate_batch chat chat_batch logits logits_batch save_state load_state preload close "
    "gradients gradients_batch unembed activations activations_batch value_and_grad weight weight_names",
    "Edit": "add zero replace project_out",
    "Logits": "save",
    "Config": "from_dict",
    "Tokenizer": "encode decode",
}
PROPERTIES = {"Config": ["kda_layers"]}


def arguments(name, function):
    yield name
    for place, argument in enumerate(inspect.signature(function).parameters.values()):
        where = f" at {place}" if argument.kind == argument.POSITIONAL_OR_KEYWORD else ""
        default = (
            ""
            if argument.default is argument.empty
            else f" = {getattr(argument.default, '__name__', argument.default)}"
        )
        yield f"{name}({argument.name}{default}){where}".replace(" = )", " = '')")


def python_api():
    for module in (kimi_k3, offload, experiments):
        for name in module.__all__:
            yield (full := f"{module.__name__}.{name}")
            if inspect.isfunction(value := getattr(module, name)):
                yield from arguments(full, value)
            elif dataclasses.is_dataclass(value):
                yield from (f"{full}.{field.name}" for field in dataclasses.fields(value) if field.name[0] != "_")
            yield from (f"{full}.{attribute}" for attribute in PROPERTIES.get(name, ()) if hasattr(value, attribute))
            for method in METHODS.get(name, "").split():
                yield from arguments(f"{full}.{method}", getattr(value, method))


def flags():
    [commands] = (action for action in make_parser()._actions if isinstance(action, argparse._SubParsersAction))
    for command, parser in commands.choices.items():
        for action in parser._actions:
            if action.help != argparse.SUPPRESS and not action.dest.startswith(("help", "==")):
                line = f"kimi-k3 {command} {(action.option_strings or [action.metavar])[0]}"
                yield line + ("" if str(action.default) in ("None", "False", "[]") else f" = {action.default}")
                yield from (f"{line} {choice}" for choice in action.choices or ())


def routes():
    service = SimpleNamespace(model=SimpleNamespace(variant=offload.Variant(*"abcdef")), max_context=1)
    for path, methods in make_app(service, "name", None).openapi()["paths"].items():
        yield from (f"{method.upper()} {path}" for method in methods)
    for path, body in {"/v1/chat/completions": ChatBody, "/v1/completions": CompletionBody}.items():
        yield from (f"POST {path} {field}" for field in body.model_fields)


def harness():
    from kimi_k3.experiments.harness import HarnessModel

    yield from arguments("kimi_k3.experiments.harness.HarnessModel", HarnessModel)


def present():
    return {*python_api(), *flags(), *routes(), *harness()}


def test_nothing_that_was_released_has_gone_and_all_that_is_public_is_listed():
    released = set(RELEASED.read_text().splitlines())
    made_optional = {re.sub(r" = .*\)", ")", line) for line in present()}
    assert sorted(released - present() - made_optional) == []
    assert sorted(present() - released) == []


if __name__ == "__main__":
    print(*sorted(present() - set(RELEASED.read_text().splitlines())), sep="\n")
