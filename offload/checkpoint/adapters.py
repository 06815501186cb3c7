"""LoRA adapters in PEFT's layout: a folder with `adapter_config.json` and `adapter_model.safetensors`."""

import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from absl import logging
from pydantic import BaseModel, ConfigDict, FiniteFloat, PositiveInt, ValidationError

from kimi_k3.arguments import user_path
from kimi_k3.errors import K3Error
from kimi_k3.offload.checkpoint.folder import Checkpoint
from kimi_k3.offload.checkpoint.identity import has_other_weights, origin_of
from kimi_k3.offload.checkpoint.index import FLOATS
from kimi_k3.offload.checkpoint.shards import read_header, read_metadata, save_arrays
from kimi_k3.offload.disk.files import File
from kimi_k3.offload.disk.writing import make_folder, write_file
from kimi_k3.policies import Origin
from kimi_k3.weight_edits import LowRank
from kimi_k3.weight_names import named, short_name

CONFIG, TENSORS = "adapter_config.json", "adapter_model.safetensors"
ORIGIN = "kimi-k3-origin"  # a key of the tensors' metadata: the model that it was trained on
IN_A_STUDY = "adapter"  # the folder's name there
PREFIX = "base_model.model."
KEY = re.compile(rf"{re.escape(PREFIX)}(.+)\.lora_([AB])\.weight")

Factors = Mapping[str, Mapping[str, Any]]  # by the matrix's name: "a" and "b"


class AdapterConfig(BaseModel):
    """What decides the result. The fields that have one value are PEFT's ways to do more than add `b @ a`."""

    model_config = ConfigDict(strict=True)

    peft_type: Literal["LORA"]
    r: PositiveInt
    lora_alpha: FiniteFloat
    use_rslora: bool = False
    alpha_pattern: dict[str, FiniteFloat] | None = None
    rank_pattern: dict[str, PositiveInt] | None = None
    bias: Literal["none"] = "none"
    fan_in_fan_out: Literal[False] = False
    use_dora: Literal[False] = False
    use_qalora: Literal[False] = False
    lora_bias: Literal[False] = False
    layer_replication: None = None
    alora_invocation_tokens: None = None
    init_lora_weights: Literal[True, False, "gaussian", "eva", "orthogonal"] = True  # the others change the base too

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        def for_module(patterns: Mapping[str, Any] | None, default: Any) -> Any:
            return next(
                (value for key, value in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({key})", module)), default
            )

        rank, alpha = for_module(self.rank_pattern, self.r), for_module(self.alpha_pattern, self.lora_alpha)
        return rank, alpha / (math.sqrt(rank) if self.use_rslora else rank)


def write_adapter(folder: Path, checkpoint: Checkpoint, model_name: str, factors: Factors, alpha: float) -> None:
    """Each matrix is changed by `alpha / rank * b @ a`.

    The config comes last, so an unfinished folder does not load.
    """
    index = checkpoint.index
    modules = {name: index.spec_named(name).name.removesuffix(".weight") for name in factors}
    tensors = {
        f"{PREFIX}{modules[name]}.lora_{letter.upper()}.weight": np.asarray(pair[letter], np.float32)
        for name, pair in factors.items()
        for letter in "ab"
    }
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": model_name,
        "r": len(next(iter(factors.values()))["a"]),
        "lora_alpha": alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
        "target_modules": list(modules.values()),
    }
    origin = Origin() if checkpoint.synthetic else origin_of(index)
    save_arrays(make_folder(folder) / TENSORS, tensors, {"format": "pt", ORIGIN: json.dumps(origin)})
    write_file(folder / CONFIG, json.dumps(config, indent=1).encode())


def read_adapter(path: str | os.PathLike[str], checkpoint: Checkpoint) -> list[LowRank]:
    """For the layers that are open. `path` may also be the folder of the study that wrote it."""
    folder = user_path(path)
    folder = folder / IN_A_STUDY if (folder / IN_A_STUDY / CONFIG).is_file() else folder
    if missing := [name for name in (CONFIG, TENSORS) if not (folder / name).is_file()]:
        raise K3Error(f"{folder} is not an adapter: it has no {missing[0]}. `kimi-k3 train` writes one when it ends.")
    config, index = _read_config(folder / CONFIG), checkpoint.index
    edits = []
    for module, pair in _read_tensors(folder / TENSORS).items():
        matrix = named(index.config, short_name(module))
        if matrix is None:
            raise _for_another_model(folder, f"which has a matrix {module!r:.120}")
        try:
            rank, scale = config.rank_and_scale(module)
        except re.error as error:
            raise K3Error(f"{folder / CONFIG} has a pattern that is no regular expression: {error}.") from error
        a, b = pair["A"], pair["B"]
        if (*b.shape[:1], *a.shape[1:]) != matrix.shape or b.ndim != 2:
            raise _for_another_model(folder, f"whose {matrix.name} is not {list(matrix.shape)}")
        if (len(a), b.shape[1]) != (rank, rank):
            raise K3Error(f"{folder / CONFIG} gives {matrix.name} a rank of {rank}, and its factors have {len(a)}.")
        if index.has_head or matrix.layer < index.layers:
            edits.append(LowRank(matrix.name, jnp.asarray(a), jnp.asarray(b * np.float32(scale))))
    _require_origin(folder, checkpoint)
    return edits


def _read_config(path: Path) -> AdapterConfig:
    try:
        return AdapterConfig.model_validate(json.loads(path.read_bytes()))
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"])) or "its top level"
        raise K3Error(f"{path} is not the config of a plain LoRA. For {field:.60}: {first['msg']}.") from error
    except (OSError, ValueError, RecursionError) as error:
        raise K3Error(f"{path} could not be read as JSON: {error!s:.120}.") from error


def _read_tensors(path: Path) -> dict[str, dict[str, Any]]:
    """By module, and then by letter."""
    pairs: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, tensor in read_header(File(path)).items():
        if not (found := KEY.fullmatch(key)) or tensor.dtype not in (*FLOATS, np.float16):
            raise K3Error(f"{path} has {key!r:.120}, which is not a factor of a plain LoRA in floats.")
        pairs[found[1]][found[2]] = values = tensor.read().astype(np.float32)
        if not np.isfinite(values).all():
            raise K3Error(f"{key:.120} in {path} has NaN or infinity.")
    if lone := [module for module, pair in pairs.items() if len(pair) < 2]:
        raise K3Error(f"{path} has only one of the two factors of {lone[0]:.120}.")
    if not pairs:
        raise K3Error(f"{path} has no tensors.")
    return pairs


def _require_origin(folder: Path, checkpoint: Checkpoint) -> None:
    if (stored := read_metadata(folder / TENSORS).get(ORIGIN)) is None:
        logging.warning(
            "The adapter %s does not say which weights it was trained on. Only its shapes were checked.", folder
        )
        return
    try:
        origin = Origin(*json.loads(stored))
    except (ValueError, TypeError) as error:
        raise K3Error(f"{folder / TENSORS} is damaged: its {ORIGIN} cannot be read.") from error
    if has_other_weights(checkpoint, origin, f"The adapter {folder}"):
        raise _for_another_model(folder, f"which has other weights than {checkpoint.folder}")


def _for_another_model(folder: Path, difference: str) -> K3Error:
    return K3Error(f"The adapter {folder} was made for another model, {difference}. Train one for this model.")
