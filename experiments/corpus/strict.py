"""What the models of rows and turns share: nothing is converted or passed over unasked, and an error names its key."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, Strict, ValidationError, ValidationInfo, model_validator

from kimi_k3.errors import K3Error
from kimi_k3.experiments.corpus.options import key_of


def plain(value: Any) -> Any:
    """Arrays and tuples as lists, and NumPy's numbers as Python's."""
    if isinstance(value, tuple) or (isinstance(value, list) and value and isinstance(value[0], np.generic)):
        return list(map(plain, value))
    return value.tolist() if hasattr(value, "tolist") else value


def is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str | list | dict) and not value)


def from_json(value: Any) -> Any:
    """CSV holds a list or an object as JSON, and so do some tables."""
    try:
        return json.loads(value) if isinstance(value, str) else plain(value)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"is the text {value!r:.60}, which is not valid JSON") from error


OrJSON = BeforeValidator(from_json)
Flag = Annotated[bool, Strict(False)]  # also 0 and 1, and `false` or `TRUE` as CSV has them


class Keyed(BaseModel):
    """An object inside a row. Each of its keys is used, or harmless, or empty, or ignored by name; or it is refused.

    The context of validation is the names that `--ignore` gave.
    """

    model_config = ConfigDict(strict=True, extra="forbid")
    HARMLESS: ClassVar[frozenset[str]] = frozenset()
    MAY_BE_BLANK: ClassVar[frozenset[str]] = frozenset()  # keys for which an empty text is a value
    NEVER_IGNORED: ClassVar[frozenset[str]] = frozenset()  # keys for which `--ignore` means a column of that name

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, value: Any, info: ValidationInfo) -> Any:
        if not isinstance(value := from_json(value), Mapping):
            return value
        items = ((key_of(name), plain(item)) for name, item in value.items())
        given = [(key, item) for key, item in items if not is_empty(item) or (item == "" and key in cls.MAY_BE_BLANK)]
        if len(keys := dict(given)) < len(given):
            raise ValueError("has two keys that differ only in their letter case")
        passed_over = cls.HARMLESS | ((info.context or frozenset()) - cls.NEVER_IGNORED)
        return cls.reshape({key: item for key, item in keys.items() if key not in passed_over})

    @classmethod
    def reshape(cls, keys: dict[str, Any]) -> dict[str, Any]:
        """For an object that data sets write in several ways."""
        return keys


def refusal(error: ValidationError, shape: type[BaseModel], columns: Mapping[str, str]) -> K3Error:
    """`columns` gives the column that each of the shape's fields came from. An unknown key is the likeliest cause."""
    first = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
    problem = first["msg"].removeprefix("Value error, ")
    if not first["loc"]:
        return K3Error(f"{problem}.")
    field, *inside = first["loc"]
    column = columns.get(str(field), field)
    place = f"{column}{''.join(f'[{part}]' if isinstance(part, int) else f'.{part}' for part in inside)}"[:200]
    if first["type"] == "extra_forbidden":
        key = f"{inside[-1]!s:.60}"
        return K3Error(
            f"`{key}`, at `{place}`, is not a key that is read here, and may change the tokens or which are scored. "
            f"Rename it, or give --ignore {key} to go on without it."
        )
    if first["type"] == "value_error":
        return K3Error(f"`{place}` {problem}.")
    if first["type"] == "missing":
        return K3Error(f"`{place}` is missing.")
    wanted = shape.model_fields[str(field)].description
    if wanted and all(isinstance(part, int) for part in inside):
        return K3Error(f"`{column}` must be {wanted}.")
    return K3Error(f"`{place}`: {problem}, not {first['input']!r:.40}.")
