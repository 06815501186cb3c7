"""What is asked of the model for one sample, the tokens that it gave, and the row that describes them."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from kimi_k3.experiments.harness import template
from kimi_k3.experiments.harness.decoding import Options
from kimi_k3.experiments.harness.shape_of_reply import Shape, shape_of_reply
from kimi_k3.offload.checkpoint.folder import Checkpoint
from kimi_k3.offload.generation.conversation import chat_stop_ids
from kimi_k3.offload.generation.prompts import Prompt, require_tokenizer
from kimi_k3.offload.generation.request import Request, Sampling
from kimi_k3.offload.runner.spec import RunSpec
from kimi_k3.text import chat
from kimi_k3.text.reply import ChatReader, Reader, TextReader

LOOP_REPEATS = 4  # of one run of tokens, back to back
LOOP_TOKENS = 32  # that they cover together, at least
TEXT = pa.large_string()
SAMPLES = pa.schema(
    {"task": pa.string(), "document": pa.int64(), "repeat": pa.int64()}
    | {"prompt": TEXT, "reasoning": TEXT, "response": TEXT}
    | {"prompt_tokens": pa.int64(), "reasoning_tokens": pa.int64(), "response_tokens": pa.int64()}
    | {"generated_tokens": pa.int64(), "malformed": TEXT}
    | {"finish_reason": pa.string(), "looped": pa.bool_(), "error": pa.string()}
    | {"messages": TEXT, "seed": pa.int64(), "token_ids": pa.large_list(pa.int32())}
)


@dataclass
class Answer:
    """As far as it has come."""

    token_ids: NDArray[np.int32] = field(default_factory=lambda: np.zeros(0, np.int32))
    finish_reason: str = ""  # "stop", "length" or "error"
    error: str = ""


@dataclass(frozen=True, eq=False)
class Asked:
    """One sample of one of the harness's requests."""

    task: str | None
    document: int | None
    repeat: int
    context: str  # as the harness has it
    messages: str | None  # as JSON, if the context is a conversation
    prompt: Prompt  # as far as it fits `max_length`
    tokens_lost: int
    options: Options
    thinks: bool
    seed: int

    def request(self, model: Checkpoint, spec: RunSpec) -> Request:
        """With thinking, it is the request that `Model.chat` makes."""
        sampling = Sampling(self.options.temperature, self.options.top_p, self.seed)
        return Request(self.prompt, spec, self.options.max_tokens, sampling, self._stop_ids(model), self._reader(model))

    def described(self) -> dict[str, Any]:
        """Its columns of SAMPLES."""
        place = {"task": self.task, "document": self.document, "repeat": self.repeat, "seed": self.seed}
        prompt = template.readable(self.context)
        return place | {"prompt": prompt, "prompt_tokens": len(self.prompt.ids), "messages": self.messages}

    def sample(self, model: Checkpoint, answer: Answer) -> dict[str, Any]:
        """A row of SAMPLES. The chat format's tags count as neither reasoning nor response."""
        reader = self._reader(model)
        tokens = answer.token_ids.tolist()
        spoken = sum(reader.push(token).spoken for token in tokens)
        reader.finish()
        tokenizer = require_tokenizer(model)
        shape = shape_of_reply(tokenizer, tokens, self._stop_ids(model)) if self.thinks else Shape(0, False)
        return self.described() | {
            "reasoning": reader.reasoning,
            "response": "" if answer.error else reader.text,
            "reasoning_tokens": shape.reasoning_tokens,
            "response_tokens": 0 if answer.error else spoken,
            "generated_tokens": len(tokens),
            "malformed": tokenizer.decode(tokens) if shape.is_malformed else None,
            "finish_reason": answer.finish_reason,
            "looped": ends_in_a_loop(answer.token_ids),
            "error": answer.error or None,
            "token_ids": answer.token_ids,
        }

    def _stop_ids(self, model: Checkpoint) -> frozenset[int]:
        """Without a thought, the first tag that closes is the response's."""
        if not template.is_chat(self.context):
            return model.stop_ids
        return chat_stop_ids(model) | (set() if self.thinks else {require_tokenizer(model).control[chat.CLOSE]})

    def _reader(self, model: Checkpoint) -> Reader:
        tokenizer, stop_ids = require_tokenizer(model), self._stop_ids(model)
        if self.thinks:
            return ChatReader(tokenizer, True, False, stop_ids, self.options.until)
        return TextReader(tokenizer, stop_ids, self.options.until)


def ends_in_a_loop(tokens: NDArray[np.int32]) -> bool:
    backwards = tokens[::-1]
    periods = 1 + np.flatnonzero(backwards[1 : 1 + len(tokens) // LOOP_REPEATS] == backwards[:1])
    for period in periods.tolist():
        span = max(LOOP_TOKENS, LOOP_REPEATS * period)
        if span <= len(tokens) and np.array_equal(backwards[period:span], backwards[: span - period]):
            return True
    return False
