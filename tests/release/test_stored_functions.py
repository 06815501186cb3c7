"""Studies and saved state know functions by digests. Those of earlier releases hold, if they were right."""

import json
from importlib import metadata

import pytest
from functions import RIGHT, WRONG
from tiny import DATA, quiet

from kimi_k3 import K3Error
from kimi_k3.experiments.sweep.store import Store
from kimi_k3.experiments.sweep.terms import make_arms, name_arms

STORED = json.loads((DATA / "functions-20bc4ac.json").read_text())

pytestmark = pytest.mark.skipif(metadata.version("jax") != STORED["jax"], reason="a study keeps to its version of JAX")


def resume(name, parts, out):
    runtime = quiet(kernels="jax", device="cpu").runtime
    [arm] = make_arms(name_arms([], {name: parts}, {}), runtime.spec, runtime)
    (out / "settings.json").write_text(json.dumps({"arms": [STORED["arms"][name]]}))
    Store(out).require_same({"arms": [arm.describe(runtime.config)]})
    return runtime.variant(arm.spec)


@pytest.mark.parametrize("name", RIGHT)
def test_an_arm_that_was_right_resumes(name, tmp_path):
    assert resume(name, RIGHT[name], tmp_path).digest == STORED["variants"][name]


@pytest.mark.parametrize("name", WRONG)
def test_one_that_may_have_been_wrong_is_refused_with_the_reason(name, tmp_path):
    with pytest.raises(K3Error, match=r"ran them wrongly|other layers|knew a rounding function too little"):
        resume(name, WRONG[name], tmp_path)
