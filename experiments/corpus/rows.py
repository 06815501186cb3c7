"""From a record to a checked row: a text, token ids or a conversation, and which of its tokens are scored."""

import io
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kimi_k3.errors import K3Error
from kimi_k3.experiments.corpus import conversations
from kimi_k3.experiments.corpus.documents import printable
from kimi_k3.images import Image
from kimi_k3.offload.checkpoint.folder import Checkpoint
from kimi_k3.offload.generation.prompts import is_url, open_images

IDS, TURNS = ("ids", "input_ids"), ("messages", "conversations", "conversation")
COLUMNS = ("ids", "text", "input_ids", *TURNS, "instruction", "completion")  # the first that a row has is read
MASKS = ("loss_mask", "completion_mask", "assistant_masks")
IGNORED_LABEL = -100

Fields = dict[str, Any]


@dataclass(frozen=True)
class Row:
    content: str | NDArray[np.int32] | Fields  # the last is a conversation
    domain: str
    source: str
    images: tuple[Image, ...] = ()
    scored: NDArray[np.bool_] | None = None
    column: str = ""
    goes_on: bool = False  # a later slice of a text file
    prompt: str = ""  # the start of the text, which is not scored


def make_row(record: Any, source: str, domain: str, folder: Path, model: Checkpoint, column: str | None) -> Row | None:
    """None if it is empty. An image's path is from `folder`."""
    try:
        given, column = _fields(record, column)
        fields = {name: value for name, value in given.items() if value is not None}
        if isinstance(named := fields.get("domain", ""), list | dict):
            raise K3Error("`domain` must be a name.")
        images = tuple(open_images(model, _image_sources(fields.get("images") or fields.get("image"), folder)))
        name = _choose_column(given, fields, column)
        prompt, scored = "", None
        if name == "completion" and column is None and "prompt" in fields:
            prompt, content = _completed(fields)
        else:
            content, scored = _content(name, fields, model) if name in fields else ("", None)
    except K3Error as error:
        raise K3Error(f"{source}: {error}") from error
    if not (images or content.strip() if isinstance(content, str) else len(content)):
        return None
    domain = printable(str(named).strip() or domain)
    return Row(content, domain, printable(source), images, scored, name, prompt=prompt)


def _fields(record: Any, column: str | None) -> tuple[Fields, str | None]:
    """And the column to read. A row may also be a bare text, or a list of ids or of messages."""
    if isinstance(record := _plain(record), str | list):
        return {"row": record}, "row"
    if not isinstance(record, Mapping):
        raise K3Error(f"a row must be an object with `text` or `ids`, not {record!r:.40}.")
    return {_key(name): _plain(value) for name, value in record.items() if _key(name)}, column


def _key(name: Any) -> str:
    return str(name).strip().lower()


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _choose_column(given: Fields, fields: Fields, column: str | None) -> str:
    if column is not None:
        if not (names := [name for name in map(_key, [column, *column.split(",")]) if name in given]):
            raise K3Error(f"there is no column {column!r:.60}. Its columns are {_listed(given)}.")
        return names[0]
    if "input_ids" in fields and "ids" not in fields and any(_is_list(fields, name) for name in ("labels", *MASKS)):
        return "input_ids"
    if not any(name in given for name in (*COLUMNS, "image", "images")):
        raise K3Error(
            f"a row needs `text` or `ids`, `messages` or `image`. Its columns are {_listed(given)}: "
            "choose one with --column."
        )
    return next((name for name in COLUMNS if name in fields), "")


def _listed(given: Fields) -> str:
    return f"{', '.join(map(repr, given)):.300}" or "none"


def _is_list(fields: Fields, name: str) -> bool:
    return isinstance(fields.get(name), list) or str(fields.get(name)).startswith("[")


def _decoded(fields: Fields, name: str) -> Any:
    """CSV holds a list as JSON, and so do some tables."""
    try:
        return json.loads(fields[name]) if isinstance(fields[name], str) else fields[name]
    except (ValueError, RecursionError) as error:
        raise K3Error(f"`{name}` must be a list, or the JSON of one.") from error


