"""How often drafts are right on k3-nano's held-out sample, and what they cost where they are not."""

import time
from dataclasses import dataclass

from kimi_k3.experiments.corpus.reading import read_corpus
from kimi_k3.offload import load
from kimi_k3.offload.checkpoint.places import SAMPLE
from kimi_k3.offload.generation.drafts import NGRAM, Ngrams

PROMPT_TOKENS, NEW_TOKENS = 256, 128


@dataclass
class DraftFigures:
    proposed: int = 0  # positions at which the context gives an n-gram, whether or not it gets a row
    right: int = 0
    drafted: int = 0
    accepted: int = 0
    plain_passes: int = 0
    passes: int = 0
    plain_seconds: float = 0.0
    seconds: float = 0.0


def bench_drafts(prompts: int = 8) -> dict[tuple[str, float], DraftFigures]:
    """The figures by domain and temperature. Each prompt is continued without and with drafts, in turn."""
    plain, drafting = load(progress=False), load(draft=NGRAM, progress=False)
    sample = read_corpus(SAMPLE, plain.runtime.checkpoint, PROMPT_TOKENS, None)
    documents = [document for document in sample if len(document.ids) == PROMPT_TOKENS]
    for model in (plain, drafting):  # compiles
        model.generate([1, 2] * (PROMPT_TOKENS // 2), max_tokens=NEW_TOKENS, ignore_eos=True, temperature=1)
    results = {}
    for domain, temperature in [(domain, temperature) for domain in ("prose", "code") for temperature in (0.0, 1.0)]:
        figures = results[domain, temperature] = DraftFigures()
        own = [document for document in documents if document.domain == domain]
        for document in own[:: max(1, len(own) // prompts)][:prompts]:
            start = time.perf_counter()
            first = plain.generate(document.ids, max_tokens=NEW_TOKENS, ignore_eos=True, temperature=temperature)
            middle = time.perf_counter()
            second = drafting.generate(document.ids, max_tokens=NEW_TOKENS, ignore_eos=True, temperature=temperature)
            figures.plain_seconds += middle - start
            figures.seconds += time.perf_counter() - middle
            figures.drafted += second.stats.draft_tokens
            figures.accepted += second.stats.accepted_tokens
            figures.plain_passes += first.stats.passes
            figures.passes += second.stats.passes
            ngrams, tokens = Ngrams(), document.ids.tolist()
            for token in first.token_ids:
                if ngrams.streak(tokens) is not None:
                    figures.proposed += 1
                    figures.right += ngrams.propose(tokens, 1) == [token]
                tokens.append(token)
    return results
