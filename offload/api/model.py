"""A loaded model: `generate`, `chat`, or ask for `logits`."""

import contextlib
import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import asdict
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

from kimi_k3.errors import K3Error
from kimi_k3.offload.api.results import Generation, Reply, message
from kimi_k3.offload.api.settings import Settings
from kimi_k3.offload.checkpoint.folder import Checkpoint
from kimi_k3.offload.checkpoint.index import WeightIndex
from kimi_k3.offload.checkpoint.int8 import Int8Copy, can_round
from kimi_k3.offload.disk.files import require_writable
from kimi_k3.offload.disk.saves import LIBRARY_BYTES
from kimi_k3.offload.generation import saved_state
from kimi_k3.offload.generation.conversation import Conversation, chat_stop_ids, check
from kimi_k3.offload.generation.engine import Engine
from kimi_k3.offload.generation.prompts import Images, Prompt, PromptLike, make_prompt, open_images
from kimi_k3.offload.generation.request import Request, Sampling
from kimi_k3.offload.installer.streaming import forecast
from kimi_k3.offload.machine.progress import TerminalProgress
from kimi_k3.offload.memory.plan import Plan
from kimi_k3.offload.paging.traffic import Stats
from kimi_k3.offload.runner.job import Job, Logits, score
from kimi_k3.offload.runner.scheduler import Scheduler
from kimi_k3.offload.runner.spec import BACKBONES, NUMERICS, Variant, require_choice
from kimi_k3.offload.runner.trace import recording
from kimi_k3.router import TopK
from kimi_k3.text.reply import Delta, plain_reader

MAX_TOKENS = 64
FORECAST_STEPS = 4096  # by then nearly every expert may have been fetched
CHAT_TEMPERATURE, CHAT_TOP_P = 1.0, 0.95  # as in Moonshot's reported results

OnText = Callable[[str], object]


