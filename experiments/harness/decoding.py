"""How a task's answers are generated, where the user has a say over the task's own `generation_kwargs`."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import simple_parse_args_string

from kimi_k3.errors import K3Error
from kimi_k3.offload.generation.conversation import DEFAULT_EFFORT, NEAREST_EFFORTS
from kimi_k3.offload.generation.request import Sampling

GENERATION = {"until", "max_gen_toks", "do_sample", "temperature", "top_p"}
ANSWER_TOKENS = 256  # the harness's limit for a task that names none
THINKING_TOKENS = 32_768  # ours, if the model thinks first


class Options(NamedTuple):
    """Of one request."""

    until: list[str]
    max_tokens: int
    temperature: float
    top_p: float


@dataclass(frozen=True)
class Decoding:
    """What is None is the task's to say."""

    thinking: bool = False
    thinking_effort: str | None = None
    max_gen_toks: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    repeats: int = 1

    def __post_init__(self) -> None:
        if self.thinking_effort is not None and not self.thinking:
            raise K3Error("thinking_effort is for a model that thinks. Give --thinking too.")
        if self.thinking_effort not in (None, *NEAREST_EFFORTS):
            raise K3Error(f"thinking_effort must be low, high or max, not {self.thinking_effort!r:.40}.")
        for name, count in ("max_gen_toks", self.max_gen_toks), ("repeats", self.repeats):
            if count is not None and count < 1:
                raise K3Error(f"{name} must be 1 or more, not {count}.")
        Sampling(self.temperature or 0, 1 if self.top_p is None else self.top_p)  # which checks them

    @property
    def effort(self) -> str | None:
        """K3's own word for it. None without thinking."""
        return NEAREST_EFFORTS[self.thinking_effort or DEFAULT_EFFORT] if self.thinking else None

    def chosen(self) -> dict[str, Any]:
        """Those that are not left as they were, as a study stores them."""
        given = {field.name: value for field in fields(self) if (value := getattr(self, field.name)) != field.default}
        return given | ({"thinking_effort": self.effort} if self.thinking else {})

    def options_for(self, generation_kwargs: dict[str, Any], max_length: int) -> Options:
        default_tokens = min(THINKING_TOKENS, max_length - 1) if self.thinking else ANSWER_TOKENS
        try:
            given: Any = normalize_gen_kwargs(generation_kwargs, default_tokens)
            temperature = float(given.get("temperature", 1.0)) * bool(given["do_sample"])
            top_p = float(given.get("top_p", 1.0))
        except (TypeError, ValueError) as error:
            raise K3Error(f"A generation option is not a number: {error}.") from error
        if unknown := given.keys() - GENERATION:
            raise K3Error(f"The generation option {min(unknown)} is not supported.")
        if not all(isinstance(stop, str) for stop in given["until"]):
            raise K3Error(f"The generation option until is a list of texts, not {given['until']!r:.60}.")
        return Options(
            until=given["until"],
            max_tokens=self.max_gen_toks or given["max_gen_toks"],
            temperature=temperature if self.temperature is None else self.temperature,
            top_p=top_p if self.top_p is None else self.top_p,
        )


def read_gen_kwargs(given: str | Mapping[str, Any] | None) -> dict[str, Any]:
    """As the harness's flag takes them: `temperature=0.7,top_p=0.9`, or JSON."""
    try:
        if not isinstance(given, str):
            return json.loads(json.dumps(dict(given or {})))
        if given.lstrip().startswith("{"):
            return json.loads(given)
        if all("=" in item for item in given.split(",") if item.strip()):
            return simple_parse_args_string(given)
    except (TypeError, ValueError) as error:
        raise K3Error(f"gen_kwargs cannot be read: {error}.") from error
    raise K3Error(f"gen_kwargs is KEY=VALUE,... or JSON, not {given!r:.60}.")
