"""A loaded model: `generate`, `chat`, or ask for `logits`, `activations` or `gradients`."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from kimi_k3.arguments import checked, user_path
from kimi_k3.captures import CaptureLike
from kimi_k3.edit_lists import Edits, listed
from kimi_k3.errors import K3Error
from kimi_k3.metrics import Metric, TokenMetric
from kimi_k3.offload.api import learning
from kimi_k3.offload.api.gradients import differentiate
from kimi_k3.offload.api.results import Activations, Captured, Generation, Gradients, Logits, Reply, message
from kimi_k3.offload.api.reversal import Item
from kimi_k3.offload.api.runtime import CLOSED, MAX_TOKENS, Runtime
from kimi_k3.offload.api.weights import read_weight
from kimi_k3.offload.checkpoint.reach import resolve_within
from kimi_k3.offload.generation import saved_state
from kimi_k3.offload.generation.budget import Workload, require_positions
from kimi_k3.offload.generation.conversation import NEAREST_EFFORTS, Conversation, chat_stop_ids, check
from kimi_k3.offload.generation.prompts import Images, Prompt, PromptLike, make_prompt, open_images
from kimi_k3.offload.generation.recorders import (
    CaptureRecorder,
    LogitsRecorder,
    Recorder,
    Recorders,
    RoutesRecorder,
    TraceRecorder,
)
from kimi_k3.offload.generation.request import Request, Sampling
from kimi_k3.offload.generation.stats import Stats
from kimi_k3.offload.runner.selection import selections_for
from kimi_k3.offload.runner.spec import RunSpec, Variant
from kimi_k3.offload.runner.trace import require_place_for_trace, write_trace
from kimi_k3.router import Policy
from kimi_k3.sites import Lengths
from kimi_k3.symbolic.inputs import Inputs
from kimi_k3.text.reply import Delta, plain_reader
from kimi_k3.weight_names import matching

CHAT_TEMPERATURE, CHAT_TOP_P = 1.0, 0.95  # as in Moonshot's reported results

OnText = Callable[[str], object]
Metrics = Metric | Sequence[Metric]
BatchEdits = Edits | Sequence[Sequence[Any]]  # for all the prompts, or a list for each


class Model:
    """A checkpoint with its caches, made by `load`. No call affects the bits of another, unless it has `reuse`."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime: Runtime | None = runtime
        self.config, self.tokenizer = runtime.config, runtime.checkpoint.tokenizer
        self.variant, self._folder = runtime.variant(runtime.spec), runtime.checkpoint.folder
        self.layers = runtime.index.layers  # that are open
        self._known_saves: set[str] = set()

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
        return self.generate_batch([self._prompt(prompt, images)], on_text=_for_any_index(on_text), **options)[0]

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
        policy: Policy | str | None = None,
        capture: CaptureLike = (),
        edits: BatchEdits = (),
    ) -> list[Generation]:
        """Continue several prompts in shared passes. Each gets the tokens that it would get alone."""
        self._require_head("Generating")
        _require_tokens(max_tokens)
        if trace:
            require_place_for_trace(user_path(trace))
        runtime, sampling = self.runtime, Sampling(temperature, top_p, seed)
        made = self._prompts(prompts)
        specs = runtime.specs_for(len(made), numerics, top_k, policy, edits)
        stop_ids = frozenset() if ignore_eos else runtime.checkpoint.stop_ids
        requests = []
        for index, (prompt, spec) in enumerate(zip(made, specs, strict=True)):
            reader = plain_reader(self.tokenizer, stop_ids)
            request = Request(prompt, spec, max_tokens, sampling, stop_ids, reader, reuse)
            request.on_delta = _streaming(on_text and partial(on_text, index))
            requests.append(request)
        recorders, captures = list(map(TraceRecorder, range(len(requests)))), self._captures(requests, capture)
        for request, tracing, capturing in zip(requests, recorders, captures, strict=True):
            request.recorder = Recorders(tracing if trace else None, capturing)
        variants = runtime.variants(specs)
        if trace and len(set(variants)) > 1:
            raise K3Error("A trace is of one variant, and these prompts have edits of their own. Trace each by itself.")
        stats = runtime.run(requests)
        if trace:
            tables = (pa.Table.from_batches(own.batches[n]) for n in self.config.moe_layers for own in recorders)
            write_trace(user_path(trace), tables, runtime.checkpoint.index, variants[0])
        return [
            Generation(
                r.token_ids,
                r.reader.text if self.tokenizer else None,
                r.finish_reason,
                variant,
                stats,
                **_recorded(r, own),
            )
            for r, own, variant in zip(requests, captures, variants, strict=True)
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
        policy: Policy | str | None = None,
        capture: CaptureLike = (),
        edits: Edits = (),
        **form: Any,
    ) -> Reply:
        """The assistant's next message. `form` has the tools, the thinking and the response format, as `chat.render`.

        messages = [{"role": "user", "content": "What is the capital of Peru?"}]
        messages.append(model.chat(messages).message)
        """
        options: Any = {"max_tokens": max_tokens, "temperature": temperature, "top_p": top_p, "seed": seed}
        options |= {"stop": stop, "reuse": reuse, "top_k": top_k, "policy": policy, "capture": capture, "edits": edits}
        streams: Any = {"on_text": _for_any_index(on_text), "on_reasoning": _for_any_index(on_reasoning)}
        return self.chat_batch([messages], **options, **streams, **form)[0]

    @checked
    def chat_batch(
        self,
        conversations: Sequence[Sequence[Mapping[str, Any]]],
        *,
        max_tokens: int | None = None,
        temperature: float = CHAT_TEMPERATURE,
        top_p: float = CHAT_TOP_P,
        seed: int | Sequence[int] = 0,
        stop: str | Sequence[str] | None = (),
        reuse: bool = False,
        top_k: int | None = None,
        on_text: Callable[[int, str], object] | None = None,
        on_reasoning: Callable[[int, str], object] | None = None,
        policy: Policy | str | None = None,
        capture: CaptureLike = (),
        edits: BatchEdits = (),
        **form: Any,
    ) -> list[Reply]:
        """`chat` for several conversations in shared passes. Each gets the reply that it would get alone.

        Give one `seed`, or one for each. Four samples of one question:

        model.chat_batch([messages] * 4, seed=range(4))
        """
        self._require_head("A chat")
        _require_tokens(1 if max_tokens is None else max_tokens)
        if not (conversations := list(conversations)):
            raise K3Error("A batch is a list of one or more conversations, each a list of messages.")
        seeds = [seed] * len(conversations) if isinstance(seed, int) else list(seed)
        if len(seeds) != len(conversations):
            raise K3Error(
                f"There are {len(conversations)} conversations and {len(seeds)} seeds. Give one, or one each."
            )
        runtime = self.runtime
        checked = [_conversation(messages, form) for messages in conversations]
        checkpoint, specs = runtime.checkpoint, runtime.specs_for(len(checked), None, top_k, policy, edits)
        prompts = [conversation.prompt(checkpoint) for conversation in checked]
        readers = [conversation.reader(checkpoint, stop or ()) for conversation in checked]
        with runtime.turn():
            constraints = [conversation.constraint(checkpoint) for conversation in checked]
            if any(constraints):
                runtime.make_room_for_grammars()
            context_limit = 0 if max_tokens else runtime.engine.budget.context_limit(max(spec.top_k for spec in specs))
        requests = []
        for index, prompt in enumerate(prompts):
            most = max_tokens or max(1, context_limit - len(prompt.ids) + 1)
            sampling = Sampling(temperature, top_p, seeds[index])
            request = Request(prompt, specs[index], most, sampling, chat_stop_ids(checkpoint), readers[index], reuse)
            request.constraint = constraints[index]
            request.on_delta = _streaming(*(stream and partial(stream, index) for stream in (on_text, on_reasoning)))
            requests.append(request)
        captures = self._captures(requests, capture)
        for request, recorder in zip(requests, captures, strict=True):
            request.recorder = recorder
        stats = runtime.run(requests)
        return [_reply(*done, stats) for done in zip(requests, captures, runtime.variants(specs), strict=True)]

    @checked
    def logits(
        self,
        prompt: PromptLike,
        *,
        images: Images | None = (),
        numerics: str | None = None,
        top_k: int | None = None,
        policy: Policy | str | None = None,
        capture: CaptureLike = (),
        edits: Edits = (),
    ) -> Logits:
        """The logits and the routes at every position of a text or a list of ids, and the values of any sites.

        model.logits("It was", capture=["mlp_out@3"], edits=[Edit.zero("attn_out@2")]).captured["mlp_out@3"]
        """
        options: Any = {"numerics": numerics, "top_k": top_k, "policy": policy, "capture": capture, "edits": edits}
        return self.logits_batch([self._prompt(prompt, images)], **options)[0]

    @checked
    def logits_batch(
        self,
        prompts: Sequence[PromptLike],
        *,
        numerics: str | None = None,
        top_k: int | None = None,
        policy: Policy | str | None = None,
        capture: CaptureLike = (),
        edits: BatchEdits = (),
    ) -> list[Logits]:
        """`logits` for several prompts in shared passes, with the same bits as each would get alone.

        Like every call for a batch, it takes one list of edits, or one for each prompt: `edits=[[first], [second]]`.
        """
        self._require_head("Computing logits")
        requests, variants = self._readings(prompts, numerics, top_k, policy, edits)
        recorders = [LogitsRecorder(self.config, request.length, request.spec.top_k) for request in requests]
        captured, stats = self._record(requests, recorders, capture)
        return [
            Logits(request.prompt.ids, recorder.logits, *recorder.routes, variant, stats, values)
            for request, recorder, values, variant in zip(requests, recorders, captured, variants, strict=True)
        ]

    @checked
    def activations(
        self,
        prompt: PromptLike,
        *,
        images: Images | None = (),
        numerics: str | None = None,
        top_k: int | None = None,
        policy: Policy | str | None = None,
        capture: CaptureLike = (),
        edits: Edits = (),
    ) -> Activations:
        """The routes and the captures that `logits` gives, without the head. So the first layers are enough.

        load("Kimi-K3", layers=2).activations("It was", capture="mlp_in@1").expert_ids
        """
        options: Any = {"numerics": numerics, "top_k": top_k, "policy": policy, "capture": capture, "edits": edits}
        return self.activations_batch([self._prompt(prompt, images)], **options)[0]

    @checked
    def activations_batch(
        self,
        prompts: Sequence[PromptLike],
        *,
        numerics: str | None = None,
        top_k: int | None = None,
        policy: Policy | str | None = None,
        capture: CaptureLike = (),
        edits: BatchEdits = (),
    ) -> list[Activations]:
        """`activations` for several prompts in shared passes, with the same bits as each would get alone."""
        moe_layers = self.runtime.index.moe_layers
        requests, variants = self._readings(prompts, numerics, top_k, policy, edits)
        recorders = [RoutesRecorder(moe_layers, request.length, request.spec.top_k) for request in requests]
        captured, stats = self._record(requests, recorders, capture)
        return [
            Activations(request.prompt.ids, moe_layers, *recorder.routes, values, variant, stats)
            for request, recorder, values, variant in zip(requests, recorders, captured, variants, strict=True)
        ]

    @checked
    def gradients(self, prompt: PromptLike, *, images: Images | None = (), **options: Any) -> Gradients:
        """The gradient of a metric of the logits at the sites `wrt`. Takes the options of `gradients_batch`.

        model.gradients("It was", metric=lambda logits: logits[-1, 17], wrt=["embedding"]).gradients["embedding"]
        """
        return self.gradients_batch([self._prompt(prompt, images)], **options)[0]

    @checked
    def gradients_batch(
        self,
        prompts: Sequence[PromptLike],
        *,
        metric: Metrics,
        wrt: CaptureLike,
        numerics: str | None = None,
        top_k: int | None = None,
        policy: Policy | str | None = None,
        edits: BatchEdits = (),
    ) -> list[Gradients]:
        """For several prompts, which share one pass up and one down if they fit. Give one metric, or one for each."""
        self._require_head("A gradient")
        made = self._prompts(prompts)
        specs = self.runtime.specs_for(len(made), numerics, top_k, policy, edits)
        return differentiate(self.runtime, specs, made, _for_each(metric, len(made)), wrt)

    @checked
    def value_and_grad(
        self,
        variant: Callable[[Any], Any],
        params: Any,
        prompts: Sequence[PromptLike],
        *,
        metric: Metrics,
        numerics: str | None = None,
        top_k: int | None = None,
        policy: Policy | str | None = None,
        edits: Edits = (),
    ) -> tuple[float, Any]:
        """The metric, summed over the prompts, and its gradient, which is a pytree like `params`.

        `variant(params)` gives edits of sites or of weights, and perhaps a policy among them. They follow `edits`.

        value, grads = model.value_and_grad(lambda v: [Edit.add("mlp_out@3", v)], vector, prompts, metric=loss)
        """
        self._require_head("A gradient")
        runtime, made, fixed = self.runtime, self._prompts(prompts), listed(edits)
        metrics = _for_each(metric, len(made))

        def spec_for(returned: learning.Made) -> RunSpec:
            if returned.policy and policy is not None:
                raise K3Error("The policy is given twice: by the variant, and beside it. Leave one out.")
            return runtime.spec_for(numerics, top_k, returned.policy or policy, [*fixed, *returned.edits])

        linked = learning.link(runtime, spec_for, variant, params)
        items = [Item(prompt, linked.spec, one) for prompt, one in zip(made, metrics, strict=True)]
        values, grads = learning.value_and_grad(runtime, linked, items)
        return sum(values), grads

    @checked
    def weight_names(self, pattern: str = "*") -> list[str]:
        """Of the matrices that it multiplies, in the order of a pass. `pattern` is as for `fnmatch`."""
        index = self.runtime.index
        return [
            matrix.name for matrix in matching(self.config, pattern) if index.has_head or matrix.layer < index.layers
        ]

    @checked
    def weight(self, name: str) -> NDArray[np.float32]:
        """A matrix [outputs, inputs] as this model multiplies it: with its backbone, its adapter and its edits.

        It also reads any other tensor by its name, such as `embed_tokens` or `layers.5.input_layernorm`.
        """
        return read_weight(self.runtime, name)

    def unembed(self, vectors: Any) -> NDArray[np.float32]:
        """The head's logits for vectors [..., width], such as those of the site `lens`. It reads the head once."""
        self._require_head("unembed")
        runtime, given = self.runtime, np.asarray(vectors)
        if given.shape[-1:] != (self.config.width,) or not np.can_cast(given.dtype, np.float64):
            raise K3Error(
                f"unembed takes an array of numbers [..., {self.config.width}], not {given.dtype} {list(given.shape)}."
            )
        rows = given.reshape(-1, self.config.width).astype(np.float32)
        logits_bytes = rows.itemsize * len(rows) * self.config.vocabulary
        with runtime.turn():
            plan = runtime.engine.budget.require_fit(Workload((), 1, 1, logits_bytes))
            runtime.get_ready(runtime.spec, plan, plan, [1], 0)
            runtime.runner.arrange(plan)
            logits = np.empty((len(rows), self.config.vocabulary), np.float32)
            for top, first, piece in runtime.runner.unembed(rows, runtime.spec):
                logits[top : top + len(piece), first : first + piece.shape[1]] = piece
        return logits.reshape(*given.shape[:-1], self.config.vocabulary)

    @checked
    def save_state(self, folder: str | os.PathLike[str], messages: Sequence[Mapping[str, Any]] | None = None) -> None:
        """Write the prefix cache, which calls with `reuse` have filled, and a conversation to go on with.

        It replaces only what this model has loaded or saved. Without `messages`, the folder keeps those that it has.
        """
        self._require_head("Saved state")
        with (runtime := self.runtime).turn():
            runtime.make_room_for_tensorstore()
            prefixes = [prefix for prefix in runtime.engine.prefixes.kept if prefix.spec == runtime.spec]
            runtime.settings.hosts.on_first(
                lambda: saved_state.save(
                    user_path(folder),
                    runtime.checkpoint,
                    runtime.spec,
                    self.variant,
                    prefixes,
                    messages,
                    self._known_saves,
                )
            )

    @checked
    def load_state(self, folder: str | os.PathLike[str]) -> list[dict[str, Any]] | None:
        """Replace the prefix cache with a saved one. Returns the conversation that was saved with it."""
        self._require_head("Saved state")
        with (runtime := self.runtime).turn():
            runtime.make_room_for_tensorstore()
            limit = runtime.engine.prefix_limit
            prefixes, messages = saved_state.load(
                user_path(folder), runtime.checkpoint, runtime.spec, self.variant, limit, self._known_saves
            )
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
            if layer not in self.config.moe_layers or not set(experts) <= set(range(self.config.moe.experts_in(layer))):
                raise K3Error(f"The ranking names an expert of layer {layer} that this model does not have.")
        of_open_layers = {layer: experts for layer, experts in preferred.items() if layer < self.layers}
        self.runtime.runner.weights.preferred = of_open_layers

    def _require_head(self, work: str) -> None:
        self.runtime.index.require_head(work)

    def _readings(
        self,
        prompts: Sequence[PromptLike],
        numerics: str | None,
        top_k: int | None,
        policy: Policy | str | None,
        edits: Any,
    ) -> tuple[list[Request], list[Variant]]:
        """Requests that generate nothing."""
        made = self._prompts(prompts)
        specs = self.runtime.specs_for(len(made), numerics, top_k, policy, edits)
        requests = [Request(prompt, spec, 0) for prompt, spec in zip(made, specs, strict=True)]
        return requests, self.runtime.variants(specs)

    def _record(
        self, requests: list[Request], recorders: Sequence[Recorder], capture: CaptureLike
    ) -> tuple[list[Captured], Stats]:
        """Runs each request with its recorder, and with the user's captures beside it."""
        captures = self._captures(requests, capture)
        for request, recorder, own in zip(requests, recorders, captures, strict=True):
            request.recorder = Recorders(recorder, own)
        stats = self.runtime.run(requests)
        return [_captured(request, own) for request, own in zip(requests, captures, strict=True)], stats

    def _captures(self, requests: list[Request], capture: CaptureLike) -> Sequence[CaptureRecorder | None]:
        if not (wanted := resolve_within(self.runtime.index, capture)):
            return [None] * len(requests)
        lengths = [Lengths(len(request.prompt.ids), request.most_positions) for request in requests]
        require_positions(self.config, max(total for _, total in lengths))
        totals = [total for _, total in lengths]
        selections = selections_for(
            self.config, [request.spec for request in requests], wanted, totals, self.runtime.settings.chunk_rows
        )
        reduced = {id(one.capture): one.capture for one in wanted if one.capture.reduce}.values()
        counts = {len(one.rows(*both)) for one in reduced for both in set(lengths)}  # that `forward` would give
        inputs = Inputs([request.prompt.ids for request in requests], {*totals, *counts})
        for selection in dict.fromkeys(selections):
            selection.require_per_token(inputs)
        return [CaptureRecorder(selection, *both) for selection, both in zip(selections, lengths, strict=True)]

    def _prompt(self, prompt: PromptLike, images: Images | None) -> Prompt:
        return make_prompt(self.runtime.checkpoint, prompt, open_images(self.runtime.checkpoint, images))

    def _prompts(self, prompts: Sequence[PromptLike]) -> list[Prompt]:
        if isinstance(prompts, str) or not (prompts := list(prompts)):
            raise K3Error("A batch is a list of one or more prompts.")
        return [make_prompt(self.runtime.checkpoint, prompt) for prompt in prompts]


