"""The one way to open a model. The commands, the studies and the benchmarks all come through here."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax

from kimi_k3.arguments import checked
from kimi_k3.edit_lists import Edits, listed
from kimi_k3.errors import K3Error
from kimi_k3.offload.api.model import Model
from kimi_k3.offload.api.runtime import Runtime
from kimi_k3.offload.api.settings import READ_AHEAD, join_first, make_settings
from kimi_k3.offload.checkpoint.adapters import read_adapter
from kimi_k3.offload.checkpoint.folder import Checkpoint
from kimi_k3.offload.checkpoint.identity import require_made_for, require_one_model
from kimi_k3.offload.checkpoint.places import NANO, ModelName
from kimi_k3.offload.checkpoint.reach import require_edits_within
from kimi_k3.offload.disk.sizes import parse_size
from kimi_k3.offload.generation.draft_model import DraftModel
from kimi_k3.offload.generation.drafts import DRAFT_TOKENS, MAX_DRAFT_TOKENS, NGRAM, Ngrams
from kimi_k3.offload.installer.opening import open_checkpoint
from kimi_k3.offload.machine.cpu_share import SPLITS
from kimi_k3.offload.machine.progress import Terminal
from kimi_k3.offload.runner.spec import released_spec
from kimi_k3.router import Policy


@checked
def load(
    model: ModelName | Checkpoint = NANO,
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
    threads: int | None = None,
    policy: Policy | str | None = None,
    edits: Edits = (),
    cpu_experts: float = 0.0,
    cpu_shared_experts: bool = False,
    layers: int | None = None,
    cpu_split: str = SPLITS[0],
    adapter: str | os.PathLike[str] | None = None,
) -> Model:
    """Open and check a checkpoint. Weights are read as they are needed, within `memory` for the whole process.

    with load("Kimi-K3", backbone="int8", memory="16GB") as model:
        print(model.generate("The capital of France is", max_tokens=8).text)

    With `layers`, only the embedding and so many layers are opened, for `Model.activations`. `adapter` is the folder
    of a LoRA in PEFT's layout, which comes before `edits`.
    """
    if not 1 <= draft_tokens <= MAX_DRAFT_TOKENS:
        raise K3Error(f"draft_tokens must be from 1 to {MAX_DRAFT_TOKENS}, not {draft_tokens!r}.")
    prefix_limit = None if prefix_cache is None else parse_size(prefix_cache)
    machine: dict[str, Any] = {"memory": memory, "expert_cache": expert_cache, "kernels": kernels, "device": device}
    machine |= {"device_memory": device_memory, "read_ahead": read_ahead, "devices": devices, "threads": threads}
    machine |= {"coordinator": coordinator, "num_processes": num_processes, "process_id": process_id}
    machine |= {"cpu_experts": cpu_experts, "cpu_shared_experts": cpu_shared_experts, "cpu_split": cpu_split}
    join_first(machine)
    checkpoint = open_checkpoint(model, layers)
    if draft is not None:
        checkpoint.index.require_head("A draft")
    fetch_bytes = checkpoint.index.fetch_bytes  # the index is made now, so that it counts against the budget
    settings = make_settings(**machine).in_common(fetch_bytes)
    require_one_model(settings.hosts, checkpoint)
    settings.hosts.agree({"draft": [draft and Path(draft).name, draft_tokens], "prefix_cache": [prefix_limit]})
    spec = released_spec(checkpoint.config, settings.backend).changed(checkpoint.config, numerics, backbone)
    spec = replace(spec, cpu=settings.cpu_share)
    with jax.default_device(settings.device):
        given = [*(() if adapter is None else read_adapter(adapter, checkpoint)), *listed(edits)]
        spec = spec.with_routing(checkpoint.config, top_k, policy).with_edits(
            checkpoint.config, given, settings.chunk_rows
        )
    require_made_for(checkpoint, spec.masks)
    require_edits_within(checkpoint.index, spec.edits.given, spec.weights)
    drafter = None if draft is None else Ngrams if draft == NGRAM else DraftModel(draft, checkpoint, settings)
    return Model(Runtime(checkpoint, settings, spec, Terminal(quiet=not progress), drafter, draft_tokens, prefix_limit))
