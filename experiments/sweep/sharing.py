"""Arms that are the same up to a layer share the work up to there.

One of them runs. At the first layer where another differs, that one joins the pass with a copy of the activations.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence

from kimi_k3.config import Config
from kimi_k3.experiments.sweep.arms import Arm
from kimi_k3.experiments.sweep.streams import saved_sites
from kimi_k3.offload.runner.batch import Chunk
from kimi_k3.offload.runner.captures import Captures
from kimi_k3.offload.runner.loop import Pass
from kimi_k3.traced import digest_of_all

Course = Sequence[Hashable]  # what an arm does in each layer
Owners = list[dict[int, int]]  # for each layer and then the head: the arm that does each arm's work


def course_of(arm: Arm, config: Config) -> Course:
    spec, course = arm.spec, list[Hashable]()
    for layer in range(config.layers):
        edits = [own[layer] for own in spec.edits.by_rows.values() if layer in own]
        weights = spec.changes.key_in(config, layer)
        changes = layer in config.moe_layers and spec.policy_in(layer), bool(edits) and digest_of_all(edits)
        arithmetic = spec.numerics, spec.backend, arm.decoding
        course.append((arithmetic, arm.replays and arm.name, weights, changes, spec.index_k.in_layer(layer)))
    return course


def find_owners(courses: Mapping[int, Course]) -> Owners:
    """The first of the arms that have been alike so far does their work. Each has its own head."""
    owners, before = [], dict.fromkeys(courses, 0)
    for steps in zip(*courses.values(), strict=True):
        firsts: dict[Hashable, int] = {}
        before = {arm: firsts.setdefault((before[arm], step), arm) for arm, step in zip(courses, steps, strict=True)}
        owners.append(before)
    return [*owners, {arm: arm for arm in courses}]


def layers_run(owners: Owners) -> dict[int, list[int]]:
    """The layers that each arm computes itself."""
    return {arm: [layer for layer, own in enumerate(owners[:-1]) if own[arm] == arm] for arm in owners[0]}


class Sharing:
    def __init__(self, owners: Owners, chunks: Mapping[Chunk, tuple[int, Hashable]]) -> None:
        """`chunks` has each one's arm, and a name for its tokens that is the same under every arm.

        They must capture `streams.saved_sites`.
        """
        self._owners, self._chunks = owners, chunks
        self._named = {name: chunk for chunk, name in chunks.items()}

    def running(self, layer: int) -> list[Chunk]:
        return [chunk for chunk in self._chunks if self.runs(chunk, layer)]

    def runs(self, chunk: Chunk, layer: int) -> bool:
        arm, _ = self._chunks[chunk]
        return self._owners[layer][arm] == arm

    def layers(self, run: Pass) -> Iterator[tuple[int, dict[Chunk, Captures]]]:
        """As `Pass.layers`, with the captures of every chunk in their order, whichever computed them."""
        for layer, captured in run.layers():
            owners = self._owners[layer]
            every = {chunk: captured[self._named[owners[arm], name]] for chunk, (arm, name) in self._chunks.items()}
            yield layer, every
            if new := [chunk for chunk in self.running(layer + 1) if chunk not in captured]:
                run.join(new, layer + 1, lambda chunk, of=every: {s: of[chunk][s] for s in saved_sites(chunk.capture)})  # type: ignore[misc]
