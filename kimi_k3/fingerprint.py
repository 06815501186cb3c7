"""A digest of a Python function and of all that it can reach: its code, closure, defaults and globals.

It is the same in every process. A pickle is not, and knows a module's functions by their names alone.
"""

import dataclasses
import dis
import functools
import hashlib
import os
import sys
import sysconfig
import types
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from kimi_k3.compat import as_numpy

MOST_OBJECTS = 200_000  # other than numbers and texts
READS_OF_GLOBALS = ("LOAD_GLOBAL", "LOAD_NAME", "IMPORT_NAME")
PLAIN = (type(None), bool, int, float, complex, str, range, types.EllipsisType)
CLASS_BOOKKEEPING = {"__dict__", "__doc__", "__firstlineno__", "__module__", "__slotnames__", "__weakref__"}
CLASS_BOOKKEEPING |= {"__annotations__", "__dataclass_fields__", "__dataclass_params__", "_abc_impl"}


def fingerprint(value: Any) -> str:
    """An object whose state cannot be read, or is too large to walk, makes a digest that equals no other."""
    try:
        return _Walk().digest([value])
    except RecursionError:
        return uuid.uuid4().hex


class _Walk:
    def __init__(self) -> None:
        self._open: dict[int, int] = {}  # the depth of each object that is being walked, for cycles
        self._count = 0
        self._names: set[str] = set()  # that the code so far has used, and so may read from a module
        self._done: dict[int, tuple[Any, str]] = {}  # with the object, so that its id is not used again

    def digest(self, value: Any) -> str:
        if type(value) in PLAIN:
            return f"{type(value).__name__} {value!r}"
        if id(value) in self._open:
            return f"cycle {self._open[id(value)]}"
        if id(value) in self._done:
            return self._done[id(value)][1]
        self._count += 1
        if self._count > MOST_OBJECTS:
            raise RecursionError
        self._open[id(value)] = len(self._open)
        digest = hashlib.sha256(type(value).__qualname__.encode())
        for part in self._parts(value):
            digest.update(hashlib.sha256(part.encode(errors="surrogatepass") if type(part) is str else part).digest())
        del self._open[id(value)]
        if not _is_read_by_name(value):
            self._done[id(value)] = value, digest.hexdigest()
        return digest.hexdigest()

    def _parts(self, value: Any) -> Iterator[Any]:
        """Texts and buffers."""
        if type(value) in (bytes, bytearray):
            yield value
        elif (type(value) is np.ndarray and not value.dtype.hasobject) or isinstance(value, jax.Array):
            yield f"{value.dtype} {value.shape}"
            yield as_numpy(value).tobytes()
        elif type(value) in (set, frozenset):
            yield from sorted(map(self.digest, value))
        else:
            yield from map(self.digest, self._contents(value))

    def _contents(self, value: Any) -> list[Any]:
        if type(value) in (tuple, list):
            return list(value)
        if type(value) in (dict, types.MappingProxyType):
            return list(value.items())
        if _is_read_by_name(value):
            return [item for item in sorted(vars(value).items()) if item[0] in self._names and item[0][:2] != "__"]
        match value:
            case types.CodeType():
                self._names.update(_names_in(value))
                counts = value.co_argcount, value.co_kwonlyargcount
                return [value.co_code, value.co_exceptiontable, value.co_consts, value.co_names, counts]
            case types.FunctionType():
                return self._of_function(value)
            case types.MethodType():
                return [value.__func__, value.__self__]
            case functools.partial():
                return [value.func, value.args, value.keywords]
            case types.ModuleType():
                return [value.__name__]
            case type() if _is_library(sys.modules.get(value.__module__)):
                return [value.__module__, value.__qualname__]
            case type():
                return [value.__bases__, [item for item in vars(value).items() if item[0] not in CLASS_BOOKKEEPING]]
            case property():
                return [value.fget]
            case functools.cached_property():
                return [value.func]
            case types.MemberDescriptorType() | types.GetSetDescriptorType():
                return [value.__name__]
        return self._of_object(value)

    def _of_function(self, function: types.FunctionType) -> list[Any]:
        """A library's function is taken without its module's globals."""
        code = function.__code__
        cells = [_contents_of(cell) for cell in function.__closure__ or ()]
        contents = [code, function.__defaults__, function.__kwdefaults__, cells]
        if _is_library(sys.modules.get(function.__globals__.get("__name__", ""))):
            return contents
        names = sorted(_globals_in(code))
        imported = {name: sys.modules[name] for name in names if not _is_library(sys.modules.get(name, sys))}
        reachable = imported | function.__globals__
        contents += [vars(function), [(name, reachable[name]) for name in names if name in reachable]]
        if {"environ", "getenv"} & (texts := _names_in(code)):
            contents.append([item for item in sorted(os.environ.items()) if item[0] in texts])
        return contents

    def _of_object(self, value: Any) -> list[Any]:
        if hasattr(value, "__wrapped__") and _is_library(sys.modules.get(type(value).__module__)):
            return [value.__wrapped__]  # of `jax.jit`, `functools.cache` and the like
        if dataclasses.is_dataclass(value) and hasattr(value, "__dict__"):
            return [type(value), vars(value)]
        if value is os.environ:  # the variables that a function names are taken with it
            return []
        if isinstance(value, np.ufunc):
            return [value.__name__]
        try:
            reduced = value.__reduce_ex__(4)
        except Exception:
            return [type(value) if type(value).__module__ in ("_thread", "_io") else uuid.uuid4().hex]
        if isinstance(reduced, str):
            return [reduced]
        return [type(value), *(list(part) if isinstance(part, Iterator) else part for part in reduced)]


def _names_in(code: types.CodeType) -> set[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    texts = (constant for constant in code.co_consts if isinstance(constant, str))  # as for `getattr`
    return set(code.co_names).union(texts, *inner)


def _globals_in(code: types.CodeType) -> set[str]:
    """With the modules that it imports. An attribute may have the name of a global that is nothing to it."""
    inner = (_globals_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    names = {step.argval for step in dis.get_instructions(code) if step.opname in READS_OF_GLOBALS}
    return (_names_in(code) if "globals" in names else names).union(*inner)


def _contents_of(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not yet assigned
        return None


def _is_read_by_name(value: Any) -> bool:
    """A user's module or an open model holds much that a function has no use for, and that changes."""
    if isinstance(value, types.ModuleType):
        return not _is_library(value)
    return type(value).__module__ == "kimi_k3.offload.api.model"


def _is_library(module: Any) -> bool:
    package = getattr(module, "__name__", "__main__").partition(".")[0]
    if package in ("kimi_k3", *sys.builtin_module_names):
        return True
    return package != "__main__" and str(getattr(sys.modules.get(package), "__file__", "")).startswith(
        _library_folders()
    )


@functools.cache
def _library_folders() -> tuple[str, ...]:
    installed = (folder for folder in sys.path if folder and any(Path(folder).glob("*.dist-info")))
    return sysconfig.get_path("stdlib"), *installed
