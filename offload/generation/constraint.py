"""Constrained decoding: which tokens may come next, so that a reply fits its schemas."""

import contextlib
import copy
import weakref
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from llguidance import LLMatcher
from llguidance.tiktoken import lltokenizer_from_encoding
from numpy.typing import NDArray

from kimi_k3.errors import ConstraintError, K3Error
from kimi_k3.offload.generation.schemas import reason_in
from kimi_k3.text import chat
from kimi_k3.text.grammar import Rules, reply_grammar
from kimi_k3.text.tokenizer import Tokenizer

_TRIES = weakref.WeakKeyDictionary[Tokenizer, Any]()  # llguidance's index of a vocabulary takes a second to make


class Constraint:
    """Thinking is any text. When it ends, the tags that open the answer are forced, and the grammar begins."""

    def __init__(self, tokenizer: Tokenizer, rules: Rules, thinking: bool, begun: Sequence[int] = ()) -> None:
        """`begun` are the tokens of the answer that the prompt holds already."""
        if tokenizer not in _TRIES:
            end = tokenizer.control[chat.END_OF_MESSAGE]
            _TRIES[tokenizer] = lltokenizer_from_encoding(tokenizer.encoding, n_vocab=tokenizer.size, eos_token=end)
        self._matcher = LLMatcher(_TRIES[tokenizer], reply_grammar(tokenizer, rules), log_level=0)
        self._require_sound()
        if not self._matcher.consume_tokens(list(begun)):
            raise K3Error("The partial message is not the start of a reply that fits tool_choice and response_format.")
        self._ordinary, self._thinking = min(tokenizer.control.values()), thinking
        self._bridge = chat.encode(tokenizer, chat.close_tag("think") + chat.open_tag("response")) * thinking

    def copy(self) -> Self:
        (other := copy.copy(self))._matcher = self._matcher.deep_copy()
        return other

    def allowed(self, vocabulary: int) -> NDArray[np.bool_]:
        mask = np.zeros(vocabulary, bool)
        if self._bridge:
            mask[: self._ordinary * self._thinking] = mask[self._bridge[0]] = True
            return mask
        bits = np.unpackbits(np.frombuffer(self._matcher.compute_bitmask(), np.uint8), bitorder="little")
        self._require_sound()
        mask[: len(bits)] = bits[:vocabulary]
        return mask

    def push(self, token: int) -> None:
        if not self._bridge:
            self._matcher.consume_token(token)
        elif token == self._bridge[0]:
            self._bridge, self._thinking = self._bridge[1:], False

    def forced(self, most: int, vocabulary: int) -> list[int]:
        """The next tokens, as far as there is no choice. They make a draft that is sure to be accepted."""
        ahead, tokens = self.copy(), list[int]()
        with contextlib.suppress(ConstraintError):  # the real step reports it, for this request alone
            while len(tokens) < most and len(choices := np.flatnonzero(ahead.allowed(vocabulary))) == 1:
                tokens.append(int(choices[0]))
                ahead.push(tokens[-1])
        return tokens

    def _require_sound(self) -> None:
        if self._matcher.is_error():
            raise ConstraintError(f"The reply cannot be held to its schema: {reason_in(self._matcher.get_error())}")
