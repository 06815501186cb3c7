"""A model for lm-evaluation-harness. It needs the `eval` extra."""

import hashlib
import inspect
import json
import random
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any, Self

import jax
import numpy as np
import pyarrow as pa
from absl import logging

from kimi_k3.arguments import checked
from kimi_k3.errors import K3Error
from kimi_k3.experiments.harness import template
from kimi_k3.experiments.harness.branches import Pair
from kimi_k3.experiments.harness.cuts import Cuts
from kimi_k3.experiments.harness.likelihood import Likelihoods
from kimi_k3.experiments.sweep.terms import make_arm
from kimi_k3.offload import Model, load
from kimi_k3.offload.checkpoint.places import NANO, ModelName
from kimi_k3.offload.generation.prompts import Prompt, make_prompt, require_tokenizer
from kimi_k3.offload.machine.devices import VISIBLE
from kimi_k3.offload.runner.spec import RunSpec, Variant
from kimi_k3.text import chat

try:
    from lm_eval.api.instance import Instance
    from lm_eval.api.model import CacheHook, TemplateLM
    from lm_eval.api.registry import register_model
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window, simple_parse_args_string

    from kimi_k3.experiments.harness.decoding import Decoding
    from kimi_k3.experiments.harness.generating import Generating, warn_of_errors
    from kimi_k3.experiments.harness.samples import SAMPLES, Answer, Asked
except ModuleNotFoundError as error:
    raise K3Error(f"Task scores need {error.name}. Install the extra: pip install 'kimi-k3-jax[eval]'.") from error

NAME = "kimi-k3"
SEEDS = 2**32
NO_THOUGHT = (
    "is scored by likelihoods, which leaves no place for a thought. "
    "Choose a form of it that generates, such as gpqa_main_cot_zeroshot, or leave out --thinking."
)
FEW_TOKENS = 4096  # for a thought


