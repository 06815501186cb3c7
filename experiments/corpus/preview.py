"""A document as the model gets it, with its scored tokens marked. That is how a user finds a misreading."""

from typing import Any

import numpy as np

from kimi_k3.experiments.corpus.documents import Document
from kimi_k3.text.tokenizer import Tokenizer

MOST_SPANS = 24
MOST_TOKENS = 512  # of a span. A longer one loses its middle


def preview(document: Document, tokenizer: Tokenizer | None) -> dict[str, Any]:
    """Its text in spans, which are scored and not scored by turns. Nothing predicts the first token."""
    is_scored = document.targets >= 0
    is_scored[0] = False
    starts = [0, *(np.flatnonzero(np.diff(is_scored)) + 1).tolist()]
    decode = tokenizer.stream_decoder() if tokenizer else lambda ids, _: "".join(f"{token} " for token in ids)
    spans = []
    for start, stop in zip(starts[:MOST_SPANS], [*starts[1:], len(is_scored)], strict=False):
        ids = document.ids[start:stop].tolist()
        if len(ids) > MOST_TOKENS:
            opening = decode(ids[: MOST_TOKENS // 2], True)
            text = f"{opening} … {len(ids) - MOST_TOKENS:,} more tokens … {decode(ids[-MOST_TOKENS // 2 :], False)}"
        else:
            text = decode(ids, stop == len(is_scored))
        spans.append({"text": text, "scored": bool(is_scored[start])})
    if starts[MOST_SPANS:]:
        spans.append({"text": f" … {len(is_scored) - starts[MOST_SPANS]:,} more tokens", "scored": False})
    return {"source": document.source, "tokens": len(is_scored), "scored": int(is_scored.sum()), "spans": spans}
