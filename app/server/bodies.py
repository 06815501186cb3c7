"""The bodies of OpenAI's requests, and the engine's requests that they come to. A field is honoured or refused."""

import itertools
import json
import secrets
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints, model_validator

from kimi_k3.errors import FieldError, K3Error, TooLong
from kimi_k3.images import Image
from kimi_k3.offload.api.service import Service
from kimi_k3.offload.generation.conversation import NEAREST_EFFORTS, Conversation, Message, chat_stop_ids
from kimi_k3.offload.generation.promises import read_choice
from kimi_k3.offload.generation.prompts import Prompt, make_prompt
from kimi_k3.offload.generation.recorders import PromptScorer
from kimi_k3.offload.generation.request import Request, Sampling
from kimi_k3.router import most_k
from kimi_k3.text.reply import plain_reader

MAX_IMAGES = 16
MAX_STOPS, MAX_STOP_LENGTH = 16, 256
MAX_TOP_LOGPROBS = 20
MAX_ITEMS = 65_536  # messages, their parts and their calls, in all
MAX_TOOLS = 1024
MAX_POLICY_LENGTH = 262_144  # enough to mask a quarter of K3's experts
# Fields that are not supported, each with the value that has no effect and so is accepted.
NEUTRAL: dict[str, Any] = {
    "best_of": 1,
    "frequency_penalty": 0,
    "logit_bias": {},
    "modalities": ["text"],
    "presence_penalty": 0,
    "service_tier": "auto",
    "store": False,
    "suffix": "",
}
LABELS = ("metadata", "prompt_cache_key")  # accepted, and ignored

Stop = Annotated[str, StringConstraints(max_length=MAX_STOP_LENGTH)]


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) or (isinstance(value, list) and value and type(value[0]) is int) else value


Listed = BeforeValidator(_listed)
Ids = Annotated[list[int], Field(fail_fast=True)]


def _items(messages: Any) -> int:
    """Counted before they are validated, which for a million would hold up the whole server."""
    if not isinstance(messages, list):
        return 0
    inner = (own for message in messages[:MAX_ITEMS] if isinstance(message, dict) for own in message.values())
    return len(messages) + sum(len(own) for own in inner if isinstance(own, list))


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class StreamOptions(Strict):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Thinking(Strict):
    """Moonshot's field. K3's chat format always keeps earlier thinking."""

    type: Literal["enabled", "disabled"] | None = None
    effort: Effort | None = None
    keep: Literal["all"] | None = None


class TemplateOptions(Strict):
    """vLLM's and SGLang's `chat_template_kwargs`."""

    thinking: bool | None = None
    enable_thinking: bool | None = None
    thinking_effort: Effort | None = None
    reasoning_effort: Effort | None = None


