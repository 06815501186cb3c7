"""A sequence's logits depend on nothing but the sequence, the variant and the back end."""

import random
import time

import numpy as np
import pytest
from decoding import forced, forced_logits
from tiny import ids, quiet, squeezed

from kimi_k3.offload.api.settings import make_settings
from kimi_k3.offload.disk.files import File

CHUNK_ROWS = make_settings().chunk_rows
LONG = np.resize(ids("prompt150"), 2 * CHUNK_ROWS + 1)
STEPS = [7, 100, 31, 7]
variants = pytest.mark.parametrize(
    "variant",
    [{"kernels": "auto"}, {"kernels": "jax"}, {"numerics": "approx", "backbone": "int8"}],
    ids=["tuned", "jax", "approx-int8"],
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
