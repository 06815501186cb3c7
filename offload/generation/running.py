"""A request in the running batch: its state, its chunks for each pass, and what it makes of their logits."""

import itertools
import weakref
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kimi_k3.edits import length_marks
from kimi_k3.errors import K3Error
from kimi_k3.images import PlacedImage
from kimi_k3.mixers import State
from kimi_k3.offload.generation.drafts import MAX_DRAFT_TOKENS, Draft
from kimi_k3.offload.generation.logits import Logits, Row
from kimi_k3.offload.generation.prefix_cache import (
    Prefix,
    PrefixCache,
    Snapshots,
    Span,
    first_tokens,
    snapshot_on_host,
)
from kimi_k3.offload.generation.recorders import Recorder
from kimi_k3.offload.generation.request import Request
from kimi_k3.offload.generation.rollback import Rollback
from kimi_k3.offload.memory import footprint
from kimi_k3.offload.runner.batch import Chunk, Sequence, cut, edges
from kimi_k3.offload.runner.groups import kind_of
from kimi_k3.offload.runner.host_states import HostState
from kimi_k3.offload.runner.runner import Runner
from kimi_k3.offload.runner.states import ScratchStates, SequenceState, StateStore, empty_state, outline_of_state
from kimi_k3.sites import Lengths
from kimi_k3.traced import digest_of


class Piece(NamedTuple):
    """Tokens that take the memory of one prompt chunk: such a chunk, or some tokens that are decoded again."""

    start: int
    stop: int
    rows: int  # of each of its chunks