class Body(Strict):
    default_max_tokens: ClassVar[int | None]

    model: str = ""
    n: int = Field(1, ge=1)
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    seed: int | None = None
    stop: Annotated[list[Stop], Field(max_length=MAX_STOPS, fail_fast=True), Listed] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    experts_per_token: int | None = None
    policy: str | None = Field(None, max_length=MAX_POLICY_LENGTH)
    user: Any = None
    safety_identifier: Any = None
    cache_salt: str | None = Field(None, min_length=1)  # vLLM's

    @model_validator(mode="before")
    @classmethod
    def _without_neutral(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        if fields.get("top_k") is not None:
            raise FieldError("top_k", "This field is not supported. For the number of experts, use experts_per_token.")
        if len(fields) > MAX_ITEMS or _items(fields.get("messages")) > MAX_ITEMS:
            raise FieldError("messages", f"A request may have {MAX_ITEMS:,} messages, parts and tool calls in all.")
        neutral = NEUTRAL if "parallel_tool_calls" in cls.model_fields else NEUTRAL | {"parallel_tool_calls": True}
        return {k: v for k, v in fields.items() if not (v is None or k in LABELS or v == neutral.get(k))}

    def requests(self, service: Service) -> list[Request]:
        raise NotImplementedError

    def _salted(self, prompt: Prompt) -> Prompt:
        """A hit in the prefix cache shows in `cached_tokens` and in the time taken, and so confirms a guess."""
        client = [self.user, self.safety_identifier, self.cache_salt]
        return prompt if client == [None] * 3 else replace(prompt, salt=json.dumps(client))

    def _require_few(self, service: Service, prompts: int) -> None:
        if prompts * self.n > service.capacity:
            raise FieldError("n", f"A request may have {service.capacity} choices in all.")

    def _request(self, service: Service, prompt: Prompt, choice: int, max_tokens: int | None, **rest: Any) -> Request:
        length, limit = len(prompt.ids), service.max_context
        if max_tokens is None:
            max_tokens = max(1, min(limit - length, self.default_max_tokens or limit))
        if length + max_tokens > limit:
            raise TooLong(f"{length:,} tokens of prompt and {max_tokens:,} of reply exceed the limit of {limit:,}.")
        config = service.model.config
        if self.experts_per_token is not None and not 1 <= self.experts_per_token <= config.moe.fewest_experts:
            raise FieldError("experts_per_token", f"It must be from 1 to {most_k(config)}.")
        try:
            spec = service.model.runtime.spec_for(None, self.experts_per_token, self.policy, (), files=False)
        except K3Error as error:
            raise FieldError("policy", str(error)) from error
        seed = secrets.randbits(32) if self.seed is None else (self.seed + choice * 0x9E3779B9) % 2**32
        sampling = Sampling(self.temperature, self.top_p, seed) if self.top_p else Sampling()
        return Request(prompt, spec, max_tokens, sampling, reuse=True, **rest)


class ChatBody(Body):
    default_max_tokens = None

    messages: list[Message] = Field(min_length=1)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    reasoning_effort: Effort | None = None
    thinking: Thinking = Thinking()
    chat_template_kwargs: TemplateOptions = TemplateOptions()
    tools: list[dict[str, Any]] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    response_format: dict[str, Any] = {"type": "text"}
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)

    def requests(self, service: Service) -> list[Request]:
        self._require_few(service, 1)
        self._require_forms()
        model, effort = service.model.runtime.checkpoint, self._effort()
        conversation = Conversation(
            messages=self.messages,
            tools=self.tools,
            thinking=effort != "none",
            thinking_effort=NEAREST_EFFORTS.get(effort),
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            response_format=self.response_format,
        )
        if read_choice(self.tool_choice)[0] == "required" and not conversation.all_tools:
            raise FieldError("tool_choice", "There are no tools to call.")
        if len(conversation.image_parts()) > MAX_IMAGES:
            raise FieldError("messages", f"A request may have {MAX_IMAGES} images.")
        prompt = conversation.prompt(model, lambda url, name: Image.from_url(str(url), name), service.max_context)
        prompt = self._salted(prompt)
        options = {"stop_ids": chat_stop_ids(model), "logprobs": self.top_logprobs if self.logprobs else None}
        max_tokens = self.max_completion_tokens or self.max_tokens
        requests = [self._request(service, prompt, choice, max_tokens, **options) for choice in range(self.n)]
        constraint = conversation.constraint(model)
        for request in requests:
            request.reader, request.constraint = conversation.reader(model, self.stop), constraint and constraint.copy()
        return requests

    def _effort(self) -> str:
        """Three fields can set it, and they must agree. A switch that is off overrides an effort."""
        own, template = self.thinking, self.chat_template_kwargs
        switches = {own.type and own.type == "enabled", template.thinking, template.enable_thinking} - {None}
        given = self.reasoning_effort, own.effort, template.thinking_effort, template.reasoning_effort
        efforts = {NEAREST_EFFORTS.get(effort, effort) for effort in given if effort}
        if len(switches) > 1 or len(efforts) > 1 or (True in switches and "none" in efforts):
            raise FieldError("thinking", "reasoning_effort, thinking and chat_template_kwargs contradict each other.")
        return "none" if False in switches else min(efforts, default="max")

    def _require_forms(self) -> None:
        for tool in self.tools:
            function = tool.get("function")
            if tool.get("type") != "function" or not isinstance(function, dict) or not function.get("name"):
                raise FieldError("tools", 'A tool is {"type": "function", "function": {"name": ...}}.')
        kind, schema = self.response_format.get("type"), self.response_format.get("json_schema")
        if kind not in ("text", "json_object", "json_schema") or (kind == "json_schema") != isinstance(schema, dict):
            raise FieldError("response_format", "Its type is text, json_object, or json_schema with a json_schema.")
        if self.top_logprobs and not self.logprobs:
            raise FieldError("top_logprobs", "It needs logprobs to be true.")


class CompletionBody(Body):
    default_max_tokens = 16

    prompt: Annotated[list[str | Ids], Field(min_length=1, max_length=MAX_ITEMS, fail_fast=True), Listed]
    max_tokens: int | None = Field(None, ge=0)
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    echo: bool = False

    def requests(self, service: Service) -> list[Request]:
        self._require_few(service, len(self.prompt))
        model = service.model.runtime.checkpoint
        if self.stop and model.tokenizer is None:
            raise FieldError("stop", "This model has no tokenizer.")
        options = {"stop_ids": model.stop_ids, "logprobs": self.logprobs}
        prompts = [self._salted(make_prompt(model, prompt, (), service.max_context)) for prompt in self.prompt]
        requests = []
        for prompt, choice in itertools.product(prompts, range(self.n)):
            reader = plain_reader(model.tokenizer, model.stop_ids, self.stop)
            requests.append(self._request(service, prompt, choice, self.max_tokens, reader=reader, **options))
            if self.echo and self.logprobs is not None:
                requests[-1].recorder = PromptScorer(prompt.ids, self.logprobs, model.config.vocabulary)
        return requests
