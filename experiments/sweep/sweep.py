"""Every document under every arm, teacher-forced, with one read of the weights for each wave.

With several devices, each has documents of its own.
"""

from collections import ChainMap
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import chain, count, islice
from typing import Any, NamedTuple

from absl import logging

from kimi_k3.errors import K3Error
from kimi_k3.experiments.corpus.documents import Document
from kimi_k3.experiments.sweep import streams
from kimi_k3.experiments.sweep.arms import Arm
from kimi_k3.experiments.sweep.collector import Collector, Place, Tables
from kimi_k3.experiments.sweep.sharing import Owners, Sharing, course_of, find_owners
from kimi_k3.experiments.sweep.waves import SweepWave, Waves
from kimi_k3.offload.api.runtime import Runtime
from kimi_k3.offload.checkpoint.index import WeightIndex
from kimi_k3.offload.checkpoint.reach import require_edits_within, require_site
from kimi_k3.offload.machine.packing import chunk_lengths
from kimi_k3.offload.runner import batch
from kimi_k3.offload.runner.captures import Captures
from kimi_k3.offload.runner.states import ScratchStates
from kimi_k3.sites import Lengths
from kimi_k3.symbolic.inputs import Inputs

# Given a layer, its tables, and the captures of the chunks that go on from it.
AfterLayer = Callable[[int, Tables, dict[batch.Chunk, Captures]], None]


class _Bundle(NamedTuple):
    number: int
    begins_group: bool  # whether this chunk does


