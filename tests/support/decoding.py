"""Requests for the engine, compared by the bits of their log-probabilities."""

import numpy as np
from tiny import fitted_by

from kimi_k3.offload.generation.prompts import make_prompt
from kimi_k3.offload.generation.request import Request, Sampling, TeacherForcing


def ask(model, prompt, max_tokens=8, sampling=(), top_k=None, policy=None, **options):
    runtime = model.runtime
    spec = runtime.spec.with_policy(model.config, policy) if policy else runtime.spec.changed(model.config, top_k=top_k)
    return Request(
        make_prompt(runtime.checkpoint, prompt), spec, max_tokens, Sampling(*sampling), **{"logprobs": 3} | options
    )


def answered(model, *arguments, **options):
    model.runtime.run([request := ask(model, *arguments, **options)])
    return request


def forced(model, prompt, following, **options):
    """A request that is made to generate `following`."""
    request = ask(model, prompt, len(following), logprobs=None, **options)
    request.sampling = TeacherForcing(text=(*request.tokens, *following))
    return request


def forced_logits(request):
    """Those that predicted each of its new tokens."""
    return np.stack(list(request.sampling.logits.values()))


def drain(engine):
    while engine.busy:
        engine.step()


def gap(first, second):
    assert first.token_ids == second.token_ids
    return max(abs(ours.logprob - theirs.logprob) for ours, theirs in zip(first.scores, second.scores, strict=True))


def limit_positions(model, most):
    """A budget that holds caches of so many positions in all, on any device."""
    return fitted_by(model, lambda budget, work: budget.fit(work) if sum(work.capacities) <= most else None)
