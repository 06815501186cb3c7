"""The arrays whose gradients a reverse pass adds up. They are known by their identity, wherever a stage has them."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from jaxtyping import Array
from numpy.typing import NDArray

from kimi_k3.offload.machine.compiled import compiled
from kimi_k3.offload.machine.hosts import Hosts

Places = tuple[tuple[int, ...], ...]  # for each array, where it stands among a tree's leaves


class Learned:
    def __init__(self, arrays: Iterable[Any] = ()) -> None:
        self._arrays = {id(array): array for array in arrays}  # which are held, so that no other takes an identity
        self._sums: dict[int, Array] = {}
        self._of_experts: dict[int, NDArray[Any]] = {}  # of which each process and device has only some

    def __contains__(self, array: Any) -> bool:
        return id(array) in self._arrays

    @property
    def sums(self) -> list[Array]:
        """To wait for."""
        return list(self._sums.values())

    def has_any(self, tree: Any) -> bool:
        return any(leaf in self for leaf in jax.tree.leaves(tree))

    def watch(self, tree: Any) -> None:
        """Add the tree's floats, until they are popped."""
        self._arrays |= {id(leaf): leaf for leaf in jax.tree.leaves(tree) if jnp.issubdtype(leaf.dtype, jnp.floating)}

    def gradient(self, array: Any) -> Array | None:
        """So far. None if no stage has had the array."""
        return self._sums.get(id(array))

    def pop(self, tree: Any) -> Any:
        """The gradient of each of its arrays, or None."""

        def pop_one(array: Any) -> Array | None:
            self._arrays.pop(id(array), None)
            return self._sums.pop(id(array), None)

        return jax.tree.map(pop_one, tree)

    def for_experts(self) -> "Learned":
        """For the same arrays, with sums of its own, which `take_in` then takes."""
        other = Learned()
        other._arrays = self._arrays
        return other

    def take_in(self, for_experts: "Learned") -> None:
        while for_experts._sums:
            key, total = for_experts._sums.popitem()
            self._of_experts[key] = self._of_experts.get(key, 0) + np.asarray(total)

    def totals(self, arrays: list[Array], hosts: Hosts) -> list[Array]:
        """Their gradients. Every process has the whole of each, but for what comes through routed experts."""
        own = {
            str(n): np.asarray(self._of_experts[id(one)]) for n, one in enumerate(arrays) if id(one) in self._of_experts
        }
        parts = (
            list(map(safetensors.numpy.load, hosts.exchange(safetensors.numpy.save(own)))) if hosts.count > 1 else [own]
        )
        firsts = (jnp.zeros_like(array) if id(array) not in self._sums else self._sums[id(array)] for array in arrays)
        return [
            sum((jnp.asarray(part[str(n)]) for part in parts if str(n) in part), first)
            for n, first in enumerate(firsts)
        ]

    def run(self, tree: Any, program: Callable[[Places, list[Array]], tuple[Any, list[Array]]]) -> Any:
        """`program` is told where the tree has learned arrays. It adds their gradients to their sums, and returns those
        after its result.
        """
        found: dict[int, list[int]] = {}
        for place, leaf in enumerate(jax.tree.leaves(tree) if self._arrays else ()):
            if leaf in self:
                found.setdefault(id(leaf), []).append(place)
        if new := [key for key in found if key not in self._sums]:
            self._sums.update(zip(new, _zeros_like([self._arrays[key] for key in new]), strict=True))
        result, sums = program(tuple(map(tuple, found.values())), [self._sums.pop(key) for key in found])
        self._sums.update(zip(found, sums, strict=True))
        return result


def at_places(tree: Any, places: Places) -> list[Array]:
    leaves = jax.tree.leaves(tree)
    return [leaves[first] for first, *_ in places]


def with_arrays(tree: Any, places: Places, arrays: list[Array]) -> Any:
    """The tree with others in the place of its learned arrays, so that a program can differentiate by them."""
    leaves, structure = jax.tree.flatten(tree)
    for of_array, array in zip(places, arrays, strict=True):
        for place in of_array:
            leaves[place] = array
    return jax.tree.unflatten(structure, leaves)


def added(sums: Iterable[Array], gradients: list[Array]) -> list[Array]:
    return [total + gradient for total, gradient in zip(sums, gradients, strict=True)]


@compiled()
def _zeros_like(arrays: list[Array]) -> list[Array]:
    return list(map(jnp.zeros_like, arrays))