class Sweep:
    """Making one plans its memory, and so refuses what cannot fit. The first arm is the baseline."""

    def __init__(
        self, runtime: Runtime, documents: list[Document], arms: list[Arm], collectors: list[Collector]
    ) -> None:
        runner = runtime.runner
        self.runner, self.documents, self.arms, self.collectors = runner, documents, arms, collectors
        _require_suited_arms(runtime.index, arms, documents)
        _warn_of_idle_index_k(runtime.index, arms, documents)
        sites = frozenset[str]().union(*(collector.sites for collector in collectors))
        _require_within(runtime.index, arms, collectors, len(documents[0].ids))
        self._sites = sites.union(streams.saved_sites(sites))
        self._rows, self._parallel = runner.settings.chunk_rows, runner.settings.parallel
        self._courses = [course_of(arm, runner.config) for arm in arms]
        self.waves = Waves(runtime.index, runtime.machine, runtime.standing, documents, arms, collectors)

    @property
    def last_layer(self) -> int | None:
        """None if it goes on through the head."""
        lasts = [own.last_layer for own in self.collectors]
        if None not in lasts:
            return max(last or 0 for last in lasts)
        index = self.runner.weights.index
        return None if index.has_head else index.layers - 1

    def owners(self, arms: Iterable[int]) -> Owners:
        return find_owners({arm: self._courses[arm] for arm in arms})

    def are_saved(self, wave: SweepWave, layer: int) -> list[bool]:
        """For each array that enters a layer, chunk by chunk: whether a save has it, or its arm shares another's."""
        owners = self.owners(wave.running)[layer]
        arrays = len(streams.nonempty_sites(self.runner.config, self._sites))
        places = self._places(wave, with_images=False).values()
        return [owners[place.arm] == place.arm for place in places for _ in range(arrays)]

    def run_wave(self, wave: SweepWave, after_layer: AfterLayer, layer: int = 0, saved: Iterable[Any] = ()) -> Tables:
        """Returns the tables of the logits. From a later `layer`, `saved` has the activations that enter it."""
        places = self._places(wave, with_images=not layer)
        in_order = sorted(places, key=lambda chunk: places[chunk].turn)
        names = {chunk: (places[chunk].arm, (places[chunk].document, chunk.position)) for chunk in in_order}
        sharing = Sharing(self.owners(wave.running), names)

        def saved_chunks(layer: int) -> list[batch.Chunk]:
            return [chunk for chunk in places if sharing.runs(chunk, layer)]

        states = ScratchStates(self.runner.config, {chunk.sequence: len(p.targets) for chunk, p in places.items()})
        resume = (layer, streams.Saved(iter(saved), saved_chunks(layer), self.runner.config).of) if layer else None
        with self.runner.run("Sweeping", sharing.running(layer), states, data_parallel=True, resume=resume) as run:
            for layer, captured in sharing.layers(run):
                placed = {place: captured[chunk] for chunk, place in places.items()}
                tables = dict(ChainMap(*(collector.tabulate_layer(layer, placed) for collector in self.collectors)))
                after_layer(layer, tables, {chunk: captured[chunk] for chunk in saved_chunks(layer + 1)})
                if layer == self.last_layer:
                    self.runner.weights.stop()
                    return {}
            for collector in self.collectors:
                collector.begin_logits(list(places.values()))
            for group, first_token, logits in run.logits_by_group():
                starts = {places[member.chunk]: member.start for member in group.wanting_logits()}
                for collector in self.collectors:
                    collector.add_logits(starts, first_token, logits)
        return dict(ChainMap(*(collector.tabulate_logits() for collector in self.collectors)))

    def _places(self, wave: SweepWave, with_images: bool) -> dict[batch.Chunk, Place]:
        """By document, position and arm. That is the order of a save, and the one in which collectors see a layer."""
        places, devices = {}, dict(zip(self._parallel.ranks, self._parallel.placements, strict=True))
        homes = {n: devices[home] for n, home in zip(wave.documents, wave.homes, strict=True) if home in devices}
        vectors = self.runner.encode_images([p for n in homes for p in self.documents[n].images if with_images])
        bundles = self._bundles(homes)
        for number, device in homes.items():
            document, chunks = self.documents[number], list[tuple[batch.Chunk, int]]()
            images, targets = {p.start: p.vectors(vectors) for p in document.images if with_images}, document.targets
            first = min(collector.first_logit(len(document.ids)) for collector in self.collectors)
            if not self.runner.weights.index.has_head:
                first = len(document.ids)
            for index in wave.running:
                arm = self.arms[index]
                sequence = batch.Sequence(arm.spec, device, _lengths(document))
                rows = 1 if arm.decoding else self._rows
                cut = batch.cut(sequence, document.ids, 0, rows, first, ends=True, capture=self._sites, images=images)
                chunks += ((chunk, index) for chunk in cut)
            for chunk, index in sorted(chunks, key=lambda item: item[0].position // self._rows):
                bundle = bundles[number, chunk.position // self._rows]
                if bundle.begins_group and not chunk.is_decoding:
                    chunk = replace(chunk, begins_group=True)
                if index == 0:
                    baseline = chunk
                chunk = replace(chunk, routes_from=baseline) if self.arms[index].replays else chunk
                turn = bundle.number, wave.running.index(index)
                places[chunk] = Place(chunk, number, index, targets, baseline, turn, is_repeat=index not in wave.arms)
        return places

    def _bundles(self, homes: dict[int, Any]) -> dict[tuple[int, int], _Bundle]:
        """For each document and each of its chunks. A bundle is the chunks that fill one group.

        It runs under each arm in turn. So arms of different kinds have full groups, and few states are alive at once.
        """
        packing, bundles, numbers = self.waves.machine.packing(), {}, count()
        for device in dict.fromkeys(homes.values()):
            documents = (number for number, home in homes.items() if home is device)
            cuts = {number: chunk_lengths(len(self.documents[number].ids), self._rows) for number in documents}
            chunks = ((number, place) for number, lengths in cuts.items() for place in range(len(lengths)))
            for (members, rows), bundle in zip(packing.fill(chain.from_iterable(cuts.values())), numbers, strict=False):
                is_large = 2 * rows > packing.sizes[-1]  # a small one may share its group with the next arm
                for place, chunk in enumerate(islice(chunks, members)):
                    bundles[chunk] = _Bundle(bundle, begins_group=is_large and place == 0)
        return bundles


def _lengths(document: Document) -> Lengths:
    """To an edit, a document is a prompt."""
    return Lengths(len(document.ids), len(document.ids))


def _require_within(index: WeightIndex, arms: list[Arm], collectors: list[Collector], length: int) -> None:
    """Refuse what needs more than the layers that are open. `length` is any document's."""
    for collector in collectors:
        if collector.last_layer is not None:
            index.require_layer("This study", collector.last_layer)
        elif collector.first_logit(length) < length:
            index.require_head("This study")
        for site, _, layer in (name.partition("@") for name in collector.sites):
            require_site(index, f"The capture of {site}", site, int(layer or 0))
    for arm in arms:
        require_edits_within(index, arm.spec.edits.given, arm.spec.weights)


def _warn_of_idle_index_k(index: WeightIndex, arms: list[Arm], documents: list[Document]) -> None:
    """Such an arm would read as if the choice of keys did not matter."""
    longest = max(len(document.ids) for document in documents)
    changed = [arm for arm in arms if arm.spec.index_k]
    if idle := [arm.name for arm in changed if not arm.spec.index_k.can_matter(index.config, index.layers, longest)]:
        logging.warning(
            "index_k changes nothing in %s: no layer that runs would drop a position of the longest document, which "
            "has %d tokens. Raise --seq_len, or lower index_k.",
            f"the arm {idle[0]}" + f" and {len(idle) - 1} more" * bool(idle[1:]),
            longest,
        )


def _require_suited_arms(index: WeightIndex, arms: list[Arm], documents: list[Document]) -> None:
    lengths = list(set(map(_lengths, documents)))
    inputs = Inputs([document.ids for document in documents])
    for arm in arms:
        try:
            arm.spec.require_suited(len(index.moe_layers), lengths)
            arm.spec.require_per_token(index.config, inputs)
        except K3Error as error:
            raise K3Error(f"The arm {arm.name!r} does not suit the documents. {error}") from error
