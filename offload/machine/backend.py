"""What a back end provides. `offload/backends/` has one for plain JAX, one for the CPU's kernels and one for CUDA."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
from jaxtyping import Array, Float
from numpy.typing import NDArray

from kimi_k3.config import Config
from kimi_k3.kernels import Kernels
from kimi_k3.kernels.simulated import Grid
from kimi_k3.mixers.interface import SCAN_CHUNK
from kimi_k3.offload.machine.cpu_share import NO_SHARE, CPUShare
from kimi_k3.offload.machine.packing import Packing
from kimi_k3.router import Routes
from kimi_k3.weight_changes import ExpertChanges

DECODING_STACKS = (1, 8, 32)  # few sizes, so that few programs compile

# The parts of an expert. The site `expert_hidden` lies between HIDDEN and DOWN, and DOWN follows only if it is edited.
WHOLE, HIDDEN, HIDDEN_TO_EDIT, DOWN = "whole", "hidden", "hidden to edit", "down"

_BY_NAME: dict[str, "Backend"] = {}


class Backend(ABC):
    """Back ends are compared by identity, so make each one once."""

    # The rows that a group of chunks may have. That takes kernels which give a row the same bits among any others.
    # With none, every group has the rows of one chunk.
    prompt_stacks: ClassVar[tuple[int, ...]] = ()
    decoding_stacks: ClassVar[tuple[int, ...]] = ()
    row_step: ClassVar[int] = 1  # in a group of prompts, each chunk begins at a multiple of this
    cut_step: ClassVar[int] = SCAN_CHUNK  # a prompt that is cut at a multiple of this position keeps its bits
    decoding_copies: ClassVar[int] = 1  # the decoded tokens that a user's function takes side by side
    rounds_experts: ClassVar[bool] = False  # whether its batches round them to a built-in format as they go
    rounded_copies: ClassVar[float] = 2  # the memory that such a format takes, in float32 experts
    # The stage `(config, weights, routes, z) -> ExpertOutputs` for a stack of all of a layer's experts, if it has one.
    apply_stack: ClassVar[Callable[..., Any] | None] = None

    def __init__(self, kernels: Kernels, decoding_kernels: Kernels) -> None:
        self.name = kernels.name  # as users are shown it, and as files store it
        self.kernels = kernels
        self.decoding_kernels = decoding_kernels
        _BY_NAME[self.name] = self

    def __repr__(self) -> str:
        return f"Backend({self.name!r})"

    @property
    def is_tuned(self) -> bool:
        """Whether it has products of its own, or leaves them to XLA."""
        return self.kernels.multiply is not None

    def kernels_for(self, is_decoding: bool) -> Kernels:
        return self.decoding_kernels if is_decoding else self.kernels

    def joins_stages(self, is_decoding: bool) -> bool:
        """Whether a part is one program. That takes kernels between its stages, or barriers, to keep their bits."""
        return False

    def packing(self, chunk_rows: int, most_rows: int) -> Packing:
        """For chunks of up to so many tokens, where 1 means decoding."""
        if chunk_rows == 1:
            return Packing(self.decoding_stacks or (1,))
        return Packing(tuple(size for size in self.prompt_stacks if size <= most_rows) or (chunk_rows,), self.row_step)

    def alternatives(self) -> list["Backend"]:
        """Those that this device could decode on in its place."""
        return []

    def pool_of(self, work: "ExpertWork", place: int) -> Hashable:
        """Groups with equal results share a `batch`. `place` is the group's number in the pass."""
        return work.dtype, work.is_decoding, work.changes

    @abstractmethod
    def batch(self, config: Config, works: list["ExpertWork"], piece_rows: int) -> "ExpertBatch":
        """For the groups of one pool."""

    def reverse_batch(self, config: Config, works: list["ExpertWork"]) -> "ExpertBatch | None":
        """For works that are `is_reverse`, if it has a quicker way than one expert at a time."""
        return None

    @abstractmethod
    def workspace_bytes(self, config: Config, rows: int, top_k: int, expert_bytes: int, on_gpu: bool) -> int:
        """The most that a stage needs beside its arguments, for a group of so many rows. 1 means any in decoding."""


