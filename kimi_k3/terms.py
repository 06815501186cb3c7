"""A routing policy written as terms, such as `k=8,share=0.7`: the same in an arm, a flag and a request."""

import json
import re
from collections import Counter
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from kimi_k3.arguments import user_path
from kimi_k3.errors import K3Error
from kimi_k3.policies import Ablation, MaskModel, Origin
from kimi_k3.router import TopK

MASK_FORMAT, MASK_VERSION = "kimi-k3-mask", 2
GRAMMAR = (
    "k=8, k@0-45=4, share=0.7, renormalize=off, mask=FILE, mask=3:17+5:2, keep=3:0+3:1, random or random=SEED; "
    "for K3.1, index_k=512"
)
INDEX_K = "index_k"  # which is no term of routing; see `index_k.py`
ADAPTER = "adapter"  # nor is this, which only an arm takes
MASKS = ("mask", "keep")


class Term(NamedTuple):
    key: str
    value: str
    layers: tuple[int, int] | None  # the first and the last
    text: str

    def covers(self, layer: int) -> bool:
        return not self.layers or self.layers[0] <= layer <= self.layers[1]

    def require_within(self, layers: int) -> None:
        if self.layers and not self.layers[0] <= self.layers[1] < layers:
            raise K3Error(f"In {self.text!r:.60}, @ takes a layer or a range FIRST-LAST, within 0-{layers - 1}.")


def split_terms(text: str) -> list[Term]:
    """`@LAYERS` may follow a term's name or its value. In a mask's or an adapter's value it may be part of a path."""
    terms = []
    for given in (part.strip() for part in text.split(",")):
        key, _, value = given.partition("=")
        is_path = key.partition("@")[0].strip().lower() in (*MASKS, ADAPTER)
        found = re.search(r"@\s*(\d{1,9})(?:-(\d{1,9}))?\s*(?=$|[=:])", key if is_path else given)
        if found:
            key, _, value = (given[: found.start()] + given[found.end() :]).partition("=")
        layers = (int(found[1]), int(found[2] or found[1])) if found else None
        terms.append(Term(key.strip().lower(), value.strip(), layers, given))
    for (key, _), count in Counter((term.key, term.layers) for term in terms).items():
        if count > 1 and key not in (*MASKS, ADAPTER, "quantize", "zero"):
            raise K3Error(f"{text!r:.60} sets {key:.20} twice. To compare two values, give an --arm for each.")
    return terms


def parse_policy(text: str, files: bool = True) -> TopK | Ablation:
    """Without `files`, a term that names one is refused."""
    return policy_of(split_terms(text), files)


def policy_of(terms: list[Term], files: bool = True, grammar: str = GRAMMAR) -> TopK | Ablation:
    policy = Ablation()
    for term in terms:
        try:
            policy = _with_mask(policy, term, files) if term.key in MASKS else _with_term(policy, term)
        except ValueError as error:
            raise K3Error(f"{term.text!r:.60} is not a term of an arm or a policy. Write {grammar}.") from error
    return TopK(policy.k) if policy == Ablation(policy.k) else policy


def read_mask(path: Path) -> Ablation:
    """The file says itself whether it lists the experts that are `masked` or those that are `kept`."""
    try:
        mask = json.loads(path.read_bytes())
        if mask["format"] != MASK_FORMAT or mask["version"] not in range(1, MASK_VERSION + 1):
            raise K3Error(f"{path} is not version 1 to {MASK_VERSION} of {MASK_FORMAT}. Upgrade kimi-k3-jax.")
        made_for = (_model_of(path, mask["model"]),) if "model" in mask else ()
        masked, kept = (
            {int(layer): tuple(int(str(expert)) for expert in _list(experts)) for layer, experts in listed.items()}
            for listed in (mask.get("masked", {}) if "kept" in mask else mask["masked"], mask.get("kept", {}))
        )
    except OSError as error:
        raise K3Error(f"The mask {path} could not be read: {error.strerror}.") from error
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        example = json.dumps({"format": MASK_FORMAT, "version": MASK_VERSION, "masked": {3: [17, 40]}})
        raise K3Error(
            f"{path} is not a mask ({type(error).__name__}: {error!s:.60}). A mask is like {example}."
        ) from error
    pairs = tuple((layer, expert) for layer, experts in masked.items() for expert in experts)
    return Ablation(masked=pairs, kept=tuple(sorted(kept.items())), made_for=made_for)


def _model_of(path: Path, model: dict[str, Any]) -> MaskModel:
    origin = Origin(**model.get("origin") or {})
    return MaskModel(str(path), tuple(map(int, model["layers"])), int(model["experts"]), origin)


def _list(experts: Any) -> list[Any]:
    if not isinstance(experts, list):
        raise TypeError("a layer's experts must be a list")
    return experts


def _with_term(policy: Ablation, term: Term) -> Ablation:
    value: Any = term.value
    match term.key:
        case "k":
            field, value = "k", int(value)
        case "share":
            field, value = "share", float(value)
        case "renormalize" if value.lower() in ("on", "off"):
            field, value = "renormalize", value.lower() == "on"
        case "random" if 0 <= int(value or 0) < 2**31:
            field, value = "random_seed", int(value or 0)
        case _:
            raise ValueError(term.key)
    if term.layers is None:
        return replace(policy, **{field: value})
    if field == "k":
        return replace(policy, k_by_layers=(*policy.k_by_layers, (*term.layers, value)))
    return replace(policy, by_layers=(*policy.by_layers, (*term.layers, field, value)))


def _with_mask(policy: Ablation, term: Term, files: bool) -> Ablation:
    if re.fullmatch(r"\d+:\d+(\+\d+:\d+)*", term.value):
        pairs = tuple((int(layer), int(expert)) for layer, expert in re.findall(r"(\d+):(\d+)", term.value))
        by_layer = groupby(sorted(pairs), lambda pair: pair[0])
        kept = tuple((layer, tuple(expert for _, expert in own)) for layer, own in by_layer)
        mask = Ablation(masked=pairs) if term.key == "mask" else Ablation(kept=kept)
    elif not files:
        raise K3Error("No file is read here. List the experts, as in mask=3:17+5:2.")
    elif term.value:
        mask = read_mask(user_path(term.value))
    else:
        raise ValueError(term.key)
    return replace(
        policy,
        masked=policy.masked + tuple(pair for pair in mask.masked if term.covers(pair[0])),
        kept=policy.kept + tuple(own for own in mask.kept if term.covers(own[0])),
        made_for=policy.made_for + mask.made_for,
    )