def _content(name: str, fields: Fields, model: Checkpoint) -> tuple[Any, NDArray[np.bool_] | None]:
    value = _decoded(fields, name) if name in IDS + TURNS else fields[name]
    if name == "instruction":
        return conversations.with_form(conversations.from_alpaca(fields), fields), None
    if isinstance(value, str) and name not in IDS + TURNS:
        return value, _mask(fields, None)
    if name == "text" or not isinstance(value, list):
        kinds = "a string" if name == "text" else "a list of integers" if name in IDS else "a text, ids or messages"
        raise K3Error(f"`{name}` must be {kinds}.")
    if value and (name in TURNS or (name not in IDS and isinstance(value[0], dict))):
        return _conversation(conversations.from_turns(value), fields), None
    if not all(isinstance(token, int | np.integer) and not isinstance(token, bool) for token in value):
        raise K3Error(f"`{name}` must be a list of integers.")
    if not all(0 <= token < model.config.vocabulary for token in value):
        raise K3Error(f"an id is out of range; this model has ids 0 to {model.config.vocabulary - 1}.")
    ids = np.array(value, np.int32)
    real: Any = _flags(fields, "attention_mask", len(ids)) if "attention_mask" in fields else slice(None)
    scored = _mask(fields, ids)
    return ids[real], None if scored is None else scored[real]


def _conversation(messages: conversations.Messages, fields: Fields) -> Fields:
    return conversations.with_form(
        messages, fields | {"tools": _decoded(fields, "tools") if fields.get("tools") else None}
    )


def _completed(fields: Fields) -> tuple[str, Any]:
    """A prompt and its completion, as TRL has them: the text that is not scored, and the whole."""
    prompt, completion = fields["prompt"], fields["completion"]
    if isinstance(prompt, str) and isinstance(completion, str):
        return prompt, prompt + completion
    if not (isinstance(prompt, list) and isinstance(completion, list) and completion):
        raise K3Error("`prompt` and `completion` must both be strings, or both lists of messages.")
    given = [message | {"weight": 0} for message in conversations.from_turns(prompt)]
    return "", _conversation(given + conversations.from_turns(completion), fields)


def _mask(fields: Fields, ids: NDArray[np.int32] | None) -> NDArray[np.bool_] | None:
    """Beside a text, `labels` are its classes, and a mask's length is checked once it is encoded."""
    masks = [_flags(fields, name, None if ids is None else len(ids)) for name in MASKS if name in fields]
    if ids is not None and _is_list(fields, "labels"):
        labels = _decoded(fields, "labels")
        if len(labels) != len(ids) or any(own not in (IGNORED_LABEL, id) for own, id in zip(labels, ids, strict=True)):
            raise K3Error(f"`labels` must be the ids, not shifted, with {IGNORED_LABEL} for those that are not scored.")
        masks.append(np.array(labels) != IGNORED_LABEL)
    return masks[0] if len(masks) == 1 or (masks and ids is None) else np.all(masks, axis=0) if masks else None


def _flags(fields: Fields, name: str, count: int | None) -> NDArray[np.bool_]:
    flags = _decoded(fields, name)
    if not isinstance(flags, list) or any(flag not in (0, 1) for flag in flags) or count not in (None, len(flags)):
        raise K3Error(f"`{name}` must have a 0 or a 1 for each token.")
    return np.array(flags, bool)


def _image_sources(given: Any, folder: Path) -> Iterator[Any]:
    """`datasets` stores an image as a record of its bytes and its path, and in Python gives it as Pillow's."""
    for source in given if isinstance(given, list) else [given] * bool(given):
        if hasattr(source, "save"):
            source.save(png := io.BytesIO(), "PNG")
            source = png.getvalue()
        source = source.get("bytes") or source.get("path") if isinstance(source, dict) else source
        yield folder / source if isinstance(source, str) and not is_url(source) else source
