"""The term `index_k=N`: how many positions K3.1's sparse attention keeps for each token, layer by layer."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from kimi_k3.config import Config
from kimi_k3.errors import K3Error
from kimi_k3.policies import Ablation
from kimi_k3.router import TopK
from kimi_k3.sites import layer_ranges
from kimi_k3.terms import INDEX_K, Term, policy_of, split_terms


@dataclass(frozen=True)
class IndexK:
    changed: tuple[tuple[int, int], ...] = ()  # each layer that does not keep the config's number, and its own

    def __bool__(self) -> bool:
        return bool(self.changed)

    def __str__(self) -> str:
        """The same however it was written, as in `8@3+7,512@8`."""
        layers_of: dict[int, list[int]] = {}
        for layer, k in self.changed:
            layers_of.setdefault(k, []).append(layer)
        return ",".join(f"{k}@{layer_ranges(layers, '+')}" for k, layers in layers_of.items())

    def in_layer(self, layer: int) -> int | None:
        return dict(self.changed).get(layer)

    def config_in(self, config: Config, layer: int) -> Config:
        """What that layer's attention is given."""
        return config.with_index_k(self.in_layer(layer)) if self else config

    def can_matter(self, config: Config, layers: int, tokens: int) -> bool:
        """Whether a sequence of so many tokens keeps other positions than as released, in so many first layers."""
        released = config.indexer.top_k if config.indexer else 0
        return any(layer < layers and min(k, released) < tokens for layer, k in self.changed)

    def with_terms(self, config: Config, terms: Iterable[Term]) -> Self:
        """Other terms are passed over. One that names layers wins over one that does not, and else a later one."""
        by_layer = dict(self.changed)
        for term in sorted((term for term in terms if term.key == INDEX_K), key=lambda term: bool(term.layers)):
            k = _value_of(config, term)
            if not (layers := sparse_layers(config, term)):
                present = layer_ranges(list(config.layers_of("dsa")))
                raise K3Error(f"{term.text!r:.60} touches no layer. Sparse attention is in layers {present}.")
            by_layer |= dict.fromkeys(layers, k)
        released = config.indexer and config.indexer.top_k
        return type(self)(tuple((layer, k) for layer, k in sorted(by_layer.items()) if k != released))


AS_RELEASED = IndexK()


def sparse_layers(config: Config, term: Term) -> list[int]:
    """Those that a term covers."""
    if not config.indexer:
        raise K3Error(f"{INDEX_K} is for Kimi K3.1's sparse attention. This model attends to every position.")
    term.require_within(config.layers)
    return list(filter(term.covers, config.layers_of("dsa")))


def parse_terms(
    config: Config, text: str, files: bool, index_k: IndexK = AS_RELEASED
) -> tuple[TopK | Ablation | None, IndexK]:
    """The routing policy, or None if the text has no term of routing; and `index_k` with the text's terms."""
    terms = split_terms(text)
    routed = [term for term in terms if term.key != INDEX_K]
    return policy_of(routed, files) if routed else None, index_k.with_terms(config, terms)


def _value_of(config: Config, term: Term) -> int:
    is_number = term.value.isascii() and term.value.isdigit() and len(term.value) < 12
    if not is_number or not 1 <= int(term.value) <= config.max_positions:
        raise K3Error(
            f"{INDEX_K} must be from 1 to {config.max_positions}, the longest context, not {term.value!r:.40}."
        )
    return int(term.value)