def backend_named(name: str) -> Backend:
    """One that this process has made."""
    return _BY_NAME[name]


class ExpertWork(NamedTuple):
    """What a group asks of a layer's routed experts."""

    routes: Routes  # on the host, up to the group's last token
    backend: Backend
    rows: int  # with the padding
    dtype: str
    is_decoding: bool
    with_norms: bool  # whether the norm of each expert's weighted output is wanted
    changes: ExpertChanges | None = None  # of the experts' weights
    step: str = WHOLE  # which part of each expert is applied
    on_device: Routes | None = None  # the same with their padding, if they are there already
    left_to_cpu: CPUShare = NO_SHARE  # of those, the choices that do not count
    # If so, each row of the input has the gradient of its sum beside it. The result's total is then the input's
    # gradient, and its norms are the weights'.
    is_reverse: bool = False
    learned: Any = None  # in reverse, the `Learned` that takes the gradients of the changes' arrays

    @property
    def ids(self) -> NDArray[np.int32]:
        return self.routes.ids

    @property
    def weights(self) -> NDArray[np.floating]:
        return self.routes.weights

    @property
    def kernels(self) -> Kernels:
        return self.backend.kernels_for(self.is_decoding)

    @property
    def grid(self) -> Grid | None:
        """That a back end which `rounds_experts` is to round them to."""
        return self.changes.grid if self.changes else None

    @property
    def options(self) -> tuple[int, str, bool, bool, str, str]:
        """The fields after `backend`, as JSON can hold them."""
        return (
            self.rows,
            self.dtype,
            self.is_decoding,
            self.with_norms,
            self.changes.key if self.changes else "",
            self.step,
        )

    @staticmethod
    def with_options(routes: Routes, backend: Backend, options: list[Any]) -> "ExpertWork":
        rows, dtype, is_decoding, with_norms, key, step = options
        changes = ExpertChanges.known_by(key) if key else None
        return ExpertWork(routes, backend, rows, dtype, is_decoding, with_norms, changes, step)

    def widths(self, config: Config) -> tuple[int, int]:
        """Of a row of its input, and of its result."""
        given = config.moe.inner_size if self.step == DOWN else config.expert_width
        result = config.expert_width if self.step in (WHOLE, DOWN) else config.moe.inner_size
        return (given + result, given) if self.is_reverse else (given, result)

    def by_choice(self, is_live: NDArray[np.bool_], step: str) -> "ExpertWork":
        """With a row for each choice, and a weight of 1."""
        routes = Routes(self.ids.reshape(-1, 1), is_live.reshape(-1, 1).astype(self.weights.dtype))
        return self._replace(routes=routes, rows=self.rows * self.ids.shape[1], step=step, on_device=None)

    def rerouted(self, ids: NDArray[np.int32], weights: NDArray[np.floating]) -> "ExpertWork":
        return self._replace(routes=Routes(ids, weights), on_device=None)


class Sum(NamedTuple):
    total: Float[Array, "rows latent"]
    norms: NDArray[np.float32] | None  # [tokens, k], of each term, if they are wanted


class ExpertBatch(Protocol):
    """Brings each expert the rows that chose it, from several groups. A group is known by its place among them."""

    any_order: bool  # if not, the experts must come in ascending order

    def put_input(self, place: int, z: Float[Array, "rows latent"]) -> None:
        """Each group's in turn, before any expert is applied."""

    def apply(self, arrived: dict[int, Any]) -> Any:
        """Apply packed experts, given by number. Returns what must be ready before their buffers are reused."""

    def get_sum(self, place: int) -> Sum:
        """Once every expert has been applied."""
