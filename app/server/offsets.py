"""Where each token begins in a completion's text."""

import codecs

from kimi_k3.text.tokenizer import Tokenizer


class Offsets:
    """It decodes as the text is decoded: bytes that are not UTF-8 become U+FFFD, and bare ids have commas between."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._length = 0  # in whole characters

    def add(self, token: int) -> int:
        """Returns the place of the character that holds the token's first byte."""
        if self._tokenizer is None:
            offset = self._length
            self._length += len(f"{token},")
            return offset
        spelled = self._tokenizer.to_bytes([token])
        self._length += len(self._decoder.decode(spelled[:1]))
        unfinished, _ = self._decoder.getstate()
        offset = self._length if unfinished else self._length - 1
        self._length += len(self._decoder.decode(spelled[1:]))
        return offset

    def end_prompt(self) -> None:
        """An echoed prompt is decoded by itself, even if it ends inside a character."""
        self._length += len(self._decoder.decode(b"", final=True))
