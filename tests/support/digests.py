"""Print a digest of the bits that each back end gives, to show that a change has moved none.

Run it in two checkouts on one machine, and compare the outputs:

    python tests/support/digests.py [jax] [auto] [cuda] [exact] [approx]

`cuda` is the GPU's kernels, which the CPU interprets if there is no GPU.
"""

import hashlib
import sys

import jax
import numpy as np
import pytest
from decoding import forced, forced_logits
from sited import every_edit, in_memory, nudge, sites
from tiny import DATA, NAMES, ids, nvidia, on_instruction_set, quiet, squeezed

from kimi_k3 import Edit, forward

STEPS = [7, 100, 31, 7]


def digest(arrays):
    return hashlib.sha256(b"".join(np.asarray(array).tobytes() for array in jax.tree.leaves(arrays))).hexdigest()[:16]


def decoded(model, requests, **options):
    batch = [forced(model, ids("prompt5"), [token + n for token in STEPS], **options) for n in range(requests)]
    model.runtime.run(batch)
    return [forced_logits(request) for request in batch]


def results(open_model, name):
    """Pairs of a title and some arrays."""
    model, prompt = open_model(quiet), ids("prompt37", name)
    yield "prompts", [result.logits for result in model.logits_batch([ids("prompt150", name), prompt])]
    yield "a token", decoded(model, 1)
    yield "a step of 11", decoded(model, 11)
    yield "paged", decoded(open_model(lambda **options: squeezed(0, **options)), 3)
    if name != NAMES[0]:
        return
    yield "a policy", model.logits(prompt, policy="k=3,share=0.8").logits
    options = {"max_tokens": 3, "ignore_eos": True, "capture": sites(model.config)}
    yield "captures", model.generate(ids("prompt5"), **options).captured
    yield "one edit", model.generate(ids("prompt5"), edits=Edit("attn_out@3", nudge), **options).captured
    yield "every edit", model.logits(prompt, edits=every_edit(model.config)).logits
    wrt = sites(model.config, but=("expert_ids",))
    found = model.gradients(prompt, metric=lambda logits: logits[-1, 7], wrt=wrt)
    yield "gradients", found.gradients
    yield "their values", found.captured


def show(kernels, name, numerics):
    def open_model(load):
        options = {"kernels": "jax"} if kernels == "jax" else {"gpu": nvidia()} if kernels == "cuda" else {}
        backbone = "int8" if numerics == "approx" else "original"
        return load(folder=DATA / name, numerics=numerics, backbone=backbone, **options)

    with pytest.MonkeyPatch.context() as patch:
        if kernels == "cuda":
            on_instruction_set("cuda", patch)
        for title, arrays in results(open_model, name):
            print(kernels, name, numerics, title, digest(arrays), sep="\t", flush=True)
    if kernels != "cuda":
        config, weights = in_memory(name, kernels)
        output = forward(config, weights, ids("prompt37", name), dtype="float32" if numerics == "exact" else "bfloat16")
        print(kernels, name, numerics, "forward", digest(output), sep="\t", flush=True)
    jax.clear_caches()


if __name__ == "__main__":
    chosen = sys.argv[1:]
    for kernels in [word for word in chosen if word in ("jax", "auto", "cuda")] or ["jax", "auto"]:
        for numerics in [word for word in chosen if word in ("exact", "approx")] or ["exact", "approx"]:
            for name in NAMES:
                show(kernels, name, numerics)
