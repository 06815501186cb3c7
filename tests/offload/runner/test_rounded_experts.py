"""Each back end rounds weights as it goes, to what a NumPy function gives them on the host."""

from functools import partial

import numpy as np
import pytest
from decoding import forced, forced_logits
from roundings import reference
from tiny import close, ids, nvidia, on_instruction_set, quiet

from kimi_k3.experiments import Quantize
from kimi_k3.experiments.sweep.terms import make_arm
from kimi_k3.kernels import library
from kimi_k3.offload.runner.experts import changed

ON_CPU = library.instruction_sets()[0]


def logits_under(model, *parts):
    """Of a prompt's last token, and of a decoded one."""
    request = forced(model, ids(), [5, 6])
    request.spec = make_arm("rounded", parts, request.spec, model.runtime).spec
    model.runtime.run([request])
    return forced_logits(request)


@pytest.mark.parametrize("backend", [ON_CPU, *(pytest.param(name, marks=pytest.mark.slow) for name in ("jax", "cuda"))])
def test_a_built_in_format_gives_the_logits_of_its_numpy_function(backend, monkeypatch):
    on_instruction_set(backend, monkeypatch)
    model = quiet(gpu=nvidia()) if backend == "cuda" else quiet(device="cpu")
    formats = [("experts", 2, "int3g32"), ("experts", 3, "int4g20"), ("experts", 4, "fp8"), ("shared", 2, "int4")]
    own = [Quantize(kind, partial(reference, name=name), layers=[layer]) for kind, layer, name in formats]
    wanted = logits_under(model, *own)
    assert np.abs(wanted - logits_under(model, "k=4")).max() > 0.01

    if backend != "jax":
        monkeypatch.delattr(changed, "RewrittenExperts")  # which waits for each expert
    found = logits_under(model, *(f"quantize={kind}:{name}@{layer}" for kind, layer, name in formats))
    close(found, wanted, 1e-4 if backend == "cuda" else 0)
