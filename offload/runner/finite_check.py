"""Noticing a NaN or an infinity in a pass, the layer where it appeared, and the sequence that it belongs to."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from kimi_k3.errors import ComputedWrongly
from kimi_k3.offload.disk.buffers import integers
from kimi_k3.offload.runner.groups import Group, Members
from kimi_k3.stages import stage


class SoFar(NamedTuple):
    first: Int[Array, "rows"]  # for each row, the first layer with a non-finite value, or -1
    layer: Int[Array, ""]  # the one to be checked


@stage()
def first_non_finite(
    so_far: SoFar, values: Float[Array, "rows size"], scores: tuple[Array, Array] | None = None
) -> Int[Array, "rows"]:
    """`scores` are the router's logits and bias, since a NaN among them may not reach the stream."""
    sound = jnp.isfinite(values).all(axis=-1)
    if scores is not None:
        sound &= ~jnp.isnan(scores[0] + scores[1]).any(axis=-1)
    return jnp.where(sound | (so_far.first >= 0), so_far.first, so_far.layer)


class FiniteCheck:
    def __init__(self, layers: int, deferred: bool, fetch: Callable[[list[Any]], list[Any]]) -> None:
        """A check waits for the device. If `deferred`, the findings stay there until `settle` is called."""
        self._layers = layers
        self.deferred = deferred
        self._fetch = fetch
        self._found: dict[Group, Array] = {}
        self._required: list[tuple[Members, Array, str]] = []

    def require(self, members: Members, is_sound: Bool[Array, "rows"], complaint: str) -> None:
        """Of what a user's function gave for these members."""
        self._required.append((members, is_sound, complaint))

    def so_far(self, layer: int, group: Group) -> SoFar:
        """For `first_non_finite`, whose result is then given to `note`. The head is the layer after the last."""
        first = self._found[group] if group in self._found else integers((-1,) * group.rows)
        return SoFar(first, integers(layer))

    def note(self, group: Group, first: Int[Array, "rows"]) -> None:
        self._found[group] = first

    def end_block(self) -> None:
        """Unless it is deferred, this waits for the device, so a lease may end."""
        if not self.deferred:
            self.settle()

    def settle(self) -> None:
        """Wait for the checks so far, and fail the sequences that did not pass. A user's function is blamed first."""
        self._settle_required()
        noted, self._found = self._found, {}
        for group, first in zip(noted, self._fetch(list(noted.values())), strict=True):
            for member in group.live() if first.max() >= 0 else ():
                layers = first[member.tokens]
                if layers.max() >= 0 and not member.chunk.sequence.dropped:
                    layer = layers[layers >= 0].min()
                    place = f"layer {layer}" if layer < self._layers else "the final norm or lm_head"
                    message = f"A non-finite value (NaN or infinity) appeared in {place}."
                    member.chunk.sequence.fail(ComputedWrongly(f"{message} Its weights are probably damaged."))

    def _settle_required(self) -> None:
        required, self._required = self._required, []
        fetched = self._fetch([flags for _, flags, _ in required]) if required else []
        for (members, _, complaint), is_sound in zip(required, fetched, strict=True):
            for member in () if is_sound.all() else members:
                if not (is_sound[member.tokens].all() or member.chunk.sequence.dropped):
                    member.chunk.sequence.fail(ComputedWrongly(complaint))
