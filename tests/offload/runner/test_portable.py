"""What Apple's two back ends would be asked to compile. They have no float64, sub-byte types or custom calls."""

import re
import subprocess
import sys

import jax
import numpy as np
import pytest
from decoding import answered
from sited import sites
from tiny import DATA, K3, close, expected, ids, quiet

from kimi_k3.experiments.bench.profile import compiled_stages
from kimi_k3.offload.generation.prompts import make_prompt, open_image
from kimi_k3.offload.generation.recorders import TraceRecorder
from kimi_k3.offload.runner import stages
from kimi_k3.offload.runner.experts import in_plain_jax
from kimi_k3.policies import Ablation
from kimi_k3.router import TopK

# jax-mps 0.10.11 has a handler for each. jax-metal publishes no list.
ALLOWED = """
    abs add and bitcast_convert broadcast_in_dim case compare concatenate constant convert cosine divide dot_general
    dynamic_slice dynamic_update_slice exponential gather iota is_finite log_plus_one maximum minimum multiply negate
    not or pad power reduce reduce_window remainder reshape return rsqrt scatter select shift_left shift_right_logical
    sign sine slice sort sqrt subtract tanh transpose while xor
"""
NOT_PLAIN = ["add", "look_up", "route", "visit_shared"]
TYPES = {"i1", "i8", "ui8", "i32", "ui32", "i64", "ui64", "bf16", "f32"}


class Recorder:
    def __init__(self, stage):
        self.stage, self.programs = stage, {}

    def __getattr__(self, name):
        return getattr(self.stage, name)

    def __call__(self, *arguments, **sites):
        traced = self.stage.trace(*arguments, **sites)
        if traced.jaxpr not in self.programs:
            self.programs[traced.jaxpr] = traced.lower(lowering_platforms=("METAL",)).as_text()
        return self.stage(*arguments, **sites)


@pytest.fixture
def recorders(monkeypatch, unoptimised):
    monkeypatch.setattr(backend, "platform", lambda: "METAL")
    found = {}
    for module, name, stage in compiled_stages():
        if module in (stages, in_plain_jax):
            found[name] = Recorder(stage)
            monkeypatch.setattr(module, name, found[name])
    jax.clear_caches()  # of what was traced for another back end
    yield found
    jax.clear_caches()


def run(name, policy, **variant):
    model = quiet(DATA / name, gpu="apple", kernels="jax", **variant)
    return answered(model, ids("prompt150", name), 2, policy=policy, recorder=TraceRecorder(0)).scores[0].best


@pytest.mark.filterwarnings("ignore:Some donated buffers")
@pytest.mark.slow
def test_the_portable_path_is_right_and_uses_only_allowed_operations(recorders):
    for name in ("k3-tiny", "linear-tiny"):
        logits = quiet(DATA / name, gpu="apple", kernels="jax").logits(ids("prompt150", name)).logits
        close(logits, expected(name)["prompt150.logits"], 1e-3)
        (tokens, logprobs), logits = zip(*run(name, TopK()), strict=True), expected(name)["prompt150.logits"][-1]
        close(logprobs, logits[list(tokens)] - np.logaddexp.reduce(logits), 1e-3)
    run("k3-tiny", Ablation(share=0.7, masked=((1, 0),), random_seed=0), numerics="approx", backbone="int8")
    model = quiet(gpu="apple", kernels="jax")
    model.logits(ids("prompt5"), capture=sites(model.config))
    model.runtime.runner.encode_images(
        list(make_prompt(model.runtime.checkpoint, [285], [open_image(K3 / "image.png")]).images)
    )
    state = stages.copy(stages.init_layer_state(model.config, True, 0, np.dtype(np.float32)))
    stages.repeat_step(state.memory, state.latest, "jax")
    scores = np.ones((1, model.config.moe.experts), np.float32)
    routing = stages.router.Routing(None, None, stages.router.Scores(scores, scores, np.int32(1)))
    replayed = stages.replay(model.config, routing, np.array([[0, 1]], np.int32))
    stages.reweigh(model.config, replayed, scores[:, :2], scores)
    pool = stages.put_columns(np.zeros((2, 2 * scores.size), np.float32), [scores, scores], np.int32(1))
    stages.get_columns(pool, np.int32(1), 1, scores.size, "bfloat16")

    assert [name for name, recorder in recorders.items() if not recorder.programs] == NOT_PLAIN
    text = "".join(program for recorder in recorders.values() for program in recorder.programs.values())
    operations = set(re.findall(r"(?<![#\w])(?:stablehlo|chlo|mhlo)\.\w+\b(?! =)", text))
    assert operations - {f"stablehlo.{name}" for name in ALLOWED.split()} == set()
    assert set(re.findall(r"tensor<(?:\d+x)*(\w+)>", text)) - TYPES == set()


ON_A_MAC = """
import importlib
from unittest import mock
from kimi_k3.kernels import target
from kimi_k3.offload.runner import stages
def noting(function, compiler_options=None, **options):
    return lambda *given: print(compiler_options and compiler_options["xla_allow_excess_precision"])
with mock.patch("sys.platform", "darwin"), mock.patch("jax.jit", noting):
    importlib.reload(stages)
stages.add(1, 2)
backend.platform = lambda: "METAL"
stages.add(1, 2)
"""


def test_on_a_mac_the_cpu_keeps_xlas_options_and_the_gpu_gets_none():
    assert subprocess.check_output([sys.executable, "-P", "-c", ON_A_MAC], text=True).split() == ["False", "None"]
