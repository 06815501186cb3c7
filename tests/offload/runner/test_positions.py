"""Ready edits whose positions count from the prompt's end, or run to the sequence's."""

import numpy as np
import pyarrow.parquet as pq
import pytest
from sited import in_memory
from studies import corpus, undrawn
from tiny import K3, close, ids, quiet

from kimi_k3 import Capture, Edit, K3Error, forward
from kimi_k3.experiments import ablate
from kimi_k3.experiments.harness.branches import Pair
from kimi_k3.experiments.harness.likelihood import Likelihoods

SITE = "mlp_out@2"
VECTOR = np.linspace(-3, 3, 56, dtype=np.float32)
OPTIONS = {"max_tokens": 3, "ignore_eos": True}


def zeroed(run):
    return np.flatnonzero(~run.captured[SITE].any(axis=1)).tolist()


def steer(positions):
    return Edit.add(SITE, VECTOR, positions=positions)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("positions", "short", "long"),
    [
        (-1, [4], [129]),
        ([0, -3], [0, 2], [0, 127]),
        (slice(-3, None, 2), [2, 4, 6], [127, 129, 131]),
        (slice(-6, -3), [0, 1], [124, 125, 126]),
    ],
)
def test_each_prompt_of_a_batch_has_its_own_end(positions, short, long):
    edit = Edit.zero(SITE, positions=positions)
    runs = quiet().generate_batch([ids("prompt5"), ids("prompt150")[:130]], edits=edit, capture=SITE, **OPTIONS)
    assert list(map(zeroed, runs)) == [short, long]


@pytest.mark.slow
@pytest.mark.parametrize("positions", [slice(2, None), slice(None, None, 3), slice(-4, None), slice(1, -1), [-1, 3]])
def test_values_are_for_the_positions_or_for_the_whole_sequence(positions):
    model = quiet()
    plain = model.logits(ids(), capture=SITE).captured[SITE]
    other = np.random.default_rng(0).standard_normal(plain.shape, np.float32)
    wanted = plain.copy()
    wanted[positions] = other[positions]
    for values in (other[positions], other):
        edit = Edit.replace(SITE, values, positions=positions)
        np.testing.assert_array_equal(model.logits(ids(), edits=edit, capture=SITE).captured[SITE], wanted)


def test_a_generations_own_values_at_an_open_slice_change_nothing():
    """They have as many rows as the prompt has tokens."""
    model = quiet()
    plain = model.generate(ids(), capture=[Capture(SITE, positions=slice(2, None)), "final"], **OPTIONS)
    edit = Edit.replace(SITE, plain.captured, positions=slice(2, None))
    again = model.generate(ids(), edits=edit, capture="final", **OPTIONS)
    np.testing.assert_array_equal(again.captured["final"], plain.captured["final"])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda: steer(-38), "for position -38, and the prompt has 37 tokens"),
        (lambda: steer(slice(None, -37)), "and the prompt has 37 tokens"),
        (lambda: steer([False, True]), "positions must be"),
        (lambda: steer(np.array([False, True])), "positions must be"),
        (lambda: steer([]), "`positions` are empty"),
        (lambda: steer(n for n in (1, 2)), "positions must be"),
        (
            lambda: Edit.replace(SITE, np.ones((20, 56)), positions=slice(2, None)),
            "their positions are 35",
        ),
        (lambda: Edit.replace(SITE, np.ones((20, 56)), positions=-1), "20 rows, and their positions are 1 "),
    ],
)
def test_mistakes(edit, message):
    with pytest.raises(K3Error, match=message):
        quiet().logits(ids(), edits=edit())


@pytest.mark.slow
def test_a_cached_or_saved_prefix_serves_only_prompts_that_end_where_it_did(tmp_path):
    long = ids("prompt150")
    model = quiet(edits=steer(-1))

    def cached(prompt):
        run = model.generate(prompt, reuse=True, **OPTIONS)
        assert run.token_ids == quiet().generate(prompt, edits=steer(len(prompt) - 1), **OPTIONS).token_ids
        return run.stats.cached_tokens

    assert [cached(long[:140]), cached(long[:140]), cached(long)] == [0, 140, 128]
    model.save_state(tmp_path / "state")
    (model := quiet(edits=steer(-1))).load_state(tmp_path / "state")
    assert [cached(long[:145]), cached(long)] == [128, 150]


@pytest.mark.slow
def test_drafts_gradients_and_forward():
    prompt, last = np.resize(ids("prompt5"), 20), 19
    options = {"max_tokens": 8, "ignore_eos": True, "capture": "final"}
    drafted = quiet(draft=K3).generate(prompt, edits=steer(-1), **options)
    plain = quiet().generate(prompt, edits=steer(last), **options)
    np.testing.assert_array_equal(drafted.captured["final"], plain.captured["final"])
    back, true = (
        quiet().gradients(prompt, metric=lambda logits: logits[-1, 3], wrt="embedding", edits=steer(at))
        for at in (-1, last)
    )
    np.testing.assert_array_equal(back.gradients["embedding"], true.gradients["embedding"])
    close(forward(*in_memory(), prompt, edits=steer(-1)).logits[-1, 3], true.value, 1e-3)


@pytest.mark.slow
def test_in_a_study_the_prompt_is_the_document(tmp_path, monkeypatch):
    undrawn(monkeypatch)
    path = corpus(tmp_path, [ids("prompt5"), ids()])
    result = ablate(K3, path, out=tmp_path / "out", arms={"end": steer(-2)}, progress=False)
    rows = pq.read_table(result.out / "positions.parquet", filters=[("arm", "=", "end")]).to_pylist()
    assert sorted(row["position"] for row in rows if row["kl"] > 1e-9) == [3, 4, 35, 36]
    with pytest.raises(K3Error, match=r"arm 'far' does not suit.*position 37"):
        ablate(K3, path, out=tmp_path / "far", arms={"far": steer(37)}, progress=False)


@pytest.mark.parametrize("rows", [1, 5, 40])
def test_values_for_no_sequence_or_for_the_start_of_one_are_refused_in_a_batch_and_a_study(tmp_path, rows):
    prompts, patch = [ids("prompt5"), ids()], Edit.replace(SITE, np.ones((rows, 56)))
    with pytest.raises(K3Error, match=f"{rows} rows, and the prompt has 37"):
        quiet().logits_batch(prompts, edits=patch)
    with pytest.raises(K3Error, match=f"does not suit.*{rows} rows, and the prompt has 37"):
        ablate(K3, corpus(tmp_path, prompts), out=tmp_path / "out", arms={"patch": patch}, progress=False)


@pytest.mark.slow
def test_in_a_task_the_prompt_is_the_context():
    runtime, tokens = quiet().runtime, ids("prompt150")[:50]

    def scores(positions, *contexts):
        spec = runtime.spec_for(None, None, None, steer(positions))
        (sweep := Likelihoods(runtime, [spec], [Pair(tokens, context) for context in contexts])).run()
        return sweep.logprobs[0].tolist()

    close(scores(-1, 40, 45), scores(39, 40) + scores(44, 45), 1e-4)
