"""The matrices that a model multiplies, by their names in a checkpoint: from `layers.` on, and without `.weight`."""

import difflib
import fnmatch
import functools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from kimi_k3.attention import AttentionWeights
from kimi_k3.config import Config
from kimi_k3.errors import K3Error
from kimi_k3.mixers import MIXERS, mixer_of
from kimi_k3.moe import MoEWeights
from kimi_k3.ops import MLPWeights
from kimi_k3.schema import K3_PREFIX, Schema
from kimi_k3.tensor_specs import Spec

MIXER_CLASSES = tuple(dict.fromkeys(mixer.tensor_class for mixer in MIXERS.values()))
TENSOR_CLASSES = (*MIXER_CLASSES, "dense", "shared", "latent", "head")
EXPERT = re.compile(r"layers\.(\d{1,9})\.block_sparse_moe\.experts\.(\d{1,9})\.w[123]")
ATTENTION, FEED_FORWARD = 0, 1  # the halves of a layer
MOST_NEAR = 3

Path = tuple[Any, ...]  # in a tree of weights


class Named(NamedTuple):
    name: str
    shape: tuple[int, ...]  # outputs, inputs
    layer: int  # the head is the layer after the last
    kind: str  # one of TENSOR_CLASSES, or "experts", "router" or "indexer"
    expert: int | None = None


def short_name(stored: str) -> str:
    return stored.removeprefix(K3_PREFIX).removeprefix("model.").removesuffix(".weight")


@functools.lru_cache(1024)
def matrices_in(config: Config, layer: int, half: int) -> dict[Path, Named]:
    """Of half a layer without its routed experts, or of the head."""
    schema = Schema(config)
    specs = schema.head if layer == config.layers else (schema.attention, schema.feed_forward)[half](layer)
    return {
        path: Named(short_name(spec.name), spec.shape, layer, class_of(specs, path))
        for path, spec in jax.tree_util.tree_leaves_with_path(specs)
        if spec.is_matrix
    }


def matrices_of_expert(config: Config, layer: int, expert: int) -> list[Named]:
    """Its gate, up and down projections."""
    return [
        Named(short_name(spec.name).replace("experts.0.", f"experts.{expert}."), spec.shape, layer, "experts", expert)
        for spec in _first_expert(config, layer)
    ]


def matching(config: Config, pattern: str) -> list[Named]:
    """In the order of a pass. A pattern that matches nothing is refused."""
    if not isinstance(pattern, str):
        raise K3Error(f"Weights are named by a text such as 'layers.*.self_attn.o_proj', not {pattern!r:.60}.")
    if found := named(config, pattern):
        return [found]
    matches = re.compile(fnmatch.translate(pattern)).match
    fixed = re.split(r"[*?[]", pattern)[0]  # K3 has a quarter of a million names, most of which this rules out
    layers = [n for n in range(config.layers + 1) if _may_begin_with(_prefix(config, n), fixed)]
    if found_all := [matrix for layer in layers for matrix in _in_layer(config, layer, fixed) if matches(matrix.name)]:
        return found_all
    raise K3Error(f"{pattern!r:.80} matches no matrix of this model. {_advice(config, pattern)}")


def classes_in(config: Config, layer: int) -> list[str]:
    if layer == config.layers:
        return ["head"]
    routed = ["experts", *["shared"] * bool(config.moe.shared_experts), *["latent"] * bool(config.moe.latent_size)]
    return [mixer_of(config, layer).tensor_class, *(routed if layer in config.moe_layers else ["dense"])]


def class_of(weights: Any, path: Path) -> str:
    """Of the matrix at that path in a block. The router and the indexer are in none of TENSOR_CLASSES."""
    match weights:
        case AttentionWeights(mixer=mixer):
            return "indexer" if path[1].name == "indexer" else mixer.tensor_class
        case MoEWeights():
            return path[0].name if path[0].name in ("router", "shared") else "latent"
        case MLPWeights():
            return "dense"
    return "head"


@functools.lru_cache(256)
def _first_expert(config: Config, layer: int) -> list[Spec]:
    return jax.tree.leaves(Schema(config).expert(layer, 0))


@functools.lru_cache(8)
def _backbone(config: Config) -> dict[str, Named]:
    halves = (matrices_in(config, layer, half) for layer in range(config.layers + 1) for half in (0, 1))
    return {matrix.name: matrix for half in halves for matrix in half.values()}


def named(config: Config, name: str) -> Named | None:
    """The matrix of just that name, if there is one."""
    if not (found := EXPERT.fullmatch(name)):
        return _backbone(config).get(name)
    layer, expert = map(int, found.groups())
    if layer not in config.moe_layers or expert >= config.moe.experts_in(layer):
        return None
    return next((matrix for matrix in matrices_of_expert(config, layer, expert) if matrix.name == name), None)


def _in_layer(config: Config, layer: int, fixed: str) -> Iterator[Named]:
    yield from matrices_in(config, layer, ATTENTION).values()
    if layer < config.layers:
        yield from matrices_in(config, layer, FEED_FORWARD).values()
    if layer in config.moe_layers and _may_begin_with(f"layers.{layer}.block_sparse_moe.experts.", fixed):
        for expert in range(config.moe.experts_in(layer)):
            yield from matrices_of_expert(config, layer, expert)


def _prefix(config: Config, layer: int) -> str:
    return "lm_head" if layer == config.layers else f"layers.{layer}."


def _may_begin_with(prefix: str, fixed: str) -> bool:
    return prefix.startswith(fixed) or fixed.startswith(prefix)


def _advice(config: Config, pattern: str) -> str:
    short = short_name(pattern.strip())
    if short == "embed_tokens":
        return "The embedding is looked up, and not multiplied: edit the site `embedding`."
    names = [*_backbone(config), *(one.name for n in config.moe_layers for one in matrices_of_expert(config, n, 0))]
    if ending := [name for name in names if fnmatch.fnmatchcase(name, f"*{short}")]:
        cure = short if short in names else f"*{short}"
        return f"A pattern must match a whole name, such as {ending[0]}. Did you mean {cure!r:.80}?"
    near = difflib.get_close_matches(short, names, MOST_NEAR, cutoff=0)
    return f"The nearest names are {', '.join(near)}. `Model.weight_names` lists them all."
