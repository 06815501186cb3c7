"""Requests for the engine, compared by the bits of their log-probabilities."""

from kimi_k3.offload.generation.prompts import make_prompt
from kimi_k3.offload.generation.request import Request, Sampling


def ask(model, prompt, max_tokens=8, sampling=(), top_k=None, **options):
    prompt, variant = make_prompt(model.checkpoint, prompt), model.variant_with(None, top_k)
    return Request(prompt, variant, max_tokens, Sampling(*sampling), **{"logprobs": 3} | options)


def answered(model, *arguments, **options):
    model.run([request := ask(model, *arguments, **options)])
    return request


def drain(engine):
    while engine.busy:
        engine.step()


def gap(first, second):
    assert first.token_ids == second.token_ids
    return max(abs(ours.logprob - theirs.logprob) for ours, theirs in zip(first.scores, second.scores, strict=True))
