"""Every numeric path, run on this machine and compared with outputs that ship in the package."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file

from kimi_k3.offload import load
from kimi_k3.offload.api.model import Model
from kimi_k3.offload.checkpoint.places import NANO_OUTPUTS
from kimi_k3.offload.checkpoint.shards import save_arrays
from kimi_k3.offload.generation.prompts import Prompt
from kimi_k3.offload.generation.request import Request, TeacherForcing
from kimi_k3.offload.runner.spec import BACKBONES, NUMERICS

# Model-written. It is longer than a block of MLA's keys, and no route in it is within 1e-5 of a tie.
TEXT = (
    "She had not been long in the room before the letter was brought to her, and she read it twice by the window, "
    "without a word to her mother, who waited at the door with more patience than she felt.\n\n"
    "def count_words(path):\n    with open(path) as file:\n        return sum(len(line.split()) for line in file)\n\n"
    "如果文件不存在，这个命令会显示一条错误信息。\n\n"  # noqa: RUF001
    "Si el archivo no existe, la orden muestra un mensaje de error y termina sin cambiar nada en el sistema."
    " Consulte el manual para saber más sobre las opciones."
)
STEPS = 12  # the last tokens are decoded one by one
KEPT = 16  # logits of each position
# `exact` is held to its largest error. Under `approx` some routes flip, so it is held to its mean error.
MEASURES: dict[str, tuple[Any, float]] = {"exact": (np.max, 1e-3), "approx": (np.mean, 0.15)}


@dataclass(frozen=True)
class Check:
    kernels: str
    numerics: str
    backbone: str
    limit: float
    passed: bool
    prompt_error: float | None = None
    decoding_error: float | None = None
    problem: str | None = None  # why the path did not run


def check_paths(device: str, kernels: list[str]) -> Iterator[Check]:
    """`kernels` holds the names of the tuned kernels and of plain JAX, whichever this back end has."""
    stored = load_file(NANO_OUTPUTS)
    for name, numerics, backbone in itertools.product(kernels, NUMERICS, BACKBONES):
        measure, limit = MEASURES[numerics]
        choice = "jax" if name == "jax" else "auto"
        try:
            with load(numerics=numerics, backbone=backbone, kernels=choice, device=device, progress=False) as model:
                logits = _run(model)
        except Exception as error:  # a back end that lacks an operation may raise anything
            yield Check(name, numerics, backbone, limit, False, problem=f"{type(error).__name__}: {error!s:.300}")
            continue
        errors = abs(np.take_along_axis(logits, stored[f"{backbone}.tokens"], axis=1) - stored[f"{backbone}.logits"])
        prompt, decoding = (float(measure(part)) for part in (errors[:-STEPS], errors[-STEPS:]))
        yield Check(name, numerics, backbone, limit, prompt <= limit and decoding <= limit, prompt, decoding)


def store_outputs() -> None:
    """Write the largest logits of each position, as the reference gives them on the CPU. For a new k3-nano."""
    arrays: dict[str, NDArray[Any]] = {}
    for backbone in BACKBONES:
        logits = load(progress=False, device="cpu", kernels="jax", backbone=backbone).logits(TEXT).logits
        tokens = np.argsort(-logits, axis=1)[:, :KEPT].astype(np.int32)
        arrays |= {f"{backbone}.tokens": tokens, f"{backbone}.logits": np.take_along_axis(logits, tokens, axis=1)}
    save_arrays(NANO_OUTPUTS, arrays, {"format": "kimi-k3-selfcheck", "version": "1"})


def _run(model: Model) -> NDArray[np.float32]:
    assert model.tokenizer
    ids = model.tokenizer.encode(TEXT)
    forcing = TeacherForcing(text=tuple(ids))
    model.runtime.run([Request(Prompt(np.array(ids[:-STEPS], np.int32)), model.runtime.spec, STEPS + 1, forcing)])
    _, *decoded = forcing.logits.values()
    return np.concatenate([model.logits(ids[:-STEPS]).logits, decoded])
