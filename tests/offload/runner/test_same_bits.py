"""A sequence's logits depend on nothing but the sequence, the variant and the back end."""

import random
import time

import numpy as np
import pytest
from decoding import forced, forced_logits
from tiny import DATA, ids, on_instruction_set, quiet, squeezed

from kimi_k3.kernels import library
from kimi_k3.offload.api.settings import make_settings
from kimi_k3.offload.disk.files import File

CHUNK_ROWS = make_settings().chunk_rows
LONG = np.resize(ids("prompt150"), 2 * CHUNK_ROWS + 1)
STEPS = [7, 100, 31, 7]
variants = pytest.mark.parametrize(
    "variant",
    [
        pytest.param({"kernels": "auto"}, id="tuned"),
        pytest.param({"kernels": "jax"}, id="jax", marks=pytest.mark.slow),
        pytest.param({"numerics": "approx", "backbone": "int8"}, id="approx-int8", marks=pytest.mark.slow),
    ],
)


def all_logits(model, before=(), after=(), room=0):
    """LONG's logits in one pass and then in decoding, with other prompts around it."""
    prompts, place = [*before, LONG, *after], len(before)
    requests = [
        forced(model, prompt, [token + abs(index - place) for token in STEPS]) for index, prompt in enumerate(prompts)
    ]
    requests[place].max_tokens += room
    requests[place].headroom += room
    with model.runtime.submitted(requests) as step:
        while len(requests[place].token_ids) < len(STEPS):
            step()
    return np.concatenate([model.logits_batch(prompts)[place].logits, forced_logits(requests[place])]).tobytes()


@variants
def test_any_budget_cache_and_read_ahead(variant):
    roomy = quiet(**variant)
    bits = all_logits(roomy)
    assert all_logits(roomy) == bits  # now from a warm cache
    for spare, cache, read_ahead in [(0, None, True), (900_000, None, False), (10**8, 0, True), (10**8, 600_000, True)]:
        assert all_logits(squeezed(spare, expert_cache=cache, read_ahead=read_ahead, **variant)) == bits


@variants
def test_any_neighbours_and_capacity(variant):
    bits = all_logits(quiet(**variant))
    assert all_logits(quiet(**variant), before=[ids("prompt37"), [5]], after=[ids("prompt150")]) == bits
    assert all_logits(squeezed(700_000, **variant), before=[ids("prompt150")], room=2000) == bits


def test_any_order_of_arrival(monkeypatch):
    bits, read, rng = all_logits(quiet()), File.read, random.Random(0)
    monkeypatch.setattr(File, "read", lambda *args: time.sleep(rng.choice([0, 0, 0, 0.003])) or read(*args))
    assert all_logits(squeezed(0)) == bits
    assert all_logits(quiet(expert_cache=600_000, read_ahead=True)) == bits


@pytest.mark.slow
@pytest.mark.parametrize("gpu", ["nvidia", "apple"])
def test_any_tier(gpu):
    """Where a GPU is in use, that one is tested."""
    real = make_settings().gpu
    options = {"backbone": "int8", "gpu": None if real else gpu}
    bits = all_logits(roomy := quiet(**options))
    assert all_logits(roomy) == bits
    for on_host, on_gpu, cache in [(0, 0, None), (10**8, 0, None), (0, 10**8, 600_000), (1_500_000, 900_000, None)]:
        assert all_logits(squeezed(on_host, gpu_spare_bytes=on_gpu, expert_cache=cache, **options)) == bits


def test_a_prefix_has_the_bits_that_it_has_in_a_longer_prompt():
    model = quiet()
    np.testing.assert_array_equal(
        model.logits(LONG[: CHUNK_ROWS + 3]).logits, model.logits(LONG).logits[: CHUNK_ROWS + 3]
    )


def assert_any_stack_keeps_the_bits(model):
    """Prompts of each size of chunk, alone and in each size of group; then decoding in each size of group."""
    tokens = np.random.default_rng(0).integers(model.config.vocabulary, size=400, dtype=np.int32)
    whole = model.logits(tokens).logits
    for lengths in [5], [20], [100], [1, 8], [9, 140], [33, 257, 3]:
        for length, result in zip(lengths, model.logits_batch([tokens[:n] for n in lengths]), strict=True):
            np.testing.assert_array_equal(result.logits, whole[:length])
    decoded = set()
    for width in (1, 3, 34):
        model.runtime.run(requests := [forced(model, tokens[:5], [7 + n, 100, 31]) for n in range(width)][::-1])
        decoded.add(forced_logits(requests[-1]).tobytes())
    assert len(decoded) == 1


def test_any_stack_of_rows():
    assert_any_stack_keeps_the_bits(quiet())


@pytest.mark.slow
@pytest.mark.parametrize("kernels", library.instruction_sets())
@pytest.mark.parametrize(
    ("folder", "numerics"), [("k3-nano", "exact"), ("k3-nano", "approx"), (DATA / "linear-tiny", "approx")]
)
def test_any_stack_of_rows_on_each_instruction_set(monkeypatch, kernels, folder, numerics):
    on_instruction_set(kernels, monkeypatch)
    assert_any_stack_keeps_the_bits(quiet(folder, numerics=numerics, device="cpu"))
