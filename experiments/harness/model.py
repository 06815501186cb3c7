"""A model for lm-evaluation-harness. It needs the `eval` extra."""

import hashlib
import inspect
import random
import re
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from absl import logging

from kimi_k3.arguments import checked
from kimi_k3.errors import K3Error, TooLong
from kimi_k3.experiments.harness import template
from kimi_k3.experiments.harness.branches import Pair
from kimi_k3.experiments.harness.cuts import SHORTEN, Cuts
from kimi_k3.experiments.harness.likelihood import Likelihoods
from kimi_k3.experiments.sweep.terms import make_arm
from kimi_k3.offload import load
from kimi_k3.offload.checkpoint.places import NANO, ModelName
from kimi_k3.offload.generation.prompts import make_prompt, require_tokenizer
from kimi_k3.offload.generation.request import Request, Sampling
from kimi_k3.offload.machine.devices import VISIBLE
from kimi_k3.offload.memory.demand import NO_DEMAND, Demand
from kimi_k3.offload.runner.spec import RunSpec, Variant
from kimi_k3.text import chat
from kimi_k3.text.reply import TextReader

try:
    from lm_eval.api.instance import Instance
    from lm_eval.api.model import CacheHook, TemplateLM
    from lm_eval.api.registry import register_model
    from lm_eval.models.utils import normalize_gen_kwargs
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window, simple_parse_args_string
except ModuleNotFoundError as error:
    raise K3Error(f"Task scores need {error.name}. Install the extra: pip install 'kimi-k3-jax[eval]'.") from error

NAME = "kimi-k3"
GENERATION = {"until", "max_gen_toks", "do_sample", "temperature", "top_p"}
SEEDS = 2**32


class Asked(NamedTuple):
    """A request for a generation."""

    ids: list[int]  # those that fit `max_length`
    tokens_lost: int
    options: dict[str, Any]
    is_chat: bool
    seed: int


@register_model(NAME)
class HarnessModel(TemplateLM):
    """Takes the options of `load`. A `policy` is a function, or an arm's terms such as `k=8,share=0.7`.

    lm_eval.simple_evaluate(HarnessModel("Kimi-K3", top_k=8), tasks=["arc_easy"])
    """

    @checked
    def __init__(
        self,
        model: ModelName = NANO,
        *,
        pretrained: ModelName | None = None,  # the harness's usual word for the model
        policy: Callable[..., Any] | str | None = None,
        max_length: int | None = None,
        batch_size: object = None,  # the harness passes these two; the memory budget sets the batch
        max_batch_size: object = None,
        trust_remote_code: object = None,  # it passes this too; no code of a checkpoint is ever run
        prefix_token_id: int | None = None,
        seed: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if unknown := options.keys() - inspect.signature(load).parameters.keys():
            raise K3Error(f"{min(unknown)} is not an option of this model. It takes those of `load`.")
        options["device"] = _device(str(options.get("device") or "auto"))
        if max_length is not None and max_length < 2:
            raise K3Error(f"max_length must be 2 or more, not {max_length!r}.")
        self.model = load(pretrained or model, **options)
        self._tokenizer = require_tokenizer(self.model.runtime.checkpoint)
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
        return NAME

    def chat_template(self, chat_template: bool | str = False) -> str:
        return "Kimi K3's chat format, without thinking" if chat_template else ""

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        return template.render(chat_history, add_generation_prompt)

    @property
    def eot_token_id(self) -> int:
        return self._tokenizer.control.get("[EOS]", min(self.model.runtime.checkpoint.stop_ids, default=0))

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        return template.encode(self._tokenizer, string) if template.is_chat(string) else self._tokenizer.encode(string)

    def get_model_info(self) -> dict[str, Any]:
        variant = self.model.runtime.variant(self._spec())
        return {"variant": asdict(variant), "policy": self._policy_name, "cuts": asdict(self.cuts)}

    def set_cache_hook(self, cache_hook: CacheHook) -> None:
        """`use_cache` knows an answer by its request alone, and would give one variant's answers for another's."""
        super().set_cache_hook(cache_hook)
        if cache_hook.dbdict is None:
            return
        runtime = self.model.runtime
        variant = runtime.variant(self._spec())
        ours = {"model": runtime.checkpoint.fingerprint(), "max_length": self.max_length}
        ours["prefix_token_id"] = self.prefix_token_id
        theirs = cache_hook.dbdict.setdefault(NAME, ours | {"variant": asdict(variant)})
        differing = [name for name in ours if ours[name] != theirs[name]]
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
        first_seed = self._first_seed()
        asked = [self._ask(request, first_seed + number) for number, request in enumerate(requests)]
        self._note_cuts([one.tokens_lost for one in asked])
        return self._generate(requests, asked) if asked else []

    def _first_seed(self) -> int:
        """Requests take the seeds that follow it. The harness seeds Python's and NumPy's generators for each run."""
        if self._seed is None:
            return random.getrandbits(32) ^ int(np.random.randint(SEEDS, dtype=np.uint32))
        return int.from_bytes(hashlib.sha256(str(self._seed).encode()).digest()[:4])

    def _generate(self, requests: list[Instance], asked: list[Asked]) -> list[str]:
        """For as many requests at a time as the memory holds."""
        spec = self._spec()
        return self._run([self._request(spec, one) for one in asked])

    def _run(self, requests: list[Request], beside: Demand = NO_DEMAND) -> list[str]:
        try:
            self.model.runtime.run(requests, beside)
        except TooLong as error:
            raise TooLong(f"{error} {SHORTEN}") from error
        return [request.reader.text for request in requests]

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

    def _ask(self, request: Instance, seed: int) -> Asked:
        context, given = request.args
        options: Any = normalize_gen_kwargs(given)
        if unknown := options.keys() - GENERATION:
            raise K3Error(f"The generation option {min(unknown)} is not supported.")
        if (room := self.max_length - options["max_gen_toks"]) < 1:
            raise K3Error(f"{options['max_gen_toks']:,} new tokens leave no room for the context. Raise max_length.")
        ids = self.tok_encode(context) or [self.prefix_token_id]
        return Asked(ids[-room:], max(0, len(ids) - room), options, template.is_chat(context), seed % SEEDS)

    def _request(self, spec: RunSpec, asked: Asked) -> Request:
        model = self.model.runtime.checkpoint
        options = asked.options
        temperature = options.get("temperature", 1.0) * options["do_sample"]
        sampling = Sampling(temperature, options.get("top_p", 1.0), asked.seed)
        ends = {self._tokenizer.control[marker] for marker in (chat.CLOSE, chat.END_OF_MESSAGE) if asked.is_chat}
        reader = TextReader(self._tokenizer, model.stop_ids | ends, options["until"])
        prompt = make_prompt(model, asked.ids)
        return Request(prompt, spec, options["max_gen_toks"], sampling, model.stop_ids | ends, reader)


def _device(name: str) -> str:
    """From PyTorch's name. `cuda:0` is the harness's default even without a GPU, so it means the best there is."""
    if not (cuda := re.fullmatch(r"cuda(?::(\d+))?", name)):
        return "gpu" if name == "mps" else name
    if int(cuda[1] or 0) == 0:
        return "auto"
    jax.config.update(VISIBLE, cuda[1])
    return "gpu"
