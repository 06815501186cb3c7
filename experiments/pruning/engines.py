"""What other engines need of a pruned checkpoint. This program needs none of it."""

import json
import math
import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

WITH_AUTO_MAP = ("config.json", "tokenizer_config.json", "preprocessor_config.json")
MOST_GPUS = 64


def notes_for_other_engines(folder: Path, files: dict[str, bytes], counts: set[int]) -> list[str]:
    """`files` are its small ones, and `counts` its layers' numbers of experts."""
    notes = []
    named = {module for name in WITH_AUTO_MAP if name in files for module in _modules_in(files[name])}
    if missing := sorted(name for name in named if not (folder / name).exists()):
        notes.append(
            f"transformers, and engines that use it, need the code that auto_map names: {', '.join(missing)}, and what "
            "those import. `kimi-k3 download` leaves code out. To fetch it, run "
            f"`hf download HUB_ID --include '*.py' --local-dir {shlex.quote(str(folder))}`."
        )
    if len(counts) > 1:
        notes.append(
            "Its layers have different numbers of experts, so another engine must read num_experts_per_layer. For one "
            "that does not, prune by a mask that keeps as many in every layer."
        )
    common = math.gcd(*counts)
    suited = [str(gpus) for gpus in range(2, MOST_GPUS + 1) if common % gpus == 0]
    which = f"{', '.join(suited)} GPUs" if suited else f"no number of GPUs from 2 to {MOST_GPUS}"
    notes.append(
        f"An engine that gives each GPU an equal share of the experts needs a number that its GPUs divide. This model "
        f"suits {which}." + " For 8 GPUs, keep a multiple of 8." * bool(common % 8)
    )
    return notes


def _modules_in(contents: bytes) -> set[str]:
    """A class is `module.Class`. With `repository--` before it, it is fetched from there."""
    with suppress(ValueError, RecursionError):  # a file that this program does not read may be anything
        classes = (name for name in _classes_in(json.loads(contents)) if isinstance(name, str) and "--" not in name)
        return {f"{name.rpartition('.')[0]}.py" for name in classes if "." in name}
    return set()


def _classes_in(section: Any) -> Iterator[Any]:
    if not isinstance(section, dict):
        return
    if isinstance(auto_map := section.get("auto_map"), dict):
        for value in auto_map.values():
            yield from value if isinstance(value, list) else [value]
    yield from _classes_in(section.get("text_config"))