@register_model(NAME)
class HarnessModel(TemplateLM):
    """Takes the options of `load`. A `policy` is a function, or an arm's terms such as `k=8,share=0.7`.

    lm_eval.simple_evaluate(HarnessModel("Kimi-K3", top_k=8), tasks=["arc_easy"])

    `samples` has a row for each answer that it has generated, with its thought.
    """

    @checked
    def __init__(
        self,
        model: ModelName | Model = NANO,
        *,
        pretrained: ModelName | None = None,  # the harness's usual word for the model
        policy: Callable[..., Any] | str | None = None,
        max_length: int | None = None,
        batch_size: object = None,  # the harness passes these two; the memory budget sets the batch
        max_batch_size: object = None,
        trust_remote_code: object = None,  # it passes this too; no code of a checkpoint is ever run
        prefix_token_id: int | None = None,
        seed: int | None = None,
        thinking: bool = False,
        thinking_effort: str | None = None,
        max_gen_toks: int | None = None,
        temperature: float | None = None,
        top_p: float | None = None,
        repeats: int = 1,
        **options: Any,
    ) -> None:
        super().__init__()
        if unknown := options.keys() - inspect.signature(load).parameters.keys():
            raise K3Error(f"{min(unknown)} is not an option of this model. It takes those of `load`.")
        self.decoding = Decoding(thinking, thinking_effort, max_gen_toks, temperature, top_p, repeats)
        self.samples = SAMPLES.empty_table()
        self._conversations: dict[str, str] = {}  # as JSON, by the text that the harness got for each
        if max_length is not None and max_length < 2:
            raise K3Error(f"max_length must be 2 or more, not {max_length!r}.")
        if not isinstance(model, Model):
            options["device"] = _device(str(options.get("device") or "auto"))
            model = load(pretrained or model, **options)
        elif options or pretrained:
            raise K3Error(f"The model is open already, so it takes no {min(options, default='pretrained')}.")
        self.model = model
        self._tokenizer = require_tokenizer(self.model.runtime.checkpoint)
        if thinking:
            chat.require_markers(self._tokenizer)
        most_positions = self.model.config.max_positions
        self.max_length = min(max_length or most_positions, most_positions)
        self.cuts = Cuts(self.max_length)
        self._seed = seed
        if prefix_token_id is not None and not 0 <= prefix_token_id < self.model.config.vocabulary:
            raise K3Error(f"prefix_token_id must be from 0 to {self.model.config.vocabulary - 1}.")
        self._prefix = self._tokenizer.control.get("[BOS]") if prefix_token_id is None else prefix_token_id
        self._policy = policy
        if isinstance(policy, str):
            self._spec()  # which checks the terms
        self._policy_name = policy if isinstance(policy, str | None) else getattr(policy, "__name__", repr(policy))

    @classmethod
    def create_from_arg_obj(cls, arg_dict: dict[str, Any], additional_config: dict[str, Any] | None = None) -> Self:
        """The harness's `--device` has a default, so `device` among the model's own arguments overrides it."""
        return cls(**(additional_config or {}) | arg_dict)

    @classmethod
    def create_from_arg_string(cls, arg_string: str, additional_config: dict[str, Any] | None = None) -> Self:
        return cls.create_from_arg_obj(simple_parse_args_string(arg_string), additional_config)

    @property
    def prefix_token_id(self) -> int:
        """What stands in for an empty context. As for the harness's own models, it is BOS if there is one."""
        return self.eot_token_id if self._prefix is None else self._prefix

    @property
    def tokenizer_name(self) -> str:
        """The harness asks for this only to apply a chat template."""
        chat.require_markers(self._tokenizer)
        return f"{NAME}-{self.decoding.effort}" if self.decoding.thinking else NAME  # it names cached requests

    def chat_template(self, chat_template: bool | str = False) -> str:
        thinking = f"thinking with {self.decoding.effort} effort" if self.decoding.thinking else "without thinking"
        return f"Kimi K3's chat format, {thinking}" if chat_template else ""

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        if self.decoding.thinking and not add_generation_prompt:
            raise K3Error(
                "A task begins the answer itself, by `gen_prefix`, which leaves no place for a thought. "
                "Take that out of the task, or leave out --thinking."
            )
        text = template.render(chat_history, add_generation_prompt, self.decoding.effort)
        self._conversations[text] = json.dumps(chat_history, ensure_ascii=False)
        return text

    @property
    def eot_token_id(self) -> int:
        return self._tokenizer.control.get("[EOS]", min(self.model.runtime.checkpoint.stop_ids, default=0))

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        return template.encode(self._tokenizer, string) if template.is_chat(string) else self._tokenizer.encode(string)

    def get_model_info(self) -> dict[str, Any]:
        variant = self.model.runtime.variant(self._spec())
        return {
            "variant": asdict(variant),
            "policy": self._policy_name,
            "cuts": asdict(self.cuts),
            **self.decoding.chosen(),
        }

    def set_cache_hook(self, cache_hook: CacheHook) -> None:
        """`use_cache` knows an answer by its request alone, and would give one variant's answers for another's."""
        super().set_cache_hook(cache_hook)
        if cache_hook.dbdict is None:
            return
        runtime = self.model.runtime
        variant = runtime.variant(self._spec())
        ours = {"model": runtime.checkpoint.fingerprint(), "max_length": self.max_length}
        ours["prefix_token_id"] = self.prefix_token_id
        if self.decoding.repeats > 1:
            raise K3Error("The harness's cache keeps one answer to a request. Leave out --use_cache, or `repeats`.")
        ours |= self.decoding.chosen()
        theirs = cache_hook.dbdict.setdefault(NAME, ours | {"variant": asdict(variant)})
        differing = [name for name in ours | theirs if name != "variant" and ours.get(name) != theirs.get(name)]
        differing += ["variant"] * (not variant.continues(Variant(**theirs["variant"])))
        if differing:
            raise K3Error(
                f"{cache_hook.dbdict.filename} holds answers that differ in: {', '.join(differing)}. "
                "Give --use_cache another path."
            )

    def _spec(self) -> RunSpec:
        runtime = self.model.runtime
        if not isinstance(self._policy, str):
            return runtime.spec_for(None, None, self._policy, ())
        return make_arm(self._policy, [self._policy], runtime.spec, runtime).spec

    def _encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        """The harness drops as many tokens of the whole as the context has alone.

        If a token spans the two, that would drop some or all of the continuation, which is then encoded by itself.
        """
        context_ids, continuation_ids = super()._encode_pair(context, continuation)
        if context_ids + continuation_ids != self.tok_encode(context + continuation):
            continuation_ids = self.tok_encode(context[len(context.rstrip()) :] + continuation)
        return context_ids, continuation_ids

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[tuple[float, bool]]:
        """Each request is its texts, and the ids of the context and of the continuation."""
        ids = [(context, continuation) for _, context, continuation in requests]
        self._note_cuts([len(context) + len(continuation) - 1 - self.max_length for context, continuation in ids])
        results = self._likelihoods(ids)
        for (texts, _, _), result in zip(requests, results, strict=True):
            if texts:
                self.cache_hook.add_partial("loglikelihood", texts, result)
        return results

    def _likelihoods(self, ids: list[tuple[list[int], list[int]]]) -> list[tuple[float, bool]]:
        if self.decoding.thinking:
            raise K3Error(f"A task {NO_THOUGHT}")
        scored = [number for number, (_, continuation) in enumerate(ids) if continuation]
        pairs = [self._pair(*ids[number]) for number in scored]
        results = dict(zip(scored, self._score(pairs), strict=True)) if pairs else {}
        return [results.get(number, (0.0, True)) for number in range(len(ids))]

    def _score(self, pairs: list[Pair]) -> list[tuple[float, bool]]:
        (sweep := Likelihoods(self.model.runtime, [self._spec()], pairs)).run()
        return list(zip(sweep.logprobs[0].tolist(), sweep.greedy[0].tolist(), strict=True))

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        texts = [self.tok_encode(*request.args) for request in requests]
        self._note_cuts([len(ids) - self.max_length for ids in texts])
        rolled = (get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, 1) for ids in texts)
        windows = [(number, make_disjoint_window(window)) for number, text in enumerate(rolled) for window in text]
        results = self._likelihoods([window for _, window in windows])
        totals = [0.0] * len(requests)
        for (number, _), (logprob, _) in zip(windows, results, strict=True):
            totals[number] += logprob
        return totals

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        """With `repeats`, the filters get so many responses to each request, as with a task's own `repeats`."""
        asked = self._ask_all(requests)
        spec = self._spec()
        answers: dict[int, Answer] = {}
        Generating(self.model.runtime, {number: (spec, one) for number, one in enumerate(asked)}, answers).run()
        warn_of_errors(list(answers.values()))
        rows = [one.sample(self.model.runtime.checkpoint, answers[number]) for number, one in enumerate(asked)]
        self.samples = pa.concat_tables([self.samples, pa.Table.from_pylist(rows, SAMPLES)])
        earlier = len(rows) - len(requests)
        for number, row in enumerate(rows[:earlier]):
            requests[number % len(requests)].resps.append(row["response"])
        return [row["response"] for row in rows[earlier:]]

    def _first_seed(self) -> int:
        """Requests take the seeds that follow it. The harness seeds Python's and NumPy's generators for each run."""
        if self._seed is None:
            return random.getrandbits(32) ^ int(np.random.randint(SEEDS, dtype=np.uint32))
        return int.from_bytes(hashlib.sha256(str(self._seed).encode()).digest()[:4])

    def _note_cuts(self, tokens_lost: list[int]) -> None:
        self.cuts.add(tokens_lost)
        if any(count > 0 for count in tokens_lost):
            self._warn_of_cuts()

    def _warn_of_cuts(self) -> None:
        logging.warning("%s", self.cuts)

    def _pair(self, context: list[int], continuation: list[int]) -> Pair:
        """A context loses its beginning if both do not fit, as in the harness's own models."""
        if len(continuation) > self.max_length:
            raise K3Error(f"A continuation has {len(continuation):,} tokens. Raise max_length.")
        tokens = np.array([*(context or [self.prefix_token_id]), *continuation], np.int32)[-self.max_length - 1 :]
        return Pair(tokens, len(tokens) - len(continuation))

    def _ask_all(self, requests: list[Instance]) -> list[Asked]:
        """All the requests once, and then again for each further repeat."""
        first_seed = self._first_seed()
        once = list(map(self._ask, requests))
        self._note_cuts([one.tokens_lost for one in once])
        if once and not any(one.options.max_tokens for one in once):
            raise K3Error(f"No prompt leaves room for an answer within {self.max_length:,} tokens. Raise max_length.")
        if too_long := sum(not one.options.max_tokens for one in once):
            logging.warning("%d of %d prompts leave no room for an answer, and count as wrong.", too_long, len(once))
        self._warn_of_options(once)
        counts = Counter[tuple[str | None, int | None]]()
        asked = []
        for number, one in enumerate(once * self.decoding.repeats):
            asked.append(replace(one, repeat=counts[one.task, one.document], seed=(first_seed + number) % SEEDS))
            counts[one.task, one.document] += 1
        return asked

    def _ask(self, request: Instance) -> Asked:
        """A plain context loses its beginning if the answer would not fit. A thought has only the room that is left."""
        context, given = request.args
        model = self.model.runtime.checkpoint
        options = self.decoding.options_for(given, self.max_length)
        if (room := self.max_length - options.max_tokens) < 1:
            raise K3Error(f"{options.max_tokens:,} new tokens leave no room for the context. Raise max_length.")
        if self.decoding.thinking and not template.is_chat(context):
            context = self.apply_chat_template([{"role": "user", "content": context}])
        ids = self.tok_encode(context) or [self.prefix_token_id]
        if self.decoding.thinking:
            options = options._replace(max_tokens=max(0, min(options.max_tokens, self.max_length - len(ids))))
            prompt = template.with_landmarks(model, context) if options.max_tokens else Prompt(np.array(ids, np.int32))
        else:
            prompt = make_prompt(model, ids[-room:])
        return Asked(
            task=getattr(request, "task_name", None),
            document=getattr(request, "doc_id", None),
            repeat=0,
            context=context,
            messages=self._conversations.get(context),
            prompt=prompt,
            tokens_lost=len(ids) - len(prompt.ids),
            options=options,
            thinks=self.decoding.thinking,
            seed=0,
        )

    def _warn_of_options(self, asked: list[Asked]) -> None:
        decoding = self.decoding
        greedy = next((one for one in asked if not one.options.temperature), None)
        if greedy and (decoding.repeats > 1 or decoding.top_p is not None):
            logging.warning("%s is greedy, so --repeats and --top_p change nothing. Give --temperature.", greedy.task)
        short = next((one for one in asked if 0 < one.options.max_tokens < FEW_TOKENS), None)
        if short and decoding.thinking and decoding.max_gen_toks is None:
            limit = short.options.max_tokens
            logging.warning("%s allows %d tokens, with the thought. For more, give --max_gen_toks.", short.task, limit)


def _device(name: str) -> str:
    """From PyTorch's name. `cuda:0` is the harness's default even without a GPU, so it means the best there is."""
    if not (cuda := re.fullmatch(r"cuda(?::(\d+))?", name)):
        return "gpu" if name == "mps" else name
    if int(cuda[1] or 0) == 0:
        return "auto"
    jax.config.update(VISIBLE, cuda[1])
    return "gpu"
