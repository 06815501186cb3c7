"""Checks of what users pass to the public functions, so that a mistake is named where it is made."""

import contextlib
import errno
import functools
import inspect
import operator
import os
import types
import typing
from collections import abc
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from pydantic_core import CoreSchema, SchemaValidator, ValidationError, core_schema

from kimi_k3.errors import K3Error

Function = TypeVar("Function", bound=abc.Callable[..., Any])

WORDS: dict[Any, str] = {
    bool: "True or False",
    int: "an integer",
    float: "a number",
    str: "a text",
    bytes: "bytes",
    types.NoneType: "None",
    os.PathLike: "a path",
    abc.Callable: "a function",
    abc.Mapping: "a dict",
    abc.Sequence: "a list",
    abc.Iterable: "a list",
}


def checked(function: Function) -> Function:
    """Refuse an argument that is not of its annotated kind. NumPy's numbers and whole floats pass as Python's integers.

    Any other argument reaches the function as the same object, and what it holds is not looked at. That rules out
    pydantic's `validate_call`, which copies lists, wraps generators, and takes no array for a sequence.
    """
    signature = inspect.signature(function)

    @functools.cache  # made at the first call, so that no import waits for them
    def checks() -> dict[str, _Check]:
        annotations = {name: parameter.annotation for name, parameter in signature.parameters.items()}
        return {name: _check_of(kind) for name, kind in annotations.items() if kind not in (signature.empty, Any)}

    @functools.wraps(function)
    def call(*args: Any, **keywords: Any) -> Any:
        try:
            bound = signature.bind(*args, **keywords)
        except TypeError:
            return function(*args, **keywords)  # for Python's own message
        for name, value in bound.arguments.items():
            if check := checks().get(name):
                bound.arguments[name] = check.apply(name, value)
        return function(*bound.args, **bound.kwargs)

    return typing.cast(Function, call)


@dataclass(frozen=True)
class _Check:
    validator: SchemaValidator
    expected: str

    def apply(self, name: str, value: Any) -> Any:
        try:
            return self.validator.validate_python(value)
        except ValidationError:
            raise K3Error(f"{name} must be {self.expected}, not {value!r:.60}.") from None


def _check_of(annotation: Any) -> _Check:
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    members = typing.get_args(annotation) if is_union else [annotation]
    kinds = [typing.get_origin(member) or member for member in members]
    numbers_first = sorted(kinds, key=lambda kind: kind not in (int, float))  # an array of no axes is an Iterable too
    schema = core_schema.union_schema([_schema_of(kind, kinds) for kind in numbers_first], mode="left_to_right")
    return _Check(SchemaValidator(schema), _in_words(kinds))


def _schema_of(kind: Any, kinds: list[Any]) -> CoreSchema:
    """For one of the kinds that a parameter allows."""
    if kinds == [bool]:
        return core_schema.no_info_plain_validator_function(_flag)
    if kind is float:
        return core_schema.no_info_plain_validator_function(_number)
    if kind is int:
        convert = _size_in_bytes if str in kinds else _whole_as_integer
        return core_schema.no_info_before_validator_function(convert, core_schema.int_schema(strict=True))
    return core_schema.is_instance_schema(abc.Iterable if kind is abc.Sequence else kind)


def _in_words(kinds: list[Any]) -> str:
    if os.PathLike in kinds:
        kinds = [os.PathLike if kind is str else kind for kind in kinds]
    words = dict.fromkeys(WORDS[kind] for kind in kinds if kind in WORDS)
    return " or ".join(words) or f"a {kinds[0].__name__}"


def _flag(value: Any) -> Any:
    if isinstance(value, str):
        raise ValueError('"no" and "off" would count as true')
    return value


def _number(value: Any) -> int | float:
    if not isinstance(value, str | bytes | bool | np.bool_):
        for convert in (operator.index, float):
            with contextlib.suppress(TypeError, ValueError):
                return convert(value)
    raise ValueError("not a number")


def _whole_as_integer(value: Any) -> int | float:
    number = _number(value)
    return int(number) if isinstance(number, float) and number.is_integer() else number


def _size_in_bytes(value: Any) -> int | float:
    """A share of another size need not be whole."""
    number = _whole_as_integer(value)
    return int(number) if 0 < number < 2**63 else number


def user_path(name: str | os.PathLike[str]) -> Path:
    """With `~` expanded. A path that no file can have is refused; one that does not exist yet is not."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib's raises for an unknown user)
    try:
        path.stat()
    except ValueError as error:
        raise K3Error(f"{os.fspath(name)!r:.200} is not a path: {error}.") from error
    except OSError as error:
        if error.errno == errno.ELOOP:
            raise K3Error(f"{path} is a loop of symbolic links.") from error
        if error.errno == errno.ENAMETOOLONG:
            raise K3Error(f"{path!s:.200} is too long for a path.") from error
    return path
