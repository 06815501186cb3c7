"""The sites that a model has: their names, their layers and their shapes."""

import difflib
import functools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kimi_k3.config import Config
from kimi_k3.errors import K3Error
from kimi_k3.mixers import MIXERS, mixer_of
from kimi_k3.sites import OF_QUERIES, UNLAYERED, layer_ranges


class Site(NamedTuple):
    layers: Sequence[int]  # that have it
    shape: tuple[int, ...]  # of one token's value


def site_table(config: Config, k: int = 0, keys: int = 0) -> dict[str, Site]:
    """Every site, in the order of a pass, for k experts a token and a sequence of so many keys."""
    every = range(config.layers)
    routed = config.moe_layers
    mixed = every if config.block_size else ()
    width, latent, depth = (config.width,), (config.expert_width,), (config.bank_size + 1,)
    of_mixers = {
        name: Site([layer for layer in every if name in mixer_of(config, layer).site_names], shape)
        for mixer in MIXERS.values()
        for name, shape in zip(mixer.site_names, mixer.site_shapes(config, keys), strict=True)
    }
    return {
        "embedding": Site(every[:1], width),
        "attn_mix": Site(mixed, depth),
        "attn_in": Site(every, width),
        **of_mixers,
        "attn_heads": Site(every, ()),  # see `shape_of`
        "attn_out": Site(every, width),
        "mlp_mix": Site(mixed, depth),
        "mlp_in": Site(every, width),
        "router_affinity": Site(routed, (config.moe.experts,)),
        "expert_ids": Site(routed, (k,)),
        "expert_weights": Site(routed, (k,)),
        "latent_in": Site(routed, latent),
        "shared_out": Site(routed if config.moe.shared_experts else (), width),
        "expert_hidden": Site(routed, (k, config.moe.inner_size)),
        "expert_out": Site(routed, (k, *latent)),
        "latent_out": Site(routed, latent),
        "mlp_out": Site(every, width),
        "block_sum": Site(every, width),
        "lens": Site(every, width),
        "final": Site(every[-1:], width),
    }


def shape_of(config: Config, name: str, layer: int, k: int, keys: int = 0) -> tuple[int, ...]:
    if name == "attn_heads":
        return mixer_of(config, layer).head_shape(config)
    return _shapes(config, k, keys)[name]


def ids_of(config: Config, name: str) -> range:
    """The values that a site of integers can have."""
    return range(-1, config.max_positions) if name == "index_ids" else range(config.moe.experts)


@functools.lru_cache(16)
def _shapes(config: Config, k: int, keys: int) -> dict[str, tuple[int, ...]]:
    return {name: site.shape for name, site in site_table(config, k, keys).items()}


def parse_site(config: Config, text: str) -> tuple[str, list[int]]:
    """`NAME@12`, `NAME@0-45` or `NAME` as the name and its layers. A range takes those in it that have the site."""
    if not isinstance(text, str):
        raise K3Error(f"A site is a text such as 'mlp_out@3', not {text!r:.60}.")
    (name, at, given), table = (part.strip() for part in text.lower().partition("@")), site_table(config)
    if name not in table:
        guess = "".join(f" Did you mean {near}?" for near in difflib.get_close_matches(name, table, 1, 0.7))
        guess += " A comma parts sites, so name the site again or give a range, as in mlp_out@3-4." * name.isdigit()
        guess += " K3 has no residual stream: see mlp_out, block_sum and lens." * ("resid" in name)
        present = ", ".join(name for name, site in table.items() if site.layers)
        raise K3Error(f"{name!r:.60} is not a site.{guess} This model's sites are {present}.")
    if not (layers := list(table[name].layers)):
        raise K3Error(f"No layer of this model has {name}.")
    if not at:
        return name, layers
    if name in UNLAYERED:
        raise K3Error(f"{name} belongs to no layer. Leave out @{given:.20}.")
    ends = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", given)
    if not ends or not int(ends[1]) <= int(ends[2] or ends[1]) < config.layers:
        raise K3Error(f"In {text!r:.60}, @ takes a layer or a range FIRST-LAST, within 0-{config.layers - 1}.")
    if not (chosen := [layer for layer in layers if int(ends[1]) <= layer <= int(ends[2] or ends[1])]):
        raise K3Error(f"There is no {name} in layer {given}. It is in layers {layer_ranges(layers)}.")
    return name, chosen


def read_sites(config: Config, name: str, layers: Sequence[int], reads: str | Sequence[str]) -> list[str]:
    """The sites that an edit of `name` reads, each once. They must come before it in each of its layers."""
    table, found = site_table(config) if reads else {}, []
    for text in reads if isinstance(reads, Iterable) and not isinstance(reads, str) else [reads]:
        site, having = parse_site(config, text)
        title = f"The edit of {name} reads {site}"
        if "@" in text:
            raise K3Error(f"{title} of the layer that it runs in, and of no other. Write reads=[{site!r}].")
        if site in OF_QUERIES or site == "lens":
            raise K3Error(f"{title}, which can only be captured.")
        if list(table).index(site) >= list(table).index(name):
            where = "is its own value" if site == name else "comes later in a layer"
            raise K3Error(f"{title}, which {where}. `reads` takes earlier sites.")
        if lacking := [layer for layer in layers if layer not in having]:
            cure = f"It is in layers {layer_ranges(having)}; give the edit only those."
            raise K3Error(f"{title}, which layer {lacking[0]} does not have. {cure}")
        found.append(site)
    return list(dict.fromkeys(found))
