"""What `generate`, `chat`, `logits`, `activations` and `gradients` return."""

import json
import os
import uuid
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kimi_k3.arguments import checked, user_path
from kimi_k3.errors import K3Error
from kimi_k3.offload.checkpoint.shards import read_metadata, save_arrays
from kimi_k3.offload.disk.replacing import require_replaceable
from kimi_k3.offload.generation.stats import Stats
from kimi_k3.offload.runner.spec import Variant
from kimi_k3.text.reply import Reader, ToolCall

LOGITS_FORMAT, LOGITS_VERSION = "kimi-k3-logits", 2

Captured = dict[str, NDArray[Any]]  # by `NAME@LAYER`, with a row for each position that was asked for


@dataclass(frozen=True)
class Generation:
    token_ids: list[int]  # the new ones, with the stop token if one came
    text: str | None  # None if the checkpoint has no tokenizer
    finish_reason: str  # "stop" or "length"; in a chat, also "tool_calls"
    variant: Variant
    stats: Stats
    captured: Captured = field(default_factory=dict, kw_only=True)  # of the prompt and each new token but the last
    logprobs: list[float] = field(default_factory=list, kw_only=True)  # of each new token, before temperature and top-p
    _captured_in_part: frozenset[str] = field(default=frozenset(), kw_only=True, repr=False)  # which `Replay` refuses


@dataclass(frozen=True)
class Reply(Generation):
    reasoning: str
    message: dict[str, Any]  # to append to the conversation


@dataclass(frozen=True)
class Logits:
    input_ids: NDArray[np.int32]
    logits: NDArray[np.float32]  # [tokens, vocabulary]
    expert_ids: NDArray[np.int32]  # [MoE layers, tokens, k], the best first
    expert_weights: NDArray[np.float32]  # likewise
    variant: Variant
    stats: Stats
    captured: Captured = field(default_factory=dict)

    @checked
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the arrays as safetensors, with the variant in the metadata."""
        arrays = {name: getattr(self, name) for name in ("logits", "expert_ids", "expert_weights", "input_ids")}
        if taken := arrays.keys() & self.captured.keys():
            raise K3Error(f"The file has a tensor {min(taken)} of its own. Give that capture another `name`.")
        require_place_for_logits(user_path(path))
        variant = json.dumps(asdict(self.variant))
        about = {"format": LOGITS_FORMAT, "version": str(LOGITS_VERSION), "variant": variant}
        save_arrays(user_path(path), arrays | self.captured, about)


@dataclass(frozen=True)
class Activations:
    input_ids: NDArray[np.int32]
    moe_layers: tuple[int, ...]  # those that were run
    expert_ids: NDArray[np.int32]  # [those layers, tokens, k], the best first
    expert_weights: NDArray[np.float32]  # likewise
    captured: Captured
    variant: Variant
    stats: Stats


@dataclass(frozen=True)
class Gradients:
    input_ids: NDArray[np.int32]
    value: float  # of the metric
    gradients: Captured
    captured: Captured  # the same sites' values
    variant: Variant
    stats: Stats


def require_place_for_logits(path: Path) -> None:
    require_replaceable(path, LOGITS_FORMAT, lambda: read_metadata(path)["format"])


def tool_call(call: ToolCall) -> dict[str, Any]:
    """In OpenAI's shape. The format has no ids, so one is made up."""
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}


def message(reader: Reader) -> dict[str, Any]:
    optional = {"reasoning_content": reader.reasoning, "tool_calls": list(map(tool_call, reader.calls))}
    return {"role": "assistant", "content": reader.text} | {name: value for name, value in optional.items() if value}
