import functools
import itertools
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest
from decoding import answered, ask
from tiny import DATA, K3, fitted_by, ids, quiet

from kimi_k3 import K3Error
from kimi_k3.offload.generation import drafts, engine
from kimi_k3.offload.generation.drafts import Draft, Ngrams
from kimi_k3.offload.memory import footprint

LENGTH = 9


@functools.cache
def plain(sampling=(), **variant):
    return answered(quiet(**variant), ids("prompt5"), LENGTH, sampling)


@pytest.fixture
def widest(monkeypatch):
    monkeypatch.setattr(Draft, "width", lambda self, streak, most, cost: most)


def proposing(monkeypatch, truth, right):
    """Each draft is right for so many tokens, and then wrong."""

    class Oracle(Ngrams):
        def streak(self, tokens):
            return 0

        def propose(self, tokens, count):
            return [(token + (n >= right)) % 280 for n, token in enumerate(truth[len(tokens) - 5 :][:count])]

    monkeypatch.setattr("kimi_k3.offload.api.loading.Ngrams", Oracle)


@pytest.mark.parametrize(("width", "right"), [(width, right) for width in (1, 2, 3, 4) for right in range(width + 1)])
def test_every_width_and_place_of_rejection_gives_the_same_bits(monkeypatch, widest, width, right):
    proposing(monkeypatch, plain().token_ids, right)
    model = quiet(draft="ngram", draft_tokens=width)
    stats = model.runtime.run([request := ask(model, ids("prompt5"), LENGTH)])
    assert request.scores == plain().scores
    assert stats.passes == 1 + -(-(LENGTH - 1) // (right + 1)) == LENGTH - stats.accepted_tokens


@pytest.mark.slow
@pytest.mark.parametrize(("width", "right"), [(5, 5), (8, 0), (8, 6), (16, 9), (16, 15), (16, 16)])
def test_wide_drafts(monkeypatch, widest, width, right):
    truth = answered(quiet(), ids("prompt5"), 21)
    proposing(monkeypatch, truth.token_ids, right)
    model = quiet(draft="ngram", draft_tokens=width)
    stats = model.runtime.run([request := ask(model, ids("prompt5"), 21)])
    assert request.scores == truth.scores
    assert (stats.passes, stats.draft_tokens >= width) == (1 + -(-20 // (right + 1)), True)


def test_a_draft_is_planned_for_and_gives_way_to_its_request(monkeypatch, widest):
    proposing(monkeypatch, plain().token_ids, 4)
    model, works = quiet(draft="ngram", draft_tokens=4), []

    def without_room_for_drafts(budget, work):
        works.append(work)
        return budget.fit(work) if work.decoding_rows == 1 else None

    fitted_by(model, without_room_for_drafts)
    stats = model.runtime.run([request := ask(model, ids("prompt5"), LENGTH)])
    assert (stats.draft_tokens, request.scores) == (0, plain().scores)
    drafting = next(work for work in works if work.decoding_rows == 5)
    assert drafting.held_bytes - works[-1].held_bytes > footprint.rollback_bytes(model.config, 4)


def test_a_drafts_tokens_divide_the_time_of_their_pass(monkeypatch, widest):
    proposing(monkeypatch, plain().token_ids, 3)
    model = quiet(draft="ngram", draft_tokens=3)
    monkeypatch.setattr(engine, "time", SimpleNamespace(perf_counter=itertools.count().__next__))
    assert model.runtime.run([ask(model, ids("prompt5"), 9)]).seconds_per_token == 1 / 4


def test_a_traced_request_is_not_drafted_for(monkeypatch, widest, tmp_path):
    proposing(monkeypatch, plain().token_ids, 1)
    for name, draft in ("with", "ngram"), ("without", None):
        quiet(draft=draft).generate(ids("prompt5"), max_tokens=6, trace=tmp_path / name)
    assert pq.read_table(tmp_path / "with") == pq.read_table(tmp_path / "without")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sampling", "variant"),
    [((1.5, 0.9, 7), {}), ((), {"numerics": "approx", "backbone": "int8"}), ((), {"kernels": "jax"})],
    ids=["sampled", "approx-int8", "jax"],
)
def test_sampled_tokens_and_other_variants(monkeypatch, widest, sampling, variant):
    truth = plain(sampling, **variant)
    proposing(monkeypatch, truth.token_ids, 2)
    assert answered(quiet(draft="ngram", **variant), ids("prompt5"), LENGTH, sampling).scores == truth.scores


@pytest.mark.parametrize(("sampling", "top_k"), [((), None), ((1.0, 1.0, 3), None), ((), 2)])
def test_a_model_as_the_proposer(widest, sampling, top_k):
    """k3-tiny drafts for itself, and for itself with fewer experts."""
    truth, model = answered(quiet(), ids(), 16, sampling, top_k), quiet(draft=K3)
    stats = model.runtime.run([request := ask(model, ids(), 16, sampling, top_k)])
    assert request.scores == truth.scores
    assert (
        0 < stats.accepted_tokens < stats.draft_tokens if top_k else stats.accepted_tokens == stats.draft_tokens == 12
    )


def test_a_proposer_with_another_vocabulary():
    with pytest.raises(K3Error, match="another vocabulary"):
        quiet("k3-nano", draft=DATA / "linear-tiny")


def test_ngrams_prefer_the_longest_match_and_go_round_a_loop():
    def proposal(text):
        ngrams, tokens = Ngrams(), list(text.encode())
        return None if ngrams.streak(tokens) is None else bytes(ngrams.propose(tokens, 3)).decode()

    assert [proposal(text) for text in ("abc", "abXYZ ab", "wabXYZ ab123 wab", "ababab", "aaa")] == [
        None,
        "XYZ",
        "XYZ",
        "aba",
        "aaa",
    ]


def test_the_width_follows_the_hits_and_the_cost_of_a_row():
    def widths(text, row_cost):
        draft, tokens, found = Draft(Ngrams()), list(text[:2]), []
        for token in text[2:]:
            found.append(len(draft.propose(tokens, 4, lambda rows: 1 + row_cost * (rows - 1))))
            draft.learn([token])
            tokens.append(token)
        return found

    loop, misleading = [1, 2, 3] * 30, [token for n in range(60) for token in (1, 2, 100 + n)]
    assert widths(loop, 0.3)[-1] == 4 and sum(widths(loop, 1)) == 0
    assert sum(widths(misleading, 0.3)) < 5
    assert widths(misleading + loop, 0.3)[-1] == 4


def test_a_row_is_cheaper_where_the_backbone_is_paged():
    plan = quiet(expert_cache=0).runtime.outlook()[1]
    plan = plan.gpu or plan
    paged = type(plan)(plan.budget_bytes, plan.needs, 1, frozenset(), 0)
    alone, shared, resident = (drafts.pass_cost(p, 4, n) for p, n in ((paged, 1), (paged, 4), (plan, 1)))
    assert alone(2) / alone(1) < shared(2) / shared(1) < resident(2) / resident(1)