class Model:
    """A checkpoint with its caches, made by `load`. No call affects the bits of another, unless it has `reuse`."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        index: WeightIndex,
        settings: Settings,
        numerics: str,
        backbone: str,
        top_k: int | None,
        progress: bool,
        make_engine: Callable[[Scheduler], Engine] = Engine,
    ) -> None:
        require_choice("backbone", backbone, BACKBONES)
        self.config, self.tokenizer = index.config, checkpoint.tokenizer
        self.checkpoint, self._backbone = checkpoint, backbone
        self._copy = Int8Copy(index, checkpoint.folder) if backbone == "int8" and can_round(index) else None
        stored = WeightIndex(self.config, self._copy.source) if self._copy else index
        self.engine = make_engine(Scheduler(stored, settings))
        self.scheduler.observers += [TerminalProgress()] if progress else []
        self._turn = threading.Lock()  # calls from several threads run one after another
        self.variant = self._variant(numerics, top_k)

    @property
    def scheduler(self) -> Scheduler:
        return self.engine.scheduler

    def __repr__(self) -> str:
        return f"<Model {self.checkpoint.folder}: {self.variant}>"

    def generate(
        self, prompt: PromptLike, *, images: Images = (), on_text: OnText | None = None, **options: Any
    ) -> Generation:
        """Continue a text or a list of ids. Takes the options of `generate_batch`; `on_text` streams the text."""
        forward = None if on_text is None else lambda _, text: on_text(text)
        return self.generate_batch([self._prompt(prompt, images)], on_text=forward, **options)[0]

    def generate_batch(
        self,
        prompts: Sequence[PromptLike],
        *,
        max_tokens: int = MAX_TOKENS,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int = 0,
        ignore_eos: bool = False,
        reuse: bool = False,
        numerics: str | None = None,
        top_k: int | None = None,
        on_text: Callable[[int, str], object] | None = None,
        trace: str | os.PathLike[str] | None = None,
    ) -> list[Generation]:
        """Continue several prompts in shared passes. Each gets the tokens that it would get alone."""
        _require_tokens(max_tokens)
        if trace:
            require_writable(Path(trace))
        sampling, variant = Sampling(temperature, top_p, seed), self.variant_with(numerics, top_k)
        stop_ids = frozenset() if ignore_eos else self.checkpoint.stop_ids
        requests = []
        for index, prompt in enumerate(self._prompts(prompts)):
            reader = plain_reader(self.tokenizer, stop_ids)
            requests.append(Request(prompt, variant, max_tokens, sampling, stop_ids, reader, reuse))
            requests[-1].on_delta = _streaming(on_text and partial(on_text, index))
        stats = self.run(requests, trace)
        return [
            Generation(done.token_ids, done.reader.text if self.tokenizer else None, done.finish_reason, variant, stats)
            for done in requests
        ]

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        max_tokens: int | None = None,
        temperature: float = CHAT_TEMPERATURE,
        top_p: float = CHAT_TOP_P,
        seed: int = 0,
        stop: str | Sequence[str] = (),
        reuse: bool = True,
        top_k: int | None = None,
        on_text: OnText | None = None,
        on_reasoning: OnText | None = None,
        **form: Any,
    ) -> Reply:
        """The assistant's next message. `form` has the tools, the thinking and the response format, as `chat.render`.

        messages = [{"role": "user", "content": "What is the capital of Peru?"}]
        messages.append(model.chat(messages).message)
        """
        _require_tokens(1 if max_tokens is None else max_tokens)
        conversation, variant = check(Conversation, {"messages": messages, **form}), self.variant_with(None, top_k)
        prompt, reader = conversation.prompt(self.checkpoint), conversation.reader(self.checkpoint, stop)
        max_tokens = max_tokens or max(1, self.engine.budget.context_limit(variant.top_k) - len(prompt.ids) + 1)
        sampling = Sampling(temperature, top_p, seed)
        request = Request(prompt, variant, max_tokens, sampling, chat_stop_ids(self.checkpoint), reader, reuse)
        request.on_delta = _streaming(on_text, on_reasoning)
        stats = self.run([request])
        return Reply(
            request.token_ids, reader.text, request.finish_reason, variant, stats, reader.reasoning, message(reader)
        )

    def logits(
        self, prompt: PromptLike, *, images: Images = (), numerics: str | None = None, top_k: int | None = None
    ) -> Logits:
        """The logits and the routes at every position of a text or a list of ids."""
        return self.logits_batch([self._prompt(prompt, images)], numerics=numerics, top_k=top_k)[0]

    def logits_batch(
        self, prompts: Sequence[PromptLike], *, numerics: str | None = None, top_k: int | None = None
    ) -> list[Logits]:
        """`logits` for several prompts in shared passes, with the same bits as each would get alone."""
        with self.turn():
            return score(self.start(prompts, None, numerics, top_k))

    def save_state(self, folder: str | os.PathLike[str], messages: Sequence[Mapping[str, Any]] | None = None) -> None:
        """Write the state that calls with `reuse` have kept, and a conversation to go on with."""
        with self._turn:
            self._make_room_for_orbax()
            if self.scheduler.settings.hosts.index == 0:
                kept = self.engine.prefixes.kept
                saved_state.save(Path(folder).expanduser(), self.checkpoint, self.variant, kept, messages)

    def load_state(self, folder: str | os.PathLike[str]) -> list[dict[str, Any]] | None:
        """Take up saved state in the place of what is kept. Returns the conversation that was saved with it."""
        with self._turn:
            self._make_room_for_orbax()
            limit = self.engine.keep_bytes
            prefixes, messages = saved_state.load(Path(folder).expanduser(), self.checkpoint, self.variant, limit)
            self.engine.prefixes.hold(prefixes)
        return messages

    def preload(self, ranking: Mapping[int, Iterable[int]]) -> None:
        """Before each call, fill the free slots of each layer's expert cache with these experts, the best first."""
        if not isinstance(ranking, Mapping):
            raise K3Error("A ranking is a dict from layers to experts. `rank_experts` makes one from traces.")
        preferred = {layer: list(dict.fromkeys(map(int, experts))) for layer, experts in ranking.items()}
        for layer, experts in preferred.items():
            if layer not in self.config.moe_layers or not all(0 <= e < self.config.moe.experts for e in experts):
                raise K3Error(f"The ranking names an expert of layer {layer} that this model does not have.")
        self.scheduler.preferred = preferred

    # The rest is not public.

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """The scheduler, for work that is not the engine's."""
        with self._turn:
            self.scheduler.reserved["kept state"] = self.engine.prefixes.nbytes
            try:
                yield
            finally:
                del self.scheduler.reserved["kept state"]

    def outlook(self) -> tuple[Plan, int]:
        """The plan for decoding a short text, and the bytes of the int8 copy yet to be built."""
        plan = Job(self.scheduler, self._prompts([[0]]), self.variant, MAX_TOKENS).decoding_plan
        return plan, self._copy.missing_bytes() if self._copy else 0

    def run(self, requests: list[Request], trace: str | os.PathLike[str] | None = None) -> Stats:
        with self._turn:
            self.agree(
                requests[0].variant,
                [request.prompt for request in requests],
                max_tokens=[request.max_tokens for request in requests],
                sampling=[(r.sampling, sorted(r.stop_ids), r.logprobs, r.reuse) for r in requests],
                trace=bool(trace),
            )
            for request in requests:
                self.engine.budget.check(request)
            first, later = self.engine.outlook(requests)
            steps = max(request.max_tokens for request in requests) - 1
            self.get_ready(requests[0].variant, first, later, [request.prompt.ids for request in requests], steps)
            with recording(self.engine, requests, Path(trace)) if trace else contextlib.nullcontext():
                self.engine.run(requests)
            return self.engine.timing.stats(self.scheduler.traffic)

    def start(
        self, prompts: Sequence[PromptLike], steps: int | None, numerics: str | None = None, top_k: int | None = None
    ) -> Job:
        made, variant = self._prompts(prompts), self.variant_with(numerics, top_k)
        self.agree(variant, made, max_tokens=[steps])
        job = Job(self.scheduler, made, variant, steps)
        self.get_ready(job.variant, job.prefill_plan, job.decoding_plan, job.prompts, steps or 0)
        return job

    def get_ready(self, variant: Variant, first: Plan, later: Plan, prompts: Sequence[Sized], steps: int) -> None:
        """Say what will happen, and build the int8 copy. Everything that can be refused has been by now."""
        for observer in self.scheduler.observers:
            observer.on_start(variant, later if steps else first)
        choices, passes = variant.top_k * sum(map(len, prompts)), math.ceil(first.needs.chunks / first.chunks_per_pass)
        forecast(
            self.checkpoint.install,
            self.scheduler.settings.hosts,
            [-(-choices // passes)] * passes + [variant.top_k * len(prompts)] * min(steps, FORECAST_STEPS),
        )
        if self._copy:
            self._copy.build(self.scheduler.observers)
            self._copy = None

    def variant_with(self, numerics: str | None, top_k: int | None) -> Variant:
        return self._variant(numerics or self.variant.numerics, self.variant.top_k if top_k is None else top_k)

    def agree(self, variant: Variant, prompts: list[Prompt], **options: Any) -> None:
        if (hosts := self.scheduler.settings.hosts).count > 1:
            keys = {
                "prompts": [prompt.key([]) for prompt in prompts],
                "state": [p.key for p in self.engine.prefixes.kept],
            }
            hosts.agree(asdict(variant) | keys | options)

    def _make_room_for_orbax(self) -> None:
        self.scheduler.reserved["orbax"] = LIBRARY_BYTES
        self.scheduler.release()

    def _variant(self, numerics: str, top_k: int | None) -> Variant:
        require_choice("numerics", numerics, NUMERICS)
        k, settings = TopK(top_k).count(self.config), self.scheduler.settings
        released = (numerics, self._backbone, k) == ("exact", "original", self.config.moe.top_k)
        return Variant(numerics, self._backbone, k, settings.kernels, settings.device.platform, released)

    def _prompt(self, prompt: PromptLike, images: Images) -> Prompt:
        return make_prompt(self.checkpoint, prompt, open_images(self.checkpoint, images))

    def _prompts(self, prompts: Sequence[PromptLike]) -> list[Prompt]:
        if isinstance(prompts, str) or not len(prompts):
            raise K3Error("A batch is a list of one or more prompts.")
        return [make_prompt(self.checkpoint, prompt) for prompt in prompts]


def _require_tokens(max_tokens: int) -> None:
    if not isinstance(max_tokens, Integral) or max_tokens < 1:
        raise K3Error(f"max_tokens must be 1 or more, not {max_tokens!r}.")


def _streaming(on_text: OnText | None, on_reasoning: OnText | None = None) -> Callable[[Delta], None]:
    def forward(delta: Delta) -> None:
        for callback, text in (on_reasoning, delta.reasoning), (on_text, delta.text):
            if callback and text:
                callback(text)

    return forward
