"""What Apple's two back ends would be asked to compile. They have no float64, sub-byte types or custom calls."""

import re

import jax
import numpy as np
import pytest
from decoding import answered
from programs import watching
from sited import sites
from studies import corpus
from tiny import DATA, K3, close, expected, ids, quiet, standing_in

from kimi_k3.experiments import verify
from kimi_k3.kernels import target
from kimi_k3.offload.generation.prompts import make_prompt, open_image
from kimi_k3.offload.generation.recorders import TraceRecorder
from kimi_k3.offload.machine.compiled import Program
from kimi_k3.policies import Ablation
from kimi_k3.router import TopK

# jax-mps 0.10.11 has a handler for each. jax-metal publishes no list.
ALLOWED = """
    abs add and bitcast_convert broadcast_in_dim case compare concatenate constant convert cosine divide dot_general
    dynamic_slice dynamic_update_slice exponential gather iota is_finite log_plus_one maximum minimum multiply negate
    not or pad power reduce reduce_window remainder reshape return rsqrt scatter select shift_left shift_right_logical
    sign sine slice sort sqrt subtract tanh transpose while xor
"""
TYPES = {"i1", "i8", "ui8", "i32", "ui32", "i64", "ui64", "bf16", "f32"}


@pytest.fixture
def lowered(traced_with, unoptimised):
    """Each program that the test calls, as it would be given to Metal, with its name."""
    traced_with(target, "platform", lambda: "METAL")
    programs = {}

    def lower(program, *arguments, **keywords):
        traced = program.jitted.trace(*arguments, **keywords)
        if traced.jaxpr not in programs and not jax.config.jax_enable_x64:  # a study reduces its logits on the CPU
            programs[traced.jaxpr] = program.name, traced.lower(lowering_platforms=("METAL",)).as_text()

    with watching(lower):
        yield programs


def run(name, policy, **variant):
    model = quiet(DATA / name, gpu="apple", kernels="jax", **variant)
    return answered(model, ids("prompt150", name), 2, policy=policy, recorder=TraceRecorder(0)).scores[0].best


@pytest.mark.filterwarnings("ignore:Some donated buffers")
@pytest.mark.slow
def test_the_portable_path_is_right_and_uses_only_allowed_operations(lowered, tmp_path):
    for name in ("k3-tiny", "linear-tiny", "k31-tiny"):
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
    quiet(gpu="apple", kernels="jax", draft="ngram").generate([1, 2, 3, 1, 2, 3, 1], max_tokens=24, ignore_eos=True)
    with standing_in("apple"):
        options = {"arms": ["approx"], "policy": "share=0.9", "kernels": "jax", "progress": False}
        verify(K3, corpus(tmp_path, [ids("prompt5")]), out=tmp_path / "out", **options)

    names, texts = zip(*lowered.values(), strict=True)
    assert set(names) >= {"attend", "choose", "add_piece", "apply_expert", "add_experts", "lens", "block", "replay"}
    text = "".join(texts)
    operations = set(re.findall(r"(?<![#\w])(?:stablehlo|chlo|mhlo)\.\w+\b(?! =)", text))
    assert operations - {f"stablehlo.{name}" for name in ALLOWED.split()} == set()
    assert set(re.findall(r"tensor<(?:\d+x)*(\w+)>", text)) - TYPES == set()


def test_xlas_options_go_to_the_cpu_and_not_to_apples_plugins(monkeypatch):
    monkeypatch.setattr(jax, "jit", lambda function, compiler_options=None: lambda: compiler_options)
    program = Program(print)
    assert program()["xla_allow_excess_precision"] is False
    monkeypatch.setattr(target, "platform", lambda: "METAL")
    assert program() is None
