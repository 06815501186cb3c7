"""The routed experts that vLLM and SGLang return for a request: ids alone, as [tokens, layers, k].

vLLM gives a `.npy` of any integers, and SGLang the bare bytes of int32. Over HTTP, both are in base64. Every layer has
a row, and a dense layer's is zeros. Neither says how many experts the model has.
"""

import base64
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kimi_k3.offload.checkpoint.outline import outline_checkpoint
from kimi_k3.offload.checkpoint.places import ModelName, find_folders

KEY = "routed_experts"  # in a server's reply
NPY_MAGIC = b"\x93NUMPY"
BARE = np.dtype("<i4")
MAX_TEXT_BYTES = 500_000_000
WRAPPED_COLUMNS = 76  # the longest line of base64 that has been broken into lines
CHECKED_TOKENS = 1024  # at a time
NOT_SPACE = re.compile(r"\S")

Ids = NDArray[np.integer[Any]]


class RoutedModel(NamedTuple):
    """What the files do not say of their model."""

    name: str
    layers: int
    moe_layers: tuple[int, ...]
    experts: int
    top_k: int
    expert_bytes: int
    experts_by_layer: tuple[int, ...] = ()  # if the layers differ

    @classmethod
    def named(cls, model: ModelName) -> "RoutedModel":
        """Its `config.json` is enough."""
        checkpoint, _ = outline_checkpoint(find_folders(model)[0])
        config = checkpoint.config
        moe = config.moe
        sizes = moe.experts, moe.top_k, checkpoint.index.expert_bytes, moe.experts_by_layer
        return cls(str(model), config.layers, config.moe_layers, *sizes)


K3 = RoutedModel("Kimi K3", 93, tuple(range(1, 93)), 896, 16, 17_547_264)


class Request(NamedTuple):
    ids: Ids  # [tokens, layers, k], perhaps mapped from the file
    rows: dict[int, int]  # for each layer with experts, its place on the second axis
    positions: NDArray[np.int32]  # of the tokens that have routes


def read_described(path: Path) -> list[Ids] | None:
    """Each request's array in a `.npy` or a text. None for any other file, which may be bare bytes."""
    with path.open("rb") as file:
        head = file.read(256)
    if not head:
        raise ValueError("it is empty")
    if head.startswith(NPY_MAGIC):
        return [np.load(path, mmap_mode="r")]
    is_utf16 = head.startswith((b"\xff\xfe", b"\xfe\xff"))  # as PowerShell's `>` writes it
    has_int32 = b"\0" in head or b"\xff" * 4 in head  # a small id has zeros, and -1 is all ones
    if has_int32 and not is_utf16:
        return None
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise ValueError(f"it is text of more than {MAX_TEXT_BYTES:,} bytes. Save the ids as .npy")
    text = path.read_text("utf-16" if is_utf16 else "utf-8-sig").strip()
    return list(map(_decode, _encoded_in(text)))


def read_bare(path: Path) -> Ids:
    if (size := path.stat().st_size) % BARE.itemsize:
        raise ValueError(f"its {size:,} bytes are not a list of int32")
    return np.memmap(path, BARE, "r")


def match(arrays: list[Ids], models: list[RoutedModel]) -> tuple[RoutedModel, list[Request]]:
    """The first of the models that the arrays fit, and the requests."""
    causes = []
    for model in models:
        try:
            requests = [_request(ids, model) for ids in arrays]
            if not any(len(request.positions) for request in requests):
                raise ValueError("no token has routes: the server recorded nothing")
            return model, requests
        except ValueError as error:
            causes.append(f"for {model.name}, {error}")
    raise ValueError(f"as routed experts {'; '.join(causes)}. Give the server's model as --model, with its k")


def _encoded_in(text: str) -> list[str]:
    """The base64 of each request."""
    if text.startswith(("{", "[", '"')):
        found = [value for reply in _json_values(text) for value in _in_reply(reply)]
        if not found or not all(isinstance(value, str) for value in found):
            raise ValueError(f"it is JSON, and not every reply has base64 under `{KEY}`. Ask the server to return them")
        return found
    lines = text.split()
    return lines if any(len(line) > WRAPPED_COLUMNS for line in lines) else ["".join(lines)]


