"""Arms with users' functions. `data/functions-20bc4ac.json` has what that release stored of them."""

import jax
import jax.numpy as jnp
import numpy as np

from kimi_k3 import Edit, TopK
from kimi_k3.experiments import Quantize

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
