"""Sites: the named values inside the model, which can be captured, edited and differentiated.

A stage passes each of its values through `sites(name, value)`. With nothing to do there, that is the value itself.
"""

import difflib
import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import register_dataclass
from jaxtyping import Array, Bool

from kimi_k3.config import Config
from kimi_k3.errors import K3Error
from kimi_k3.kernels.formats import STATIC
from kimi_k3.ops import widen


class At(NamedTuple):
    """Where the rows of a value are."""

    layer: Any  # an integer, which may be traced
    positions: Any  # int32 [rows], in their sequence
    tokens: Any  # likewise, their ids


class Lengths(NamedTuple):
    """Of a sequence. They may be traced."""

    prompt: Any
    total: Any  # the most tokens that it will have


class Site(NamedTuple):
    layers: Sequence[int]  # that have it
    shape: tuple[int, ...]  # of one token's value


UNLAYERED = ("embedding", "final")  # they go with the first layer and the last, and are named without one
INTEGER, READ_ONLY = "expert_ids", "mla_pattern"


def site_table(config: Config, k: int = 0, keys: int = 0) -> dict[str, Site]:
    """Every site, in the order of a pass, for k experts a token and a sequence of so many keys."""
    every, kda, routed = range(config.layers), sorted(config.kda_layers), config.moe_layers
    mla, mixed = [layer for layer in every if layer not in kda], every if config.block_size else ()
    width, latent, depth = (config.width,), (config.expert_width,), (config.bank_size + 1,)
    return {
        "embedding": Site(every[:1], width),
        "attn_mix": Site(mixed, depth),
        "attn_in": Site(every, width),
        "kda_decay": Site(kda, (config.kda.heads, config.kda.head_size)),
        "kda_beta": Site(kda, (config.kda.heads,)),
        "mla_pattern": Site(mla, (config.mla.heads, keys)),
        "attn_heads": Site(every, ()),  # see `shape_of`
        "attn_out": Site(every, width),
        "mlp_mix": Site(mixed, depth),
        "mlp_in": Site(every, width),
        "router_affinity": Site(routed, (config.moe.experts,)),
        "expert_ids": Site(routed, (k,)),
        "expert_weights": Site(routed, (k,)),
        "latent_in": Site(routed, latent),
        "shared_out": Site(routed if config.moe.shared_experts else (), width),
        "expert_out": Site(routed, (k, *latent)),
        "latent_out": Site(routed, latent),
        "mlp_out": Site(every, width),
        "block_sum": Site(every, width),
        "lens": Site(every, width),
        "final": Site(every[-1:], width),
    }


def shape_of(config: Config, name: str, layer: int, k: int, keys: int = 0) -> tuple[int, ...]:
    if name != "attn_heads":
        return site_table(config, k, keys)[name].shape
    kda, mla = config.kda, config.mla
    return (kda.heads, kda.head_size) if layer in config.kda_layers else (mla.heads, mla.value_size)


def key_of(name: str, layer: int) -> str:
    return name if name in UNLAYERED else f"{name}@{layer}"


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


def layer_ranges(layers: list[int], between: str = ", ") -> str:
    firsts, lasts = ([n for n in layers if n + step not in layers] for step in (-1, 1))
    return between.join(
        f"{first}-{last}" if first < last else f"{first}" for first, last in zip(firsts, lasts, strict=True)
    )


@register_dataclass
@dataclass(frozen=True)
class Hooks:
    """What a stage is to do at its sites. It is an argument of the compiled stage."""

    capture: frozenset[str] = field(default=frozenset(), metadata=STATIC)
    edits: dict[str, tuple[Any, ...]] = field(default_factory=dict)  # pytrees, called with a value, `at` and `lengths`
    at: At | None = None
    count: Any = None  # rows from this one on are padding
    queries: Any = None  # the rows that `mla_pattern` has
    lengths: Lengths | None = None  # for edits that count from the prompt's end
    probes: dict[str, Array] = field(default_factory=dict)  # zeros that are added, so their gradient is the site's


class Seen(NamedTuple):
    values: dict[str, Array]  # floats are float32 or wider
    sound: dict[str, Bool[Array, ""]]  # for each edited site, whether what was finite has stayed so
    changed: dict[str, Bool[Array, ""]]  # and whether any value is another


def require_sound(sound: dict[str, Any], layer: int) -> None:
    """Under `jit` these flags of `Seen` are not known, and pass."""
    for site, flag in sound.items():
        if not isinstance(flag, jax.core.Tracer) and not flag:
            raise K3Error(f"The edit of {key_of(site, layer)} returned NaN or infinity.")


class Sites:
    """Carries out some `Hooks` while a stage is traced."""

    def __init__(self, hooks: Hooks) -> None:
        self.hooks, self.seen = hooks, Seen({}, {}, {})

    def wants(self, name: str) -> bool:
        """Ask this before computing a value that a plain run has no need of."""
        return name in self.hooks.capture or name in self.hooks.edits

    def __call__(self, name: str, value: Array) -> Array:
        hooks = self.hooks
        if name in hooks.edits:
            value = self._edited(name, value)
        if name in hooks.probes:
            value += hooks.probes[name].astype(value.dtype)
        if name in hooks.capture:
            self.seen.values[name] = _wide(value)
        return value

    def _edited(self, name: str, value: Array) -> Array:
        """An edit sees the last token again in place of padding, so it never has to divide by a row of zeros."""
        at, count, rows = self.hooks.at, self.hooks.count, jnp.arange(len(value))
        assert at is not None and count is not None
        real = jnp.minimum(rows, count - 1)
        given = edited = _wide(value)[real]
        for edit in self.hooks.edits[name]:
            real_at = At(at.layer, at.positions[real], at.tokens[real])
            edited = edit(edited, real_at, self.hooks.lengths).astype(given.dtype)
        self.seen.sound[name] = jnp.isfinite(edited).all() | ~jnp.isfinite(given).all()
        self.seen.changed[name] = (edited != given).any()
        return jnp.where(by_row(rows < count, value), edited.astype(value.dtype), value)


NO_SITES = Sites(Hooks())


@functools.cache
def hooked(function: Callable[..., Any]) -> Callable[..., Any]:
    """A stage as a pure function: given `Hooks` as its `sites`, it returns its result and what was `Seen`."""

    @functools.wraps(function)
    def call(*arguments: Any, sites: Hooks | None = None) -> Any:
        if sites is None:
            return function(*arguments)
        return function(*arguments, sites=(visit := Sites(sites))), visit.seen

    return call


def by_row(flags: Bool[Array, "rows"], like: Array) -> Array:
    return flags.reshape(-1, *[1] * (like.ndim - 1))


def redone(result: Array, before: Array, after: Array, compute: Callable[[Array], Array]) -> Array:
    """`result` is a kernel's `compute(before)`. Redo it for the rows that a site changed; the rest keep their bits."""
    if after is before:
        return result
    unchanged = (after == before).reshape(len(after), -1).all(axis=1)
    return _either(by_row(unchanged, result), jax.lax.stop_gradient(result), compute(after))


@jax.custom_jvp
def _either(keep: Array, kept: Array, fresh: Array) -> Array:
    return jnp.where(keep, kept, fresh)


_either.defjvp(lambda primals, tangents: (_either(*primals), tangents[2]))


def _wide(value: Array) -> Array:
    return widen(value) if jnp.issubdtype(value.dtype, jnp.floating) else value
