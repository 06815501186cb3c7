"""What the routed experts are told of a group of rows, and what they give back."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float
from numpy.typing import NDArray


class Route(NamedTuple):
    ids: NDArray[np.int32]  # [tokens, k]
    weights: NDArray[np.floating]  # likewise; an expert with a weight of 0 is not applied
    rows: int  # with the padding
    dtype: str
    kernels: str
    is_decoding: bool
    with_norms: bool  # whether the norm of each expert's weighted output is wanted
    simulated: str = ""  # the format that the experts are rounded to
    on_device: tuple[Array, Array] | None = None  # the ids and weights with their padding, if they are there already
    places: int | None = None  # of those, only so many of each row count

    @property
    def kind(self) -> tuple[Any, ...]:
        return self.rows, self.dtype, self.kernels, self.is_decoding, self.with_norms, self.simulated

    def padded_weights(self) -> NDArray[np.floating]:
        return np.pad(self.weights, ((0, self.rows - len(self.weights)), (0, 0)))


class Sum(NamedTuple):
    total: Float[Array, "rows latent"]
    norms: NDArray[np.float32] | None  # [tokens, k], of each term, if they are wanted


def sorted_choices(routes: list[Route], experts: int) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The choices that have a weight, sorted by expert; and how many each expert has.

    A choice is given by its place in the routes, laid end to end.
    """
    ids = np.concatenate([route.ids.ravel() for route in routes]).astype(np.min_scalar_type(experts))
    live = np.flatnonzero(np.concatenate([route.weights.ravel() for route in routes]))
    return live[np.argsort(ids[live], kind="stable")], np.bincount(ids[live], minlength=experts)
