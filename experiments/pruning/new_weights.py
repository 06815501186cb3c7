"""Values that take the place of a checkpoint's, in the formats that it stores them in."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kimi_k3.arguments import user_path
from kimi_k3.errors import K3Error
from kimi_k3.kernels.formats import dequantize
from kimi_k3.kernels.quantize import ROUNDINGS
from kimi_k3.offload.checkpoint.index import WeightIndex
from kimi_k3.offload.checkpoint.shards import read_header
from kimi_k3.offload.disk.files import File
from kimi_k3.schema import SUFFIXES
from kimi_k3.tensor_specs import Spec
from kimi_k3.weight_names import named

Weights = Mapping[str, Any] | str | os.PathLike[str]  # by name, or a safetensors file of them


class NewWeights(NamedTuple):
    arrays: dict[str, NDArray[Any]]  # by the names that the checkpoint has
    errors: dict[str, float]  # of the rounding, as a share of each weight's norm

    def notes(self) -> list[str]:
        if not self.errors:
            return []
        worst = max(self.errors, key=self.errors.__getitem__)
        return [
            f"New weights: {len(self.errors):,}. Rounding to the stored formats moved them by at most "
            f"{self.errors[worst]:.1%}, in {worst}."
        ]


def as_stored(index: WeightIndex, weights: Weights, kept: Mapping[int, list[int]]) -> NewWeights:
    if not isinstance(weights, Mapping):
        weights = _Tensors(read_header(File(user_path(weights))))
    found = NewWeights({}, {})
    for name in weights:
        spec = index.spec_named(name)
        matrix = named(index.config, name)
        if matrix and matrix.expert is not None and matrix.expert not in kept[matrix.layer]:
            raise K3Error(f"There are new values for {name}, and the mask leaves that expert out.")
        values = _checked(name, weights[name], spec)
        arrays, rounded = _rounded(index, spec, values)
        if not np.isfinite(rounded).all():
            raise K3Error(f"The values for {name} have NaN or infinity, or are too large for its stored format.")
        found.arrays.update(zip(index.stored_names(spec), arrays, strict=True))
        found.errors[name] = float(np.linalg.norm(rounded - values) / (np.linalg.norm(values) or 1))
    return found


class _Tensors(dict[str, Any]):
    """Each is read when its turn comes."""

    def __getitem__(self, name: str) -> Any:
        return super().__getitem__(name).read()


def _checked(name: str, given: Any, spec: Spec) -> NDArray[np.float32]:
    values = np.asarray(given)
    if values.shape != spec.shape or not np.can_cast(values.dtype, np.float64):
        raise K3Error(
            f"{name} must be real numbers of the shape {list(spec.shape)}, not {values.dtype} {list(values.shape)}."
        )
    with np.errstate(over="ignore"):
        return values.astype(np.float32)


def _rounded(index: WeightIndex, spec: Spec, values: NDArray[np.float32]) -> tuple[list[NDArray[Any]], NDArray[Any]]:
    """The tensors to store, and the values that they hold."""
    first, *_ = index.stored_names(spec)
    for name, suffixes in SUFFIXES.items():
        if first == spec.name + suffixes[0]:
            parts = ROUNDINGS[name].quantize(values)
            return list(parts), np.asarray(dequantize(ROUNDINGS[name].matrix(*parts)))
    stored = index.source[first]
    rounded = values.astype(stored.dtype)
    padded = np.pad(rounded.ravel(), (0, int(np.prod(stored.shape)) - rounded.size))  # as `A_log` is
    return [padded.reshape(stored.shape)], rounded.astype(np.float32)
