"""A request in the running batch: its state, its chunks for each pass, and what it makes of their logits."""

import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float
from numpy.typing import NDArray

from kimi_k3.mla import MLAState
from kimi_k3.offload.generation.drafts import MAX_DRAFT_TOKENS, Draft
from kimi_k3.offload.generation.logprobs import Scorer
from kimi_k3.offload.generation.prefix_cache import Prefix, PrefixCache, keep_entries, restore
from kimi_k3.offload.generation.prompts import PlacedImage
from kimi_k3.offload.generation.request import Request
from kimi_k3.offload.generation.rollback import Tape
from kimi_k3.offload.runner.batch import Chunk, Feed, Sequence, capacity_for, cut, edges
from kimi_k3.offload.runner.scheduler import Scheduler
from kimi_k3.offload.runner.spec import NUMERICS
from kimi_k3.router import TopK

HEADROOM = 256  # positions; a cache grows as it fills, since most replies end long before their limit


class Flight:
    """Making one takes no memory, so that it can be planned for. `begin` makes its state."""

    sequence: Sequence

    def __init__(self, request: Request, scheduler: Scheduler, prefixes: PrefixCache) -> None:
        self.request, self._scheduler, self._prefixes = request, scheduler, prefixes
        self.known = request.length  # tokens that are read as a prompt: after a restart, the generated ones too
        self.begun = False
        self.draft: Draft | None = None
        resumes = request.reuse and not (request.scores_prompt or request.traced)
        key = request.prompt.key(request.token_ids)
        found = prefixes.find(key, request.variant) if resumes else None
        self.resumed_at = 0 if found is None else len(found.key)
        self._found, self._parent = found, found and weakref.ref(found)
        self.marks = self._choose_marks(key) if request.reuse else []
        self._vectors: dict[int, NDArray[np.float32]] = {}
        self._scorers: dict[Chunk, Scorer] = {}
        self._guesses: list[int] = []
        self.capacity = 0
        self.make_headroom()

    @property
    def position(self) -> int:
        return self.sequence.length if self.begun else self.resumed_at

    @property
    def prompt_edges(self) -> list[int]:
        """Of the chunks that are left. Landmarks cut a prompt even where nothing is kept, for the same bits."""
        if self.position >= self.known:
            return [self.position]
        return edges(self.position, self.known, self._scheduler.settings.chunk_rows, self.request.prompt.landmarks)

    @property
    def images(self) -> list[PlacedImage]:
        """Those that are yet to be read."""
        return [placed for placed in self.request.prompt.images if placed.stop > self.position]

    @property
    def unseen(self) -> list[PlacedImage]:
        return [placed for placed in self.images if placed.start not in self._vectors]

    def make_headroom(self) -> None:
        request = self.request
        last = len(request.prompt.ids) + max(0, request.max_tokens - 1)
        if self.capacity < min(last, request.length + MAX_DRAFT_TOKENS):
            self.capacity = capacity_for(min(last, request.length + HEADROOM))

    def begin(self) -> None:
        """Layer by layer, so that a prefix that has been evicted for this gives back its memory meanwhile."""
        request, scheduler, found = self.request, self._scheduler, self._found
        self._logits = np.empty((1, scheduler.config.vocabulary), np.float32)
        capacity, policy = self.capacity if found is None else None, request.policy or TopK(request.variant.top_k)
        self.sequence = scheduler.new_sequence(capacity, NUMERICS[request.variant.numerics], policy, request.traced)
        self.sequence.isolated, self.sequence.cancelled, self.begun = True, request.cancelled, True
        if found is not None:
            layers, self._logits[0] = list(found.layers), 0 if found.logits is None else found.logits
            self._found = found = None
            with jax.default_device(scheduler.settings.device):
                self.sequence.state = [restore(layers.pop(0), self.capacity) for _ in self.sequence.state]
            self.sequence.length = self.resumed_at

    def show(self, vectors: dict[str, NDArray[np.float32]]) -> None:
        self._vectors |= {placed.start: placed.among(vectors) for placed in self.unseen}

    def prompt_chunks(self, stop: int, marks: list[int]) -> list[Chunk]:
        tokens, start = np.array(self.request.tokens, np.int32), self.position
        logits = None if self.request.scores_prompt else self._logits[: stop == self.known]
        self._feed = Feed(self.sequence, tokens[start:stop], logits, False, self._vectors, {at: {} for at in marks})
        chunks = list(cut(self._feed, self._scheduler.settings.chunk_rows, self.request.prompt.landmarks))
        if logits is None:
            count = self.request.logprobs or 0
            self._scorers = {chunk: Scorer(tokens[chunk.position + 1 : chunk.stop + 1], count) for chunk in chunks}
        return chunks

    def decoding_chunks(self, most: int, cost: Callable[[int], float], most_drafted: int) -> list[Chunk]:
        """The latest token, and up to `most` guesses at the next. Each has a chunk of one row, as it would alone."""
        request, position = self.request, self.position
        most = min(most, request.max_tokens - len(request.token_ids) - 1)
        guesses = [token for token in request.reader.expected() if token not in request.stop_ids][:most]
        self._guesses = guesses or (
            self.draft.propose(request.tokens, min(most, most_drafted), cost) if self.draft else []
        )
        if self.capacity > self._allocated():
            self._scheduler.grow(self.sequence, self.capacity)
        self.sequence.tape = Tape(position + 1) if self._guesses else None
        ids = np.array([request.token_ids[-1], *self._guesses], np.int32)
        self._logits = np.empty((len(ids), self._logits.shape[1]), np.float32)
        self._feed = Feed(self.sequence, ids, self._logits, decoding=True)
        return list(cut(self._feed, 1))

    def score(self, chunk: Chunk, first_token: int, logits: Float[Array, "rows tokens"]) -> None:
        if chunk in self._scorers:
            self._scorers[chunk].add(first_token, values := np.asarray(logits))
            self._logits[0, first_token : first_token + values.shape[1]] = values[chunk.count - 1]

    def after_pass(self) -> None:
        for scorer in self._scorers.values():
            self.request.prompt_scores += scorer.results()
        for at, states in sorted(self._feed.kept.items()):
            self.keep(at, states.__getitem__)
        self._vectors = {placed.start: self._vectors[placed.start] for placed in self.images}
        self._scorers = {}
        del self._feed

    def advance(self) -> str | None:
        """Take a token, and one more for each guess that was right. Returns the reason to finish, if there is one."""
        request, scheduler, traffic = self.request, self._scheduler, self._scheduler.traffic
        start = self.position - len(self._guesses)
        for row, guess in enumerate([*self._guesses, None]):
            reason = request.choose(self._logits[row], scheduler.settings.device)
            if reason or request.token_ids[-1] != guess:
                break
        if self.draft:
            self.draft.learn(request.token_ids[-row - 1 :])
        traffic.draft_tokens += len(self._guesses)
        traffic.accepted_tokens += row
        scheduler.rewind(self.sequence, start + row)
        self._logits, self._guesses = self._logits[row : row + 1], []
        self.make_headroom()
        return reason

    def keep(self, length: int, kda_state: Callable[[int], Any] | None = None) -> None:
        """Leave a prefix. Without `kda_state` it is the whole state, which is then let go of layer by layer."""
        parent, state, layers = self._parent and self._parent(), self.sequence.state, []
        if parent and len(parent.key) == length and parent.logits is not None:
            return
        for layer, own in enumerate(state):
            if isinstance(own, MLAState):
                layers.append(keep_entries(own, length, parent.layers[layer] if parent else ()))
            else:
                layers.append(kda_state(layer) if kda_state else jax.tree.map(np.array, own))
            state[layer] = own if kda_state else None
        logits = self._logits[0].copy() if length == self.position >= self.known else None
        key = self.request.prompt.key(self.request.token_ids)[:length]
        self._prefixes.add(prefix := Prefix(key, self.request.variant, layers, logits))
        self._parent = weakref.ref(prefix)

    def _allocated(self) -> int:
        return next((len(state.cache) for state in self.sequence.state if isinstance(state, MLAState)), self.capacity)

    def _choose_marks(self, key: NDArray[np.int64]) -> list[int]:
        """Where to keep state. For plain text: its end, and a chunk's edge in case its last token will change."""
        rows, landmarks = self._scheduler.settings.chunk_rows, self.request.prompt.landmarks
        shared = self._prefixes.shared_length(key, self.request.variant)
        marks = {*(landmarks or (self.known, (self.known - 1) // rows * rows)), shared // rows * rows}
        return sorted(at for at in marks if at > self.resumed_at)