class RunningRequest(Sequence):
    """Making one takes no memory, so that it can be planned for. `begin` makes its state."""

    state: SequenceState
    store: StateStore  # for the next pass: `state`, perhaps in a wrapper

    def __init__(self, request: Request, runner: Runner, prefixes: PrefixCache) -> None:
        super().__init__(request.spec, lengths=Lengths(len(request.prompt.ids), request.most_positions))
        self.request, self._runner, self._prefixes = request, runner, prefixes
        self.recorder = request.recorder or Recorder()
        self.begun, self.capacity = False, 0
        self.draft: Draft | None = None
        self.failure: K3Error | None = None
        self.image_vectors: dict[int, NDArray[np.float32]] = {}
        self._drafted: list[int] = []
        self._reached = 0  # the end of a pass, at which it cached a prefix only in case it is cancelled

        key = self._key()
        found = prefixes.find(key, request.spec, request.layout) if request.reuse and not request.recorder else None
        self._found, self._parent = found, found and weakref.ref(found)
        self.position = len(found.key) if found else request.opening.length if request.opening else 0
        # Landmarks cut a prompt even when nothing is cached there, so that the bits do not depend on the cache's room.
        cached = len(found.key) if found else 0
        stops = sorted(at for at in {*request.prompt.landmarks, len(request.prompt.ids)} if at > cached)
        new = (*(Span(at, False) for at in stops), Span(len(request.prompt.ids) + request.max_tokens, True))
        self._layout = request.layout or (found.layout if found else ()) + new
        self.pending = self._pieces()  # to be computed before its next token can be drawn
        self.marks = self._choose_marks(key) if request.reuse else []
        self.kind = kind_of(request.spec)
        # Such a request needs no state, which in K3 takes as much memory as the activations of a thousand tokens.
        self._is_one_chunk = request.max_tokens <= 1 and len(self.pending) == 1 and not (request.reuse or request.opens)
        self._make_headroom()

    @property
    def dropped(self) -> bool:
        return bool(self.failure) or self.request.cancelled.is_set()

    @property
    def is_ready(self) -> bool:
        """Whether any opening that it waits for has been computed."""
        return not self.request.opening or bool(self.request.opening.prefix)

    @property
    def host_state(self) -> HostState | None:
        """Its state, if it has one that waits in host memory."""
        state = vars(self).get("state")
        return state if isinstance(state, HostState) else None

    @property
    def parent(self) -> Prefix | None:
        """The cached prefix that it went on from, or the last that it added, unless that has been evicted."""
        return self._parent() if self._parent else None

    def fail(self, error: K3Error) -> None:
        self.failure = error

    @property
    def images(self) -> list[PlacedImage]:
        """The images that it has yet to read."""
        return [placed for placed in self.request.prompt.images if placed.stop > self.position]

    def begin(self, in_host: bool) -> None:
        """A prefix is restored layer by layer: if it was evicted to make room, its memory is freed along the way."""
        config, found = self._runner.weights.index.shortened, self._found
        if opening := self.request.opening:
            found = opening.prefix
            self.request.follow(None)
        self.request.layout, self.begun = self._layout, True
        self._logits: dict[int, Logits] = {}  # for its last token, and then for each draft token
        if self._is_one_chunk:
            self.store = ScratchStates(config, {self: self.request.length})
            return
        forms = [(config, layer, self.capacity, self.spec.dtype) for layer in range(config.layers)]
        of_policy = [first] * len(config.moe_layers) if (first := self.spec.first_state) else []
        if found is None:
            self._hold(itertools.chain((empty_state(*form) for form in forms), of_policy), in_host)
            return
        layers, self._logits = list(found.layers), {} if found.logits is None else {0: found.logits}
        self._found = found = None
        outlines = itertools.chain((outline_of_state(*form) for form in forms), of_policy)
        self._hold((outline.restored(layers.pop(0)) for outline in outlines), in_host)

    def must_move(self, in_host: bool) -> bool:
        return self.begun and not self._is_one_chunk and in_host != bool(self.host_state)

    def move(self) -> None:
        """Its state goes from the GPU to host memory, or back."""
        if state := self.host_state:
            self.store = self.state = state.on_device()
        else:
            self._hold((state.grown(self.capacity) for state in self.state.layers), in_host=True)

    def pending_chunks(self, pieces: int, marks: list[int]) -> list[Chunk]:
        """Of so many of the pending pieces. The state at those `marks` that they reach goes to the prefix cache."""
        tokens, taken = np.array(self.request.tokens, np.int32), self.pending[:pieces]
        chunks = [chunk for start, stop, rows in taken for chunk in self._cut(tokens[start:stop], start, rows)]
        if self._is_one_chunk:
            return [replace(chunks[0], is_last=True)]
        self.store = Snapshots(self.state, [at for at in marks if at <= taken[-1].stop])
        return [replace(chunk, is_marked=True) if chunk.stop in marks else chunk for chunk in chunks]

    def decoding_chunks(self, most: int, cost: Callable[[int], float], most_drafted: int) -> list[Chunk]:
        """The latest token, and up to `most` draft tokens after it. Each is a chunk of one row, as without drafts."""
        request = self.request
        most = min(most, request.max_tokens - len(request.token_ids) - 1)
        self._drafted = request.expected(most, self._runner.config.vocabulary)
        if self.draft and not self._drafted:
            self._drafted = self.draft.propose(request.tokens, min(most, most_drafted), cost)
        self.state.grow(self.capacity)
        self.store = Rollback(self.state, self.position + 1, self.spec.backend) if self._drafted else self.state
        return self._cut(np.array([request.token_ids[-1], *self._drafted], np.int32), self.position, 1)

    def add_logits(self, chunk: Chunk, row: Row) -> None:
        """Of the chunk's last token."""
        if (place := chunk.stop - self.request.length) >= 0:
            self._logits[place] = row
            self.request.sampling.expect(row, chunk.stop)

    def after_pass(self, position: int) -> None:
        self.position, self.pending = position, [piece for piece in self.pending if piece.stop > position]
        self.image_vectors = {placed.start: self.image_vectors[placed.start] for placed in self.images}
        if isinstance(self.store, Snapshots):
            for at, snapshots in self.store.taken.items():
                earlier = self.parent
                self.keep(at, snapshots)
                if earlier and len(earlier.key) == self._reached:
                    self._prefixes.discard(earlier)
                self._reached = 0 if at in self.marks else at
            self.store = self.state

    def advance(self) -> str | None:
        """Draw a token, and one more for each draft token that was right. Returns the reason to finish, if any."""
        request, traffic = self.request, self._runner.traffic
        if not request.needs_head:
            return "length"
        for accepted, drafted in enumerate([*self._drafted, None]):
            reason = request.choose(self._logits[accepted], self._runner.settings)
            if reason or request.token_ids[-1] != drafted:
                break
        if self.draft:
            self.draft.learn(request.token_ids[-accepted - 1 :])
        traffic.draft_tokens += len(self._drafted)
        traffic.accepted_tokens += accepted
        if isinstance(self.store, Rollback) and (rejected := len(self._drafted) - accepted):
            self.position -= rejected
            self.store.rewind(self.position)
        if not self._is_one_chunk:
            self.store = self.state
        self._logits, self._drafted = {0: self._logits[accepted]}, []
        self._make_headroom()
        return reason

    def keep(self, length: int, snapshots: dict[int, Any] | None = None) -> None:
        """Add a prefix to the cache."""
        parent = self.parent
        if not (parent and len(parent.key) == length and parent.logits is not None):
            self._prefixes.add(prefix := self.as_prefix(length, snapshots))
            self._parent = weakref.ref(prefix)

    def as_prefix(self, length: int, snapshots: dict[int, Any] | None = None) -> Prefix:
        """Without `snapshots` it is the whole state, which is let go of layer by layer."""
        parent = self.parent
        layers = []
        for layer, state in enumerate(self.state.layers):
            snapshot = snapshots[layer] if snapshots else snapshot_on_host(state)
            layers.append(state.stored(length, snapshot, parent.layers[layer] if parent else ()))
            if not snapshots:
                self.state.layers[layer] = None
        logits = np.array(self._logits[0]) if length == self.position and not self.pending else None
        return Prefix(self._key()[:length], self.spec, first_tokens(self._layout, length), layers, logits)

    def _hold(self, layers: Iterable[State], in_host: bool) -> None:
        if in_host:
            assert self._runner.ferry
            self.store = self.state = HostState(self._runner.ferry, self.capacity, self.spec.dtype, layers)
        else:
            self.store = self.state = SequenceState(list(layers))

    def _key(self) -> NDArray[np.int64]:
        """For the prefix cache. From where an edit counts from the prompt's end, a state serves no other length."""
        assert self.lengths
        key = self.request.prompt.key(self.request.token_ids)
        for position, mark in length_marks(self.spec.edits.given, self.lengths).items():
            if position < len(key):
                key[position] = -1 - int(digest_of(f"{key[position]} {mark}")[:14], 16)
        return key

    def _cut(self, ids: NDArray[np.int32], position: int, rows: int) -> list[Chunk]:
        logits_from = 0 if self.recorder.wants_all_logits else self.request.length - int(self.request.needs_head)
        return list(map(self.recorder.ask, cut(self, ids, position, rows, logits_from, images=self.image_vectors)))

    def _pieces(self) -> list[Piece]:
        """The prompt; and if the request has started again, the tokens that it had generated."""
        config, rows, top_k = self._runner.config, self._runner.settings.chunk_rows, self.spec.top_k
        token_bytes = footprint.token_bytes(config, top_k) + footprint.CHUNK_OVERHEAD_BYTES
        decoded_rows = max(1, rows * footprint.row_bytes(config, top_k) // token_bytes)
        pieces, start = list[Piece](), self.position
        for stop, decoded in first_tokens(self._layout, self.request.length):
            cuts = edges(start, stop, decoded_rows if decoded else rows)
            pieces += (Piece(*ends, 1 if decoded else rows) for ends in itertools.pairwise(cuts))
            start = max(start, stop)
        return pieces

    def _choose_marks(self, key: NDArray[np.int64]) -> list[int]:
        """Where to cache the state. For plain text: at its end, and at a chunk's edge in case the end changes."""
        rows, prompt = self._runner.settings.chunk_rows, self.request.prompt
        marks = {*(prompt.landmarks or (len(prompt.ids), (len(prompt.ids) - 1) // rows * rows))}
        marks.add(self._prefixes.shared_length(key, self.spec) // rows * rows)
        return [piece.stop for piece in self.pending if piece.stop in marks]

    def _make_headroom(self) -> None:
        request = self.request
        if not self._is_one_chunk and self.capacity < min(request.most_positions, request.length + MAX_DRAFT_TOKENS):
            self.capacity = footprint.capacity_for(min(request.most_positions, request.length + request.headroom))
