"""A small vocabulary in the release's format, with K3's splitting pattern and control tokens."""

import base64
import json
from collections.abc import Iterable
from pathlib import Path

import regex
import tokenizers

from kimi_k3.offload.checkpoint.folder import RANKS
from kimi_k3.offload.disk.writing import write_atomically
from kimi_k3.text.chat import CLOSE, END_OF_MESSAGE, OPEN, SEP
from kimi_k3.text.tokenizer import PATTERN

CONTROL = (
    "[BOS]", "[EOS]", END_OF_MESSAGE, OPEN, CLOSE, SEP, "[start_header_id]", "[end_header_id]", "[EOT]",
    "<|media_begin|>", "<|media_content|>", "<|media_end|>", "<|media_pad|>", "<osagent_mode>", "[UNK]", "[PAD]",
)  # fmt: skip


def write_tokenizer(texts: Iterable[str], size: int, folder: Path) -> None:
    """Learn byte-pair merges until there are `size` tokens, control tokens included."""
    # Latin-1 turns each byte into one character, so that the trainer's alphabet is the 256 bytes.
    split = regex.compile(PATTERN, regex.VERSION1).findall
    pieces = ([piece.encode().decode("latin-1") for piece in split(text)] for text in texts)
    alphabet = [chr(byte) for byte in range(256)]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size - len(CONTROL), initial_alphabet=alphabet, max_token_length=16, show_progress=False
    )
    learner = tokenizers.Tokenizer(tokenizers.models.BPE())
    learner.train_from_iterator(pieces, trainer)
    ranks = learner.get_vocab()
    with write_atomically(folder / RANKS) as file:
        for token in sorted(ranks, key=ranks.__getitem__):
            file.write(b"%s %d\n" % (base64.b64encode(token.encode("latin-1")), ranks[token]))
    added = {str(token): {"content": text, "special": True} for token, text in enumerate(CONTROL, len(ranks))}
    names = {"bos_token": "[BOS]", "eos_token": "[EOS]", "pad_token": "[PAD]", "unk_token": "[UNK]"}
    with write_atomically(folder / "tokenizer_config.json") as file:
        file.write(json.dumps({"added_tokens_decoder": added, **names}, indent=1).encode())