def _json_values(text: str) -> Iterator[Any]:
    """One value, or several one after another."""
    decoder = json.JSONDecoder()
    stop = 0
    while following := NOT_SPACE.search(text, stop):
        try:
            value, stop = decoder.raw_decode(text, following.start())
        except ValueError as error:
            raise ValueError(f"its JSON is not valid: {error}") from error
        yield from value if isinstance(value, list) else [value]


def _in_reply(reply: Any) -> list[Any]:
    """vLLM has them in each choice, and SGLang in `meta_info` or `sglext`. A reply without any gives None."""
    if not isinstance(reply, dict):
        return [reply]
    choices = reply.get("choices")
    holders = [reply, reply.get("meta_info"), reply.get("sglext"), *(choices if isinstance(choices, list) else [])]
    return [holder[KEY] for holder in holders if isinstance(holder, dict) and holder.get(KEY) is not None] or [None]


def _decode(encoded: str) -> Ids:
    try:
        contents = base64.b64decode(encoded, validate=True)
    except ValueError as error:
        raise ValueError(f"it is text, and neither a server's JSON nor base64 ({error})") from error
    if not contents.startswith(NPY_MAGIC):
        if len(contents) % BARE.itemsize:
            raise ValueError(f"its base64 has {len(contents):,} bytes, which are neither a .npy nor a list of int32")
        return np.frombuffer(contents, BARE)
    stream = io.BytesIO(contents)
    ids = np.load(stream)
    if stream.read(1):
        raise ValueError("its base64 goes on after the end of a .npy. Give each request one line")
    return ids


def _request(ids: Ids, model: RoutedModel) -> Request:
    ids = _shaped(ids, model)
    has_dense_rows = ids.shape[1] == model.layers
    rows = {layer: layer if has_dense_rows else place for place, layer in enumerate(model.moe_layers)}
    has_routes = np.zeros(len(ids), bool)
    for first in range(0, len(ids), CHECKED_TOKENS):
        some = slice(first, first + CHECKED_TOKENS)
        has_routes[some] = _check_tokens(np.asarray(ids[some]), first, rows, model)
    return Request(ids, rows, np.flatnonzero(has_routes).astype(np.int32))


def _shaped(ids: Ids, model: RoutedModel) -> Ids:
    if ids.dtype.kind not in "iu":
        raise ValueError(f"it has {ids.dtype} where ids are integers")
    of_token = model.layers * model.top_k
    if ids.ndim == 1 and ids.size % of_token:
        raise ValueError(f"its {ids.size:,} ids are not whole tokens of {model.layers} layers by {model.top_k}")
    if ids.ndim == 1 or ids.shape[1:] == (of_token,):
        return ids.reshape(-1, model.layers, model.top_k)
    if ids.shape[1:] not in ((model.layers, model.top_k), (len(model.moe_layers), model.top_k)):
        raise ValueError(f"its shape is {list(ids.shape)} and not [tokens, {model.layers}, {model.top_k}]")
    return ids


def _check_tokens(ids: Ids, first: int, rows: dict[int, int], model: RoutedModel) -> NDArray[np.bool_]:
    """Which tokens have routes. Padding, and a token that the server did not record, is all 0 or all -1."""
    is_blank = (ids == 0).all(axis=2) | (ids == -1).all(axis=2)
    has_routes = ~is_blank.all(axis=1)
    dense = np.setdiff1d(np.arange(ids.shape[1]), list(rows.values()))
    if not is_blank[:, dense].all():
        token, place = np.argwhere(~is_blank[:, dense])[0]
        raise ValueError(f"token {first + token:,} has experts in layer {dense[place]}, which is dense")
    routes = np.sort(ids[:, list(rows.values())])
    counts = [model.experts_by_layer[layer] for layer in rows] if model.experts_by_layer else model.experts
    faults = {
        f"an id outside 0 to {model.experts - 1}": (routes[..., 0] < 0) | (routes[..., -1] >= model.experts),
        "an expert that is not": routes[..., -1] >= counts,
        "one expert twice": (routes[..., 1:] == routes[..., :-1]).any(axis=2),
    }
    for fault, has_it in faults.items():
        if len(places := np.argwhere(has_it & has_routes[:, None])):
            token, place = places[0]
            raise ValueError(f"token {first + token:,} has {fault} in layer {model.moe_layers[place]}")
    return has_routes
