"""The front door: from a name and options to a `Model`."""

from pathlib import Path
from typing import Any

from kimi_k3.errors import K3Error
from kimi_k3.offload.api.model import Model
from kimi_k3.offload.api.settings import READ_AHEAD, join_first, make_settings
from kimi_k3.offload.checkpoint.bundled import NANO
from kimi_k3.offload.checkpoint.folder import open_checkpoint
from kimi_k3.offload.checkpoint.identity import require_one_model
from kimi_k3.offload.checkpoint.index import WeightIndex
from kimi_k3.offload.checkpoint.places import ModelName
from kimi_k3.offload.disk.sizes import parse_size
from kimi_k3.offload.generation.draft_model import DraftModel
from kimi_k3.offload.generation.drafts import DRAFT_TOKENS, MAX_DRAFT_TOKENS, NGRAM, ngrams
from kimi_k3.offload.generation.engine import Engine
from kimi_k3.offload.runner.scheduler import Scheduler


def load(
    model: ModelName = NANO,
    *,
    numerics: str = "exact",
    backbone: str = "original",
    top_k: int | None = None,
    memory: str | int | None = None,
    expert_cache: str | int | None = None,
    kernels: str = "auto",
    device: str = "auto",
    device_memory: str | int | None = None,
    read_ahead: bool = READ_AHEAD,
    draft: ModelName | None = None,
    draft_tokens: int = DRAFT_TOKENS,
    prefix_cache: str | int | None = None,
    progress: bool = True,
    devices: int = 1,
    coordinator: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
) -> Model:
    """Open and check a checkpoint. Weights are read as they are needed, within `memory` for the whole process.

    model = load("Kimi-K3", backbone="int8", memory="16GB")
    print(model.generate("The capital of France is", max_tokens=8).text)
    """
    if not isinstance(draft_tokens, int) or not 1 <= draft_tokens <= MAX_DRAFT_TOKENS:
        raise K3Error(f"draft_tokens must be from 1 to {MAX_DRAFT_TOKENS}, not {draft_tokens!r}.")
    keep_bytes = None if prefix_cache is None else parse_size(prefix_cache)
    machine: dict[str, Any] = {"memory": memory, "expert_cache": expert_cache, "kernels": kernels, "device": device}
    machine |= {"device_memory": device_memory, "read_ahead": read_ahead, "devices": devices}
    machine |= {"coordinator": coordinator, "num_processes": num_processes, "process_id": process_id}
    join_first(machine)
    checkpoint = open_checkpoint(model)
    index = WeightIndex(checkpoint.config, checkpoint.tensors)
    index.check()
    settings = make_settings(**machine)
    require_one_model(settings.hosts, checkpoint, index)
    settings.hosts.agree({"draft": [draft and Path(draft).name, draft_tokens], "prefix_cache": [keep_bytes]})

    def make_engine(scheduler: Scheduler) -> Engine:
        if draft is None or draft == NGRAM:
            return Engine(scheduler, ngrams if draft else None, draft_tokens, keep_bytes)
        return Engine(scheduler, DraftModel(draft, checkpoint, scheduler.settings), draft_tokens, keep_bytes)

    return Model(checkpoint, index, settings, numerics, backbone, top_k, progress, make_engine)
