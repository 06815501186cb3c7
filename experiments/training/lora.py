"""A LoRA's parameters. Matrices of one shape share two stacks, so that the optimiser has few arrays."""

import zlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kimi_k3.config import Config
from kimi_k3.weight_edits import LowRank
from kimi_k3.weight_names import matching

Params = list[dict[str, Any]]  # for each shape: "a" [matrices, rank, inputs] and "b" [matrices, outputs, rank]


class Lora:
    def __init__(self, config: Config, patterns: Sequence[str], rank: int, alpha: float) -> None:
        self._rank = rank
        self._scale = np.float32(alpha / rank)
        self._names: dict[tuple[int, ...], list[str]] = defaultdict(list)  # by shape
        for name, shape in {matrix.name: matrix.shape for one in patterns for matrix in matching(config, one)}.items():
            self._names[shape].append(name)

    @property
    def matrices(self) -> int:
        return sum(map(len, self._names.values()))

    @property
    def size(self) -> int:
        """The number of parameters."""
        return self._rank * sum(len(names) * sum(shape) for shape, names in self._names.items())

    def initial(self, seed: int) -> Params:
        """As PEFT begins: `a` is uniform within 1 / sqrt(inputs), and `b` is zero."""

        def drawn(name: str, inputs: int) -> Any:
            draws = np.random.RandomState([seed, zlib.crc32(name.encode())]).uniform(-1, 1, (self._rank, inputs))
            return (draws / np.sqrt(inputs)).astype(np.float32)

        return [
            {
                "a": jnp.asarray(np.stack([drawn(name, inputs) for name in names])),
                "b": jnp.zeros((len(names), outputs, self._rank), jnp.float32),
            }
            for (outputs, inputs), names in self._names.items()
        ]

    def factors(self, params: Params) -> dict[str, dict[str, Any]]:
        """By the matrix's name, without the scale."""
        return {
            name: {"a": a, "b": b}
            for names, stacks in zip(self._names.values(), params, strict=True)
            for name, a, b in zip(names, _unstack(stacks["a"]), _unstack(stacks["b"]), strict=True)
        }

    def edits(self, params: Params) -> list[LowRank]:
        scaled = [{"a": stacks["a"], "b": stacks["b"] * self._scale} for stacks in params]
        return [LowRank(name, pair["a"], pair["b"]) for name, pair in self.factors(scaled).items()]


def joined(edits: Sequence[LowRank]) -> tuple[dict[str, dict[str, Any]], int]:
    """The factors of one adapter that does what all these do, and its rank. Zeros fill up the lower ranks."""
    by_name: dict[str, list[LowRank]] = defaultdict(list)
    for edit in edits:
        by_name[edit.name].append(edit)
    pairs = {
        name: (np.concatenate([edit.a for edit in own]), np.concatenate([edit.b for edit in own], axis=1))
        for name, own in by_name.items()
    }
    rank = max(len(a) for a, _ in pairs.values())
    return {
        name: {"a": np.pad(a, ((0, rank - len(a)), (0, 0))), "b": np.pad(b, ((0, 0), (0, rank - len(a))))}
        for name, (a, b) in pairs.items()
    }, rank


_unstack = jax.jit(jnp.unstack)
