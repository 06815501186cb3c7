"""All that a run changes of the weights, matrix by matrix: its backbone's format, its roundings and its edits."""

import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp

from kimi_k3.changes import Changes, Pack, Simulate, adds_factors, changed, in_floats, rewrites
from kimi_k3.config import Config
from kimi_k3.kernels import Dense, Matrix
from kimi_k3.kernels.formats import Adapted, base_of
from kimi_k3.kernels.simulated import Grid, grid_named
from kimi_k3.ops import MLPWeights
from kimi_k3.roundings import Rounded, Simulated, winners_in
from kimi_k3.stages import Call, Inline
from kimi_k3.traced import digest_of
from kimi_k3.weight_edits import NO_WEIGHT_EDITS, WeightEdits
from kimi_k3.weight_names import Named, Path, classes_in, matrices_in, matrices_of_expert

_BY_KEY: weakref.WeakValueDictionary[str, "ExpertChanges"] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class ExpertChanges:
    """Of a layer's routed experts. Each expert has those of its gate, up and down projections."""

    key: str  # equal for the same changes, in any process
    format: str = field(compare=False)  # that all are rounded to, or none
    edited: dict[int, tuple[Changes, ...]] = field(compare=False)  # the experts that have any other change

    @staticmethod
    def known_by(key: str) -> "ExpertChanges":
        """One that this process holds."""
        return _BY_KEY[key]

    def of(self, expert: int) -> tuple[Changes, ...]:
        return self.edited.get(expert) or ((Simulate(self.format),) if self.format else (),) * 3

    @property
    def grid(self) -> Grid | None:
        """If a built-in format is the only change. A back end may then round the experts as it goes."""
        return None if self.edited else grid_named(self.format)

    @cached_property
    def rewrites(self) -> bool:
        return bool(self.format) or any(rewrites(changes) for each in self.edited.values() for changes in each)

    @cached_property
    def adapted(self) -> frozenset[int]:
        """The experts that end with low-rank factors."""
        return frozenset(expert for expert, each in self.edited.items() if any(map(adds_factors, each)))


@dataclass(frozen=True)
class WeightChanges:
    rounded: Rounded = frozenset()
    simulated: tuple[Simulated, ...] = ()
    edits: WeightEdits = NO_WEIGHT_EDITS

    def __bool__(self) -> bool:
        return bool(self.rounded or self.simulated or self.edits)

    def of(self, matrix: Named) -> Changes:
        """In their order. A simulated format takes the place of the backbone's."""
        steps: list[tuple[float, Any]] = [(step.place, step.change) for step in self.edits.steps.get(matrix.name, ())]
        if rounding := winners_in(self.simulated, matrix.layer).get(matrix.kind):
            steps.append((rounding.after - 0.5, Simulate(rounding.format)))
        elif name := dict(self.rounded).get(matrix.kind):
            steps.append((-1, Pack(name)))
        return tuple(change for _, change in sorted(steps, key=lambda step: step[0]))

    def in_half(self, config: Config, layer: int, half: int) -> dict[Path, Changes]:
        """For the matrices that have any, by their paths in the half's weights."""
        if (layer, half) not in self._halves:
            each = {path: self.of(matrix) for path, matrix in matrices_in(config, layer, half).items()}
            self._halves[layer, half] = {path: changes for path, changes in each.items() if changes}
        return self._halves[layer, half]

    def of_experts(self, config: Config, layer: int) -> ExpertChanges | None:
        if layer not in self._experts:
            self._experts[layer] = self._of_experts(config, layer)
        return self._experts[layer]

    def key_in(self, config: Config, layer: int) -> Hashable:
        """Equal for two runs whose weights are the same in that layer."""
        rounded = frozenset(pair for pair in self.rounded if pair[0] in classes_in(config, layer))
        edited = self.edits.by_layer.get(layer, [])
        roundings = winners_in(self.simulated, layer).values()
        simulated = frozenset((one.kind, one.format, one.after if edited else 0) for one in roundings)
        return rounded, simulated, self.edits.digest_of([one.name for one in edited]), self.of_experts(config, layer)

    @cached_property
    def _halves(self) -> dict[tuple[int, int], dict[Path, Changes]]:
        return {}

    @cached_property
    def _experts(self) -> dict[int, ExpertChanges | None]:
        return {}

    def _of_experts(self, config: Config, layer: int) -> ExpertChanges | None:
        rounding = winners_in(self.simulated, layer).get("experts")
        matrices = [matrix for matrix in self.edits.by_layer.get(layer, ()) if matrix.expert is not None]
        if not (rounding or matrices):
            return None
        experts: set[Any] = {matrix.expert for matrix in matrices}
        edited = {expert: tuple(map(self.of, matrices_of_expert(config, layer, expert))) for expert in experts}
        key = name = rounding.format if rounding else ""
        if matrices:
            key = digest_of(f"{name} {rounding and rounding.after} {self.edits.digest_of([m.name for m in matrices])}")
        _BY_KEY.setdefault(key, changes := ExpertChanges(key, name, edited))
        return changes if matrices else _BY_KEY[key]


def is_matrix(node: Any) -> bool:
    return isinstance(node, Matrix | Adapted)


def changed_half(call: Call, weights: Any, changes: dict[Path, Changes]) -> Any:
    def change(path: Path, node: Any) -> Any:
        return changed(call, node, changes.get(path, ()))

    return jax.tree_util.tree_map_with_path(change, weights, is_leaf=is_matrix) if changes else weights


def changed_expert(call: Call, weights: MLPWeights, changes: tuple[Changes, ...]) -> MLPWeights:
    matrices = weights.gate, weights.up, weights.down
    return MLPWeights(*(changed(call, *pair) for pair in zip(matrices, changes, strict=True)))


def changed_stack(config: Config, layer: int, experts: MLPWeights, changes: WeightChanges) -> MLPWeights:
    """For experts that are stacked along a leading axis. All the matrices of a stack must have one form."""
    present = [matrices_of_expert(config, layer, expert) for expert in range(config.moe.experts_in(layer))]
    stacks = experts.gate, experts.up, experts.down
    by_stack = zip(*([changes.of(matrix) for matrix in matrices] for matrices in present), strict=True)
    return MLPWeights(*(_changed_stack(*pair) for pair in zip(stacks, by_stack, strict=True)))


def _changed_stack(stack: Any, by_expert: tuple[Changes, ...]) -> Any:
    if not any(by_expert):
        return stack
    padded = [*by_expert, *[()] * (stack.shape[0] - len(by_expert))]
    each = [changed(Inline(), jax.tree.map(lambda part, n=n: part[n], stack), one) for n, one in enumerate(padded)]
    if any(map(rewrites, by_expert)):
        values: list[Any] = [base.values if isinstance(base, Dense) else in_floats(base) for base in map(base_of, each)]
        stack = Dense(jnp.stack(values), stack.kernels)
    if not (adapted := [matrix for matrix in each if isinstance(matrix, Adapted)]):
        return stack
    rank = max(len(matrix.a) for matrix in adapted)
    idle = replace(adapted[0], a=adapted[0].a[:0], b=adapted[0].b[:, :0])
    factors = [matrix if isinstance(matrix, Adapted) else idle for matrix in each]
    a = jnp.stack([jnp.pad(matrix.a, ((0, rank - len(matrix.a)), (0, 0))) for matrix in factors])
    b = jnp.stack([jnp.pad(matrix.b, ((0, 0), (0, rank - len(matrix.a)))) for matrix in factors])
    return Adapted(stack, a, b)
