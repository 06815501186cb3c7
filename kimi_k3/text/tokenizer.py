"""Text to token ids and back, as Moonshot's tokenizer does it. No BOS or EOS is added."""

import codecs
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial

import tiktoken

from kimi_k3.arguments import checked
from kimi_k3.errors import K3Error

_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
PATTERN = "|".join(
    [
        r"[\p{Han}]+",
        f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
        f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)
# Moonshot's tokenizer cuts text at these lengths, which changes the ids around a cut.
MAX_SLICE = 400_000
MAX_RUN = 25_000
LONG_RUN = re.compile(rf"(?<!\s)\s{{{MAX_RUN},}}|(?<!\S)\S{{{MAX_RUN},}}")


class Tokenizer:
    """Byte-pair encoding over `ranks`, with `control` tokens by spelling. `load_tokenizer` reads both."""

    def __init__(self, ranks: Mapping[bytes, int], control: Mapping[str, int]) -> None:
        if sorted(ranks.values()) != list(range(len(ranks))) or any(bytes([b]) not in ranks for b in range(256)):
            raise K3Error("tiktoken.model is incomplete: it must rank all 256 bytes, and number its tokens from 0.")
        if not all(len(ranks) <= token < len(ranks) + 65_536 for token in control.values()):
            raise K3Error("tokenizer_config.json does not fit tiktoken.model: control ids must follow the ranks.")
        self.size = max(control.values(), default=len(ranks) - 1) + 1
        unnamed = set(range(len(ranks), self.size)) - set(control.values())
        self.control = {**control, **{f"<|reserved_token_{token}|>": token for token in unnamed}}
        self._ranks = dict(ranks)
        self.encoding = tiktoken.Encoding(
            "kimi", pat_str=PATTERN, mergeable_ranks=self._ranks, special_tokens=self.control
        )

    @checked
    def encode(self, text: str, *, special: bool = False) -> list[int]:
        """The ids of `text`. The spelling of a control token stays ordinary text unless `special` is set."""
        return list(self.tokens(text, special))

    def tokens(self, text: str, special: bool = False) -> Iterator[int]:
        """Like `encode`, a slice at a time, so that a long text can be given up early or kept compactly."""
        encode = partial(self.encoding.encode, allowed_special="all") if special else self.encoding.encode_ordinary
        return itertools.chain.from_iterable(map(encode, _pieces(text)))

    def same_ranks(self, other: "Tokenizer") -> bool:
        return self._ranks == other._ranks

    def decode(self, ids: Iterable[int]) -> str:
        return self.to_bytes(ids).decode(errors="replace")

    def to_bytes(self, ids: Iterable[int]) -> bytes:
        """An id that the tokenizer lacks, such as a row that pads the embedding, becomes U+FFFD."""
        return b"".join(
            self.encoding.decode_single_token_bytes(int(token)) if 0 <= token < self.size else "\ufffd".encode()
            for token in ids
        )

    def stream_decoder(self) -> Callable[[Iterable[int], bool], str]:
        """A function from more ids, and whether they are the last, to more text. A token can end inside a character."""
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        return lambda ids, final: decoder.decode(self.to_bytes(ids), final)


def _pieces(text: str) -> Iterator[str]:
    for offset in range(0, len(text), MAX_SLICE):
        piece, start = text[offset : offset + MAX_SLICE], 0
        for run in LONG_RUN.finditer(piece):
            for cut in range(run.start() + MAX_RUN, run.end(), MAX_RUN):
                yield piece[start:cut]
                start = cut
        yield piece[start:]
