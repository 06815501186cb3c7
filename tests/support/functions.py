"""Arms with users' functions. `data/functions-20bc4ac.json` has what that release stored of them."""

import jax
import jax.numpy as jnp
import numpy as np

from kimi_k3 import Capture, Edit, TopK
from kimi_k3.experiments import Quantize, ablate, capture
from kimi_k3.offload import load

VECTOR = np.linspace(-1, 1, 56, dtype=np.float32)
ROWS = np.outer(np.arange(37, dtype=np.float32), VECTOR)


def without_layer_2(config, scores):
    chosen, weights = TopK()(config, scores)
    return chosen, jnp.where(scores.layer == 2, 0, weights)


RIGHT = {
    "terms": "zero=shared_out@2-3,mask=3:1+4:2,quantize=kda:int2@0-2,quantize=mla:int8",
    "policy": without_layer_2,
    "ready": [
        Edit.add("mlp_out@2", VECTOR, positions=[3, 5]),
        Edit.zero("attn_heads", positions=slice(2, None), index=1),
        Edit.project_out("mlp_out@1-2", {"mlp_out@1": VECTOR, "mlp_out@2": VECTOR + 1}),
        Edit.replace("mlp_out@3", ROWS[3:6], positions=slice(3, 6)),
        Edit.replace("mlp_out@4", ROWS),
    ],
    "by layer": [
        Edit("mlp_out@2", lambda value, at: value * (1 + 0.1 * at.layer)),
        Edit("mlp_out", lambda value, at: value + at.layer / 7 * VECTOR),
        Edit("attn_out@1-2", lambda value, at: 2 * value if at.layer == 2 else value),
        Edit("final", jax.jit(lambda value, at: value + 1)),
    ],
}
WRONG = {
    "key": Edit("mlp_out@3-4", lambda value, at: value + {"3": 5.0}.get(f"{at.layer}", 0.0)),
    "open slice": Edit.replace("mlp_out@3", ROWS[2:], positions=slice(2, None)),
    "range": "quantize=kda:int2@0-2,quantize=kda:int8",
    "rounding": Quantize("kda", np.sign),
}


# The calls that made `data/functions.tar.xz`. Each `scale` makes another function.
MACHINE = {"kernels": "jax", "device": "cpu", "progress": False}
PROMPT = [243, 10, 22, 14, 46]
MESSAGES = [{"role": "user", "content": "Hello"}]


def damping(scale):
    def damped(config, scores):
        chosen, weights = TopK()(config, scores)
        return chosen, scale * weights

    return damped


def steering(scale):
    return Edit("mlp_out@2-3", lambda value, at: value + scale * jnp.tanh(value) * VECTOR)


def run_ablation(model, out, policy=0.9, edit=0.5, others=None):
    arms = {"share=0.7": "share=0.7", "policy": damping(policy), "edit": steering(edit)}
    arms |= {"ready": Edit.add("mlp_out@3", VECTOR)} | (others or {})
    return ablate(model, [{"ids": PROMPT}], out=out, arms=arms, **MACHINE)


def run_capture(model, out, scale=0.5):
    sites = Capture("mlp_out@1-2", reduce=lambda value, at: jnp.linalg.norm(scale * value + VECTOR, axis=-1))
    return capture(model, [{"ids": PROMPT}], out=out, sites=sites, **MACHINE)


def with_functions(model, policy=0.9, edit=0.5):
    return load(model, policy=damping(policy), edits=steering(edit), **MACHINE)


def with_terms(model, terms="share=0.7,mask=3:1"):
    return load(model, policy=terms, **MACHINE)


def save_state(model, out):
    model.generate(PROMPT, max_tokens=1, reuse=True)
    model.save_state(out, MESSAGES)
