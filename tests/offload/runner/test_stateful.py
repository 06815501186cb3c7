"""Policies with a state, and replayed routes."""

import jax.numpy as jnp
import numpy as np
import pytest
from decoding import answered, ask, limit_positions
from sited import in_memory
from studies import corpus, positions, undrawn
from tiny import K3, close, ids, quiet, squeezed
from variants import draw, favouring, mean_kl, without_reads

from kimi_k3 import Capture, Edit, K3Error, Replay, StatefulPolicy, TopK, forward
from kimi_k3.experiments import ablate
from kimi_k3.offload.generation.drafts import Draft

slow = pytest.mark.slow
CONFIG = in_memory()[0]
POLICY = favouring(CONFIG, bonus=0.2)


def counting(config, scores, count):
    """A token's experts say how many tokens came before it."""
    return (count + jnp.arange(2)[None]) % config.moe.experts, jnp.ones((1, 2)), count + 1


def test_each_sequence_and_layer_has_a_state_which_passes_from_chunk_to_chunk_and_into_decoding():
    prompts, policy = [ids("prompt150"), ids("prompt5")], StatefulPolicy(counting, 3)
    runs = quiet().generate_batch(prompts, max_tokens=4, ignore_eos=True, policy=policy, capture="expert_ids")
    for prompt, run in zip(prompts, runs, strict=True):
        for chosen in run.captured.values():
            assert chosen[:, 0].tolist() == [(3 + n) % 32 for n in range(len(prompt) + 3)]
    assert forward(*in_memory(), prompts[1], policy=policy).routings[-1].ids[:, 0].tolist() == [3, 4, 5, 6, 7]


@slow
def test_it_agrees_with_forward_in_several_passes_and_as_an_arm(tmp_path, monkeypatch):
    prompt = ids("prompt150")
    plain, true = (forward(*in_memory(), prompt, policy=policy).logits for policy in (None, POLICY))
    close(squeezed(0).logits(prompt, policy=POLICY).logits, true, 5e-4)
    undrawn(monkeypatch)
    result = ablate(K3, corpus(tmp_path, [prompt, prompt]), out=tmp_path / "out", arms={"mine": POLICY})
    assert np.mean(positions(result, "mine")["kl"]) == pytest.approx(mean_kl(plain, true), rel=1e-3)
    assert mean_kl(plain, true) > 0.01


@slow
def test_a_rejected_draft_and_a_batch_leave_its_bits(monkeypatch):
    monkeypatch.setattr(Draft, "width", lambda self, streak, most, cost: most)
    alone, model = answered(quiet(), ids(), 14, policy=POLICY), quiet(draft=K3)
    stats = model.runtime.run([drafted := ask(model, ids(), 14, policy=POLICY)])
    assert stats.accepted_tokens < stats.draft_tokens and drafted.scores == alone.scores
    model = quiet()
    model.runtime.run(batch := [ask(model, prompt, 14, policy=POLICY) for prompt in (ids("prompt5"), ids(), ids()[:9])])
    assert batch[1].scores == alone.scores


@slow
def test_a_preempted_request_keeps_its_bits():
    model, prompt = limit_positions(quiet(), 1024), np.resize(ids("prompt150"), 480)
    alone = answered(model, prompt, 40, policy=POLICY)
    requests, was_preempted = [ask(model, prompt, 40, policy=POLICY, headroom=17) for _ in "12"], False
    with model.runtime.submitted(requests) as step:
        while (engine := model.runtime.engine).busy:
            step()
            was_preempted |= any(request.token_ids for request in engine.waiting)
    assert was_preempted and requests[0].scores == requests[1].scores == alone.scores


@slow
def test_the_prefix_cache_and_saved_state_hold_it(tmp_path):
    options = {"max_tokens": 4, "ignore_eos": True, "reuse": True, "capture": ()}
    model, later = quiet(policy=POLICY), quiet(policy=POLICY)
    prompt = [*ids(), *model.generate(ids(), **options).token_ids, 4, 5]
    model.save_state(tmp_path / "state")
    later.load_state(tmp_path / "state")
    warm, loaded = (one.generate(prompt, **options) for one in (model, later))
    cold = quiet(policy=POLICY).generate(prompt, **options)
    assert loaded.stats.cached_tokens == warm.stats.cached_tokens == len(ids()) + 3
    assert loaded.logprobs == warm.logprobs == pytest.approx(cold.logprobs, abs=1e-4)
    other = StatefulPolicy(POLICY.step, POLICY.initial | {"recent": np.ones(32, np.float32)})
    with pytest.raises(K3Error, match="policy"):
        quiet(policy=other).load_state(tmp_path / "state")


