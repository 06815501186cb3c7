"""What `edits=` takes: edits of sites and of weights in one list, or such a list for each prompt."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from kimi_k3.config import Config
from kimi_k3.edits import Edit
from kimi_k3.errors import K3Error
from kimi_k3.roundings import Asked, Quantize, asked_by
from kimi_k3.weight_edits import LowRank, WeightEdit

AnyEdit = Edit | WeightEdit | LowRank | Quantize
Edits = AnyEdit | Sequence[AnyEdit]


class ByKind(NamedTuple):
    of_sites: list[Edit]
    of_weights: list[WeightEdit | LowRank]
    roundings: list[Asked]


def listed(edits: Any) -> list[Any]:
    return list(edits) if isinstance(edits, Iterable) and not isinstance(edits, str) else [edits]


def by_kind(config: Config, edits: Edits, earlier: int = 0, head_rows: int | None = None) -> ByKind:
    """They come after so many `earlier` edits of weights."""
    found = ByKind([], [], [])
    for edit in listed(edits):
        if isinstance(edit, Edit) and callable(edit.function):
            found.of_sites.append(edit)
        elif isinstance(edit, LowRank) or (isinstance(edit, WeightEdit) and callable(edit.function)):
            found.of_weights.append(edit)
        elif isinstance(edit, Quantize):
            found.roundings.extend(asked_by(config, edit, earlier + len(found.of_weights), head_rows))
        elif isinstance(edit, list | tuple):
            raise K3Error("edits has a list in it. Only the calls named `_batch` take a list for each prompt.")
        else:
            raise K3Error(
                "An edit needs a site and a function, as in edits=[Edit('mlp_out@3', lambda value, at: 2 * value)]; "
                f"or it is a WeightEdit, with a pattern and a function, or a LowRank. This is {edit!r:.60}."
            )
    return found


def for_each_prompt(edits: Any, prompts: int) -> list[list[Any]] | None:
    """None if `edits`, a list, is for them all."""
    are_lists = [isinstance(item, list | tuple) for item in edits]
    if not any(are_lists):
        return None
    if not all(are_lists):
        raise K3Error("edits has both edits and lists. Give one list for all the prompts, or a list for each.")
    if len(edits) != prompts:
        raise K3Error(f"There are {prompts} prompts and {len(edits)} lists of edits. Give one list, or one for each.")
    return list(map(list, edits))
