"""Different functions have different fingerprints, and one function has the same in every process."""

import functools
import os
import subprocess
import sys
import threading
import types
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kimi_k3.fingerprint import fingerprint


def defined(source, **names):
    """As in a script."""
    exec(source, namespace := {"__name__": "__main__", **names})
    return namespace["f"]


def scaled(weights, scale):
    return weights * scale


def module_with(**names):
    vars(module := types.ModuleType("settings")).update(names, unused=threading.local())
    return module


@dataclass
class Scale:
    scale: float

    def __call__(self, weights):
        return weights * self.scale


class Slotted:
    __slots__ = ("scale",)

    def __init__(self, scale):
        self.scale = scale

    def apply(self, weights):
        return weights * self.scale


WAYS = {
    "code": lambda n: defined(f"f = lambda w: [x * {n} for x in w]"),
    "closure": lambda n: lambda w: w * n,
    "default": lambda n: lambda w, scale=n: w * scale,
    "keyword": lambda n: lambda w, *, scale=n: w * scale,
    "global": lambda n: defined("f = lambda w: w * scale", scale=n),
    "a helper's global": lambda n: defined("g = lambda w: f(w) * scale['a']\nf = lambda w: g(w)", scale={"a": n}),
    "module": lambda n: defined("f = lambda w: w * settings.scale", settings=module_with(scale=n)),
    "class": lambda n: defined(f"class C:\n scale = {n}\n @staticmethod\n def g(w): return w * C.scale\nf = C()"),
    "array": lambda n: functools.partial(scaled, scale=np.arange(10_000) == 5_000 + n),
    "JAX array": lambda n: functools.partial(scaled, scale=jnp.full(3, n, jnp.bfloat16)),
    "key": lambda n: functools.partial(scaled, scale=jax.random.key(n)),
    "generator": lambda n: np.random.default_rng(n).permutation,
    "named partial": lambda n: functools.update_wrapper(functools.partial(scaled, scale=n), scaled),
    "object": Scale,
    "method": lambda n: Slotted(n).apply,
    "jit": lambda n: jax.jit(lambda w: w * n),
    "vmap": lambda n: jax.vmap(lambda w: w * n),
    "cache": lambda n: functools.cache(lambda w: w * n),
    "vectorize": lambda n: np.vectorize(lambda w: w * n),
    "library": lambda n: [np.sign, np.round, jnp.round][n],
}


@pytest.mark.parametrize("way", WAYS)
def test_it_follows_all_that_a_function_reads(way):
    first, again, other = (fingerprint(WAYS[way](n)) for n in (1, 1, 2))
    assert first == again != other


def test_it_follows_the_environment_and_no_global_that_is_only_an_attributes_name(monkeypatch):
    def with_names(variable, unrelated):
        monkeypatch.setenv("SCALE", variable)
        return fingerprint(defined("f = lambda w: w.max() * float(os.environ['SCALE'])", os=os, max=unrelated))

    assert with_names("1", 1) == with_names("1", 2) != with_names("2", 1)


SCRIPT = """
import logging, numpy as np, jax.numpy as jnp
from jax.numpy import clip
from pathlib import Path
from kimi_k3.fingerprint import fingerprint
NAMES, LOG, FOLDER = {"a", "b", "c"}, logging.getLogger("mine"), Path("out")
def rounding(w, rng=np.random.default_rng(0)):
    LOG.info(FOLDER)
    return clip(np.rint(w), jnp.float32(0), len(NAMES)) if "a" in {"a", "x", "y"} else rounding(w)
print(fingerprint(rounding))
"""


def test_it_is_the_same_in_another_process_and_on_another_line():
    def printed(seed):
        environment = os.environ | {"PYTHONHASHSEED": str(seed)}
        return subprocess.check_output([sys.executable, "-P", "-c", "\n" * seed + SCRIPT], env=environment)

    assert printed(1) == printed(2)