def _for_each(metric: Metrics, prompts: int) -> list[Metric]:
    metrics = [metric] * prompts if callable(metric) or isinstance(metric, TokenMetric) else list(metric)
    if len(metrics) != prompts:
        raise K3Error(f"There are {prompts} prompts and {len(metrics)} metrics. Give one, or one for each.")
    return metrics


def _captured(done: Request, recorder: CaptureRecorder | None) -> Captured:
    return recorder.results(done.length - bool(done.token_ids)) if recorder else {}


def _recorded(done: Request, recorder: CaptureRecorder | None) -> dict[str, Any]:
    """A `Generation`'s keywords."""
    in_part = recorder.in_part if recorder else frozenset()
    return {"captured": _captured(done, recorder), "_captured_in_part": in_part, "logprobs": done.token_logprobs}


def _conversation(messages: Sequence[Mapping[str, Any]], form: dict[str, Any]) -> Conversation:
    conversation = check(Conversation, {"messages": messages, **form})
    effort = conversation.thinking_effort
    conversation.thinking_effort = effort and NEAREST_EFFORTS.get(effort, effort)
    return conversation


def _reply(done: Request, recorder: CaptureRecorder | None, variant: Variant, stats: Stats) -> Reply:
    reader = done.reader
    generation = done.token_ids, reader.text, done.finish_reason, variant, stats
    return Reply(*generation, reader.reasoning, message(reader), **_recorded(done, recorder))


def _for_any_index(on_text: OnText | None) -> Callable[[int, str], object] | None:
    return None if on_text is None else lambda _, text: on_text(text)


def _require_tokens(max_tokens: int) -> None:
    if max_tokens < 1:
        raise K3Error(f"max_tokens must be 1 or more, not {max_tokens!r}.")


def _streaming(on_text: OnText | None, on_reasoning: OnText | None = None) -> Callable[[Delta], None]:
    def forward(delta: Delta) -> None:
        for callback, text in (on_reasoning, delta.reasoning), (on_text, delta.text):
            if callback and text:
                callback(text)

    return forward
