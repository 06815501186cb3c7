"""A loaded model: `generate`, `chat`, or ask for `logits`."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Self

import pyarrow as pa

from kimi_k3.arguments import checked, user_path
from kimi_k3.errors import K3Error
from kimi_k3.offload.api.results import Generation, Logits, Reply, message
from kimi_k3.offload.api.runtime import CLOSED, MAX_TOKENS, Runtime
from kimi_k3.offload.disk.saves import LIBRARY_BYTES
from kimi_k3.offload.disk.writing import require_writable
from kimi_k3.offload.generation import saved_state
from kimi_k3.offload.generation.conversation import NEAREST_EFFORTS, Conversation, chat_stop_ids, check
from kimi_k3.offload.generation.promises import grammar_bytes
from kimi_k3.offload.generation.prompts import Images, Prompt, PromptLike, make_prompt, open_images
from kimi_k3.offload.generation.recorders import LogitsRecorder, TraceRecorder
from kimi_k3.offload.generation.request import Request, Sampling
from kimi_k3.offload.runner.trace import write_trace
from kimi_k3.text.reply import Delta, plain_reader

CHAT_TEMPERATURE, CHAT_TOP_P = 1.0, 0.95  # as in Moonshot's reported results

OnText = Callable[[str], object]


class Model:
    """A checkpoint with its caches, made by `load`. No call affects the bits of another, unless it has `reuse`."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime: Runtime | None = runtime
        self.config, self.tokenizer = runtime.config, runtime.checkpoint.tokenizer
        self.variant, self._folder = runtime.variant(runtime.spec), runtime.checkpoint.folder

    @property
    def runtime(self) -> Runtime:
        """Not public: for the commands, the studies and the benchmarks."""
        if self._runtime is None:
            raise K3Error(CLOSED)
        return self._runtime

    def close(self) -> None:
        """Give back its memory, threads and files, after any call that another thread has under way."""
        if runtime := self._runtime:
            runtime.close()
            self._runtime = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Model {self._folder}: {self.variant if self._runtime else 'closed'}>"

    @checked
    def generate(
        self, prompt: PromptLike, *, images: Images | None = (), on_text: OnText | None = None, **options: Any
    ) -> Generation:
        """Continue a text or a list of ids. Takes the options of `generate_batch`; `on_text` streams the text."""
        forward = None if on_text is None else lambda _, text: on_text(text)
        return self.generate_batch([self._prompt(prompt, images)], on_text=forward, **options)[0]

    @checked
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
            require_writable(user_path(trace))
        runtime, sampling = self.runtime, Sampling(temperature, top_p, seed)
        spec = runtime.spec.changed(self.config, numerics, top_k=top_k)
        stop_ids = frozenset() if ignore_eos else runtime.checkpoint.stop_ids
        requests, recorders = [], list[TraceRecorder]()
        for index, prompt in enumerate(self._prompts(prompts)):
            reader = plain_reader(self.tokenizer, stop_ids)
            request = Request(prompt, spec, max_tokens, sampling, stop_ids, reader, reuse)
            request.on_delta = _streaming(on_text and partial(on_text, index))
            recorders.append(TraceRecorder(index))
            request.recorder = recorders[-1] if trace else None
            requests.append(request)
        stats, variant = runtime.run(requests), runtime.variant(spec)
        if trace:
            tables = (pa.Table.from_batches(own.batches[n]) for n in self.config.moe_layers for own in recorders)
            write_trace(user_path(trace), tables, runtime.checkpoint.index, variant)
        return [
            Generation(done.token_ids, done.reader.text if self.tokenizer else None, done.finish_reason, variant, stats)
            for done in requests
        ]

    @checked
    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        max_tokens: int | None = None,
        temperature: float = CHAT_TEMPERATURE,
        top_p: float = CHAT_TOP_P,
        seed: int = 0,
        stop: str | Sequence[str] | None = (),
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
        runtime, conversation = self.runtime, check(Conversation, {"messages": messages, **form})
        effort = conversation.thinking_effort
        conversation.thinking_effort = effort and NEAREST_EFFORTS.get(effort, effort)
        checkpoint, spec = runtime.checkpoint, runtime.spec.changed(self.config, top_k=top_k)
        prompt, reader = conversation.prompt(checkpoint), conversation.reader(checkpoint, stop or ())
        with runtime.turn():
            if constraint := conversation.constraint(checkpoint):
                runtime.planner.reserved["grammars"] = grammar_bytes(self.config)
            max_tokens = max_tokens or max(1, runtime.engine.budget.context_limit(spec.top_k) - len(prompt.ids) + 1)
        sampling = Sampling(temperature, top_p, seed)
        request = Request(prompt, spec, max_tokens, sampling, chat_stop_ids(checkpoint), reader, reuse)
        request.constraint, request.on_delta = constraint, _streaming(on_text, on_reasoning)
        stats, variant = runtime.run([request]), runtime.variant(spec)
        ids, text = request.token_ids, reader.text
        return Reply(ids, text, request.finish_reason, variant, stats, reader.reasoning, message(reader))

    @checked
    def logits(
        self, prompt: PromptLike, *, images: Images | None = (), numerics: str | None = None, top_k: int | None = None
    ) -> Logits:
        """The logits and the routes at every position of a text or a list of ids."""
        return self.logits_batch([self._prompt(prompt, images)], numerics=numerics, top_k=top_k)[0]

    @checked
    def logits_batch(
        self, prompts: Sequence[PromptLike], *, numerics: str | None = None, top_k: int | None = None
    ) -> list[Logits]:
        """`logits` for several prompts in shared passes, with the same bits as each would get alone."""
        runtime, checked = self.runtime, self._prompts(prompts)
        spec = runtime.spec.changed(self.config, numerics, top_k=top_k)
        recorders = [LogitsRecorder(self.config, len(prompt.ids), spec.top_k) for prompt in checked]
        requests = [Request(prompt, spec, 0, recorder=own) for prompt, own in zip(checked, recorders, strict=True)]
        stats = runtime.run(requests, reserved_bytes=sum(own.nbytes for own in recorders))
        variant = runtime.variant(spec)
        return [Logits(p.ids, *own.arrays, variant, stats) for p, own in zip(checked, recorders, strict=True)]

    @checked
    def save_state(self, folder: str | os.PathLike[str], messages: Sequence[Mapping[str, Any]] | None = None) -> None:
        """Write the prefix cache, which calls with `reuse` have filled, and a conversation to go on with."""
        with (runtime := self.runtime).turn():
            self._make_room_for_orbax()
            if runtime.settings.hosts.index == 0:
                own = [prefix for prefix in runtime.engine.prefixes.kept if prefix.spec == runtime.spec]
                saved_state.save(user_path(folder), runtime.checkpoint, self.variant, own, messages)

    @checked
    def load_state(self, folder: str | os.PathLike[str]) -> list[dict[str, Any]] | None:
        """Replace the prefix cache with a saved one. Returns the conversation that was saved with it."""
        with (runtime := self.runtime).turn():
            self._make_room_for_orbax()
            path, limit = user_path(folder), runtime.engine.prefix_limit
            prefixes, messages = saved_state.load(path, runtime.checkpoint, runtime.spec, self.variant, limit)
            runtime.engine.prefixes.hold(prefixes)
        return messages

    def preload(self, ranking: Mapping[int, Iterable[int]]) -> None:
        """Before each call, fill the free slots of each layer's expert cache with these experts, the best first."""
        if not isinstance(ranking, Mapping):
            raise K3Error("A ranking is a dict from layers to experts. `rank_experts` makes one from traces.")
        try:
            preferred = {layer: list(dict.fromkeys(map(int, experts))) for layer, experts in ranking.items()}
        except (TypeError, ValueError) as error:
            raise K3Error("A ranking gives each layer a list of experts' numbers.") from error
        for layer, experts in preferred.items():
            if layer not in self.config.moe_layers or not all(0 <= e < self.config.moe.experts for e in experts):
                raise K3Error(f"The ranking names an expert of layer {layer} that this model does not have.")
        self.runtime.runner.weights.preferred = preferred

    def _make_room_for_orbax(self) -> None:
        self.runtime.planner.reserved["orbax"] = LIBRARY_BYTES
        self.runtime.runner.weights.release()

    def _prompt(self, prompt: PromptLike, images: Images | None) -> Prompt:
        return make_prompt(self.runtime.checkpoint, prompt, open_images(self.runtime.checkpoint, images))

    def _prompts(self, prompts: Sequence[PromptLike]) -> list[Prompt]:
        if isinstance(prompts, str) or not (prompts := list(prompts)):
            raise K3Error("A batch is a list of one or more prompts.")
        return [make_prompt(self.runtime.checkpoint, prompt) for prompt in prompts]


def _require_tokens(max_tokens: int) -> None:
    if max_tokens < 1:
        raise K3Error(f"max_tokens must be 1 or more, not {max_tokens!r}.")


def _streaming(on_text: OnText | None, on_reasoning: OnText | None = None) -> Callable[[Delta], None]:
    def forward(delta: Delta) -> None:
        for callback, text in (on_reasoning, delta.reasoning), (on_text, delta.text):
            if callback and text:
                callback(text)

    return forward
