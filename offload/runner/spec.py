"""`RunSpec`: every choice that changes a result. The same object goes from a flag or an arm down to the stages."""

import hashlib
import uuid
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import ml_dtypes
import numpy as np

from kimi_k3.compat import embedding_constants
from kimi_k3.config import Config
from kimi_k3.errors import K3Error
from kimi_k3.offload.machine.settings import CHUNK_ROWS
from kimi_k3.offload.paging.forms import TENSOR_CLASSES
from kimi_k3.router import Policy, Scores, TopK

NUMERICS: dict[str, np.dtype[Any]] = {"exact": np.dtype(np.float32), "approx": np.dtype(ml_dtypes.bfloat16)}
BACKBONES = {"original": frozenset[str](), "int8": frozenset(TENSOR_CLASSES)}  # the classes that each has in int8


@dataclass(frozen=True)
class Variant:
    """How a result was computed, as users are shown it and as files store it."""

    numerics: str
    backbone: str
    top_k: int
    kernels: str
    device: str
    as_released: bool  # exact numerics, the original backbone and the config's k

    def __str__(self) -> str:
        name = f"{self.numerics}, {self.backbone} backbone, top-{self.top_k}, {self.kernels} kernels on {self.device}"
        return name if self.as_released else f"{name} (differs from the released model)"


@dataclass(frozen=True)
class FrozenPolicy:
    """A policy that is compared by the program that it traces to, so by the values that it reads now.

    JAX finds a compiled function again by its identity, and would not notice that those values have changed.
    """

    k: int
    digest: str
    function: Policy = field(compare=False)

    def __call__(self, config: Config, scores: Scores) -> Any:
        return self.function(config, scores)


@dataclass(frozen=True)
class RunSpec:
    numerics: str  # one of NUMERICS, or "float64"
    int8: frozenset[str]  # the classes of tensors that are rounded
    kernels: str
    policy: TopK | FrozenPolicy

    @property
    def dtype(self) -> np.dtype[Any]:
        """Of the activations."""
        return np.dtype(np.float64) if self.numerics == "float64" else NUMERICS[self.numerics]

    @property
    def top_k(self) -> int:
        assert self.policy.k
        return self.policy.k

    def changed(
        self, config: Config, numerics: str | None = None, backbone: str | None = None, top_k: int | None = None
    ) -> "RunSpec":
        """With those of a user's choices that are given, once they are checked."""
        return RunSpec(
            self.numerics if numerics is None else require_choice("numerics", numerics, NUMERICS),
            self.int8 if backbone is None else BACKBONES[require_choice("backbone", backbone, BACKBONES)],
            self.kernels,
            self.policy if top_k is None else TopK(TopK(top_k).count(config)),
        )

    def with_policy(self, config: Config, policy: Policy, name: str = "The policy") -> "RunSpec":
        """Call this for each run, since what a policy reads may have changed since the last."""
        if type(policy) is TopK and policy.k is not None:
            return self.changed(config, top_k=policy.k)
        k, program = lower_policy(config, policy, name)
        # A program does not show what a callback into Python does, so such a policy equals no other.
        digest = uuid.uuid4().hex if "callback" in program else hashlib.sha256(program.encode()).hexdigest()
        return replace(self, policy=FrozenPolicy(k, digest, policy))

    def variant(self, config: Config, platform: str) -> Variant:
        names = {classes: name for name, classes in BACKBONES.items()}
        backbone = names.get(self.int8, f"int8:{'+'.join(sorted(self.int8))}")
        released = self.policy == TopK(config.moe.top_k) and self.numerics != "approx" and not self.int8
        return Variant(self.numerics, backbone, self.top_k, self.kernels, platform, released)


def released_spec(config: Config, kernels: str) -> RunSpec:
    return RunSpec("exact", BACKBONES["original"], kernels, TopK(config.moe.top_k))


def lower_policy(config: Config, policy: Policy, name: str = "The policy") -> tuple[int, str]:
    """How many experts a policy gives each token, and its program as text, with all its constants."""
    scores = jax.ShapeDtypeStruct((CHUNK_ROWS, config.moe.experts), np.float32)
    outline: Any = (scores, scores, jax.ShapeDtypeStruct((), np.int32))
    function = policy.function if isinstance(policy, FrozenPolicy) else policy
    with embedding_constants():
        lowered = jax.jit(partial(function, config)).lower(Scores(*outline))
    arrays = jax.tree.leaves(lowered.out_info)
    kinds = [(len(array.shape), array.shape[:1], np.dtype(array.dtype).kind) for array in arrays]
    if kinds != [(2, (CHUNK_ROWS,), "i"), (2, (CHUNK_ROWS,), "f")] or arrays[0].shape != arrays[1].shape:
        raise K3Error(f"{name} must return integer ids and float weights, both [tokens, k].")
    return arrays[0].shape[1], lowered.as_text()


def require_choice(name: str, value: str, choices: Any) -> str:
    if value not in list(choices):
        raise K3Error(f"{name} must be {' or '.join(choices)}, not {value!r}.")
    return value
