import jax
import numpy as np
import pytest
from tiny import close

from kimi_k3.kernels import library
from kimi_k3.kernels.cpu import kernels_on
from kimi_k3.mixers.kda import Terms, chunked, delta_rule, recurrent, with_length
from kimi_k3.segments import Segments


def unit(x):
    return with_length(x.astype(np.float32), 1)


def on_the_kernels(memory, terms):
    [memory], read = delta_rule([memory], terms, Segments(len(terms.key)), kernels_on(library.instruction_sets()[0]))
    return memory, read


def definition(memory, terms):
    memory, reads = memory.astype(np.float64), []
    for query, key, value, log_decay, strength in zip(*terms, strict=True):
        memory = np.exp(log_decay.astype(np.float64))[..., None] * memory
        memory = memory + key[..., None] * (strength * (value - np.einsum("hk,hkv->hv", key, memory)))[:, None]
        reads.append(np.einsum("hk,hkv->hv", query, memory))
    return memory, np.stack(reads)


@pytest.mark.parametrize("decays", [(-5, -5), (-5, 0), (-1, 0), (-0.01, 0), (0, 0), (-40, 0)])
@pytest.mark.parametrize("spread", [1, 1e-2, 1e-4])
def test_each_form_equals_the_recurrence_with_nearly_parallel_keys(decays, spread):
    rng, shape = np.random.default_rng(0), (150, 3, 32)
    key = unit(rng.standard_normal(shape[1:]) + spread * rng.standard_normal(shape))
    parts = unit(rng.standard_normal(shape)), key, rng.standard_normal(shape), rng.uniform(*decays, shape)
    terms = Terms(*(np.asarray(part, np.float32) for part in (*parts, rng.uniform(0.9, 1, (150, 3, 1)))))
    memory = rng.standard_normal((3, 32, 32), np.float32)
    for form in (recurrent, chunked, on_the_kernels):
        for actual, desired in zip(jax.jit(form)(memory, terms), definition(memory, terms), strict=True):
            close(actual, desired, 5e-5)