@pytest.mark.parametrize(
    ("after", "message"),
    [
        (lambda state: (jnp.append(state, 0),), r"keep its shapes.*float\[3\].*float\[4\]"),
        (lambda state: (state.astype(int),), "keep its shapes and types"),
        (lambda state: ({"mine": state},), "keep its shapes"),
        (lambda state: (), "three things"),
    ],
)
def test_a_state_that_changes_its_form_is_refused_before_any_weight_is_read(after, message):
    policy = StatefulPolicy(lambda config, scores, state: (*TopK()(config, scores), *after(state)), np.zeros(3))
    with without_reads(model := quiet()), pytest.raises(K3Error, match=message):
        model.logits(ids(), policy=policy)


def test_a_replay_holds_the_routes_and_weighs_them_anew():
    model, edit = quiet(), Edit.add("mlp_out@0", draw(CONFIG.width, scale=1))
    plain = model.logits(ids())
    close(model.logits(ids(), policy=Replay(plain)).logits, plain.logits, 1e-5)
    held = model.logits(ids(), policy=Replay(plain), edits=edit)
    assert np.array_equal(held.expert_ids, plain.expert_ids)
    assert not np.array_equal(model.logits(ids(), edits=edit).expert_ids, plain.expert_ids)
    assert abs(held.expert_weights - plain.expert_weights).max() > 1e-3
    close(
        held.logits, forward(*in_memory(), ids(), policy=Replay(forward(*in_memory(), ids())), edits=edit).logits, 2e-4
    )
    with pytest.raises(K3Error, match="has 37 tokens, and the prompt has 150"):
        model.logits(ids("prompt150"), policy=Replay(plain))
    with pytest.raises(K3Error, match="has no such routes"):
        Replay(plain.logits)


@slow
def test_a_replay_for_each_prompt_of_a_generation_and_as_an_arm(tmp_path, monkeypatch):
    model, prompts = quiet(), [ids(), ids("prompt5")]
    options = {"max_tokens": 4, "ignore_eos": True, "capture": "expert_ids,expert_weights"}
    fewer = model.generate_batch(prompts, top_k=2, **options)
    again = model.generate_batch(prompts, edits=[[Replay(run)] for run in fewer], **options)
    assert [run.token_ids for run in again] == [run.token_ids for run in fewer]
    undrawn(monkeypatch)
    arms = {"replayed": Replay(model.logits(ids(), top_k=2))}
    result = ablate(K3, corpus(tmp_path, [ids()]), out=tmp_path / "out", top_k=2, arms=arms)
    close(positions(result, "replayed")["kl"], positions(result, "k=2")["kl"], 1e-4)


@slow
def test_a_replay_keeps_each_layers_k_also_past_its_end():
    model, prompt = quiet(), ids("prompt5")
    options = {"max_tokens": 3, "ignore_eos": True, "capture": "expert_weights"}
    true = model.generate(prompt, policy="k@3=8,k@5=1", **options)
    again = model.generate(prompt, policy=Replay(model.logits(prompt, policy="k@3=8,k@5=1")), **options)
    for key, weights in true.captured.items():
        close(again.captured[key], weights, 1e-5)


@slow
def test_routes_that_begin_later_cannot_be_replayed():
    late = [Capture(site, positions=slice(-1, None)) for site in ("expert_ids", "expert_weights")]
    with pytest.raises(K3Error, match="without `positions`"):
        Replay(quiet().generate(ids("prompt5"), max_tokens=2, capture=late))
    state = forward(*in_memory(), ids("prompt5")).state
    with pytest.raises(K3Error, match="at position 5"):
        Replay(forward(*in_memory(), ids("prompt5"), state))
