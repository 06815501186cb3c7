"""Checks of what users pass to the public functions, so that a mistake is named where it is made."""

import errno
import functools
import inspect
import operator
import os
import types
import typing
from collections import abc
from pathlib import Path
from typing import Any, TypeVar

from kimi_k3.errors import K3Error

Function = TypeVar("Function", bound=abc.Callable[..., Any])

WORDS: dict[Any, str] = {int: "an integer", float: "a number", str: "a text", bytes: "bytes", types.NoneType: "None"}
WORDS |= {os.PathLike: "a path", abc.Callable: "a function", abc.Mapping: "a dict"}
WORDS |= dict.fromkeys([abc.Sequence, abc.Iterable], "a list")


def checked(function: Function) -> Function:
    """Refuse an argument that is not of its annotated kind. NumPy's numbers and whole floats pass as integers."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*args: Any, **keywords: Any) -> Any:
        try:
            bound = signature.bind(*args, **keywords)
        except TypeError:
            return function(*args, **keywords)  # for Python's own message
        for name, value in bound.arguments.items():
            if (parameter := signature.parameters[name]).annotation not in (parameter.empty, Any):
                bound.arguments[name] = _conform(name, value, parameter.annotation)
        return function(*bound.args, **bound.kwargs)

    return typing.cast(Function, call)


def _conform(name: str, value: Any, annotation: Any) -> Any:
    if annotation is bool:
        if isinstance(value, str):  # "no" and "off" would count as true
            raise K3Error(f"{name} must be True or False, not {value!r:.60}.")
        return value
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    kinds = [typing.get_origin(kind) or kind for kind in (typing.get_args(annotation) if is_union else [annotation])]
    if (int in kinds or float in kinds) and (number := _number(value)) is not None:
        if float in kinds or isinstance(number, int):
            return number
        if number.is_integer() or (str in kinds and 0 < number < 2**63):  # the second is a size in bytes
            return int(number)
    for kind in kinds:
        is_list = kind in (abc.Sequence, abc.Iterable)
        if kind not in (int, float) and isinstance(value, abc.Iterable if is_list else kind):
            return value
    words = (WORDS[os.PathLike if kind is str and os.PathLike in kinds else kind] for kind in kinds if kind in WORDS)
    allowed = " or ".join(dict.fromkeys(words)) or f"a {kinds[0].__name__}"
    raise K3Error(f"{name} must be {allowed}, not {value!r:.60}.")


def _number(value: Any) -> int | float | None:
    for convert in (operator.index, float):
        try:
            return None if isinstance(value, str | bytes) else convert(value)
        except (TypeError, ValueError):
            continue
    return None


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
