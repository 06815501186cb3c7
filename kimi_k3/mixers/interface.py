"""What a kind of attention provides. Nothing outside its own module asks which kind a layer has."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from numpy.typing import NDArray

from kimi_k3.config import Config
from kimi_k3.kernels import Kernels, Matrix
from kimi_k3.segments import Segments
from kimi_k3.sites import Sites
from kimi_k3.tensor_specs import Scope

Stored = tuple[NDArray[Any], ...]  # a state in host memory, as the prefix cache and saved state have it

SCAN_CHUNK = 16  # a mixer may take so many tokens at once, so a prompt that is cut elsewhere may round differently

MIXERS: dict[str, type["Mixer"]] = {}  # every kind, by its name
SITE_NAMES = {"attn_heads"}  # of them all


class State:
    """What a sequence carries from token to token in one layer. A subclass is a registered dataclass of arrays.

    These methods suit a state of a fixed size, which each token overwrites.
    """

    @property
    def capacity(self) -> int | None:
        """How many tokens it has room for, if there is a limit."""
        return None

    @property
    def position(self) -> Int[Array, ""] | None:
        """That of the next token, if it counts them."""
        return None

    def grown(self, capacity: int) -> Self:
        """With room for at least so many tokens."""
        return self

    def by_position(self) -> tuple[Any, ...]:
        """Its arrays that have a row for each position, of which a token writes only its own."""
        return ()

    def snapshot(self) -> Any:
        """The arrays that later tokens overwrite. Whoever wants to come back to this point copies them."""
        return self

    def last_step(self) -> Any:
        """The arrays from which `rewound` can repeat the latest token. Whoever wants that copies them."""
        return self

    def rewound(
        self, length: int, snapshot: Any, steps: Sequence[Any], call: Callable[..., Any], kernels: Kernels
    ) -> Self:
        """The state after `length` tokens, from an earlier `snapshot` and the `last_step` of each token since.

        `call` runs any stage that this takes.
        """
        return steps[-1] if steps else snapshot

    def stored(self, length: int, snapshot: Any, earlier: Stored) -> Stored:
        """The state after `length` tokens, given a host copy of its `snapshot` there.

        It may share the arrays of an `earlier` state of the same sequence. No array is empty.
        """
        return tuple(array for array in jax.tree.leaves(snapshot) if array.size)

    def restored(self, stored: Stored) -> Self:
        """The reverse of `stored`, on the current device. This state has only the shapes and types of the result."""
        arrays = iter(stored)
        return jax.tree.map(
            lambda leaf: jnp.array(next(arrays)) if leaf.size else jnp.zeros(leaf.shape, leaf.dtype), self
        )


# One for each segment. None if every segment is a whole sequence, so that no state comes in or goes out.
States = list[Any] | None


class Workspace(NamedTuple):
    """Upper estimates for the memory plan, in floats."""

    projected: int  # for each row of a group: the results of `project` and of `attend`
    attending: int  # inside `attend`
    reversing: int  # inside its gradient


class Mixer(ABC):
    """A subclass is a kind of attention, and a registered dataclass that holds one layer's weights."""

    name: ClassVar[str]
    tensor_class: ClassVar[str]  # by which users choose to round its matrices: its name, or that of the kind it extends
    site_names: ClassVar[tuple[str, ...]] = ()  # of those that `attend` has before `attn_heads`
    output: Matrix  # from the heads' channels to the stream

    def __init_subclass__(cls) -> None:
        MIXERS[cls.name] = cls
        cls.tensor_class = getattr(cls, "tensor_class", cls.name)
        SITE_NAMES.update(cls.site_names)

    @abstractmethod
    def project(self, config: Config, x: Float[Array, "tokens width"]) -> Any:
        """What each token gives by itself: a pytree of arrays with a row for each."""

    @abstractmethod
    def attend(
        self, config: Config, projected: Any, segments: Segments, states: States, sites: Sites
    ) -> tuple[Float[Array, "tokens channels"], States]:
        """The heads' outputs for packed rows, in float32 or wider; and each segment's new state.

        Padding gives zeros. A row's bits must not depend on its place or on the other segments; `each_segment` runs
        a function for one sequence in that way.
        """

    @classmethod
    @abstractmethod
    def specs(cls, config: Config, scope: Scope) -> Self:
        """The weights' names and shapes in a checkpoint."""

    @staticmethod
    @abstractmethod
    def init_state(config: Config, capacity: int, dtype: np.dtype[Any]) -> State:
        """That of an empty sequence that may grow to `capacity` tokens, with activations of that type."""

    @staticmethod
    @abstractmethod
    def head_shape(config: Config) -> tuple[int, int]:
        """The number of heads, and the size of each one's output."""

    @staticmethod
    def site_shapes(config: Config, keys: int) -> tuple[tuple[int, ...], ...]:
        """Of one token's value at each of `site_names`, in a sequence of so many keys."""
        return ()

    @staticmethod
    @abstractmethod
    def state_floats(config: Config, capacity: int) -> int:
        """An upper estimate of a state's size."""

    @classmethod
    def step_floats(cls, config: Config) -> int:
        """Likewise of its `last_step`."""
        return cls.state_floats(config, 0)

    @staticmethod
    @abstractmethod
    def workspace(config: Config, kernels: Kernels, rows: int, capacity: int) -> Workspace:
        """For a group of so many rows, and a state of that capacity."""


def mixer_of(config: Config, layer: int) -> type[Mixer]:
    return MIXERS[config.mixers[layer]]


def mixers_in(config: Config) -> dict[type[Mixer], int]:
    """The model's kinds of attention, each with its number of layers."""
    return _count(config.mixers)


@functools.cache
def _count(names: tuple[str, ...]) -> dict[type[Mixer], int]:
    return {MIXERS[name]: names.count(name) for name in dict.fromkeys(names)}
