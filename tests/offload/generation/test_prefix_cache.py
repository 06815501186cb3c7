import json
import shutil
import sys
import time

import numpy as np
import pytest
from command import kimi
from decoding import answered, ask, drain, gap
from tiny import K3, edit_json, ids, quiet, replanned, shard

from kimi_k3 import K3Error
from kimi_k3.offload.generation import prefix_cache
from kimi_k3.offload.generation.prompts import Prompt
from kimi_k3.offload.generation.recorders import PromptScorer
from kimi_k3.offload.runner import loop

LONG = ids("prompt150")


def test_the_next_turn_computes_only_its_new_tokens():
    model = quiet()
    first = answered(model, ids(), reuse=True)
    prompt = [*first.tokens, 4, 5, 6]
    second = answered(model, prompt, reuse=True)
    assert second.cached_tokens == first.length - 1
    assert gap(second, answered(model, prompt)) < 1e-3


def test_a_repeated_prompt_and_a_shared_opening_have_the_bits_of_a_cold_run():
    rows = (model := quiet()).runtime.settings.chunk_rows
    long = np.resize(LONG, rows + 22)
    other = np.concatenate([long[: rows + 12], ids()])
    for prompt, cached in [
        (Prompt(long, landmarks=(21, rows + 17)), 0),
        (Prompt(long, landmarks=(21, rows + 17)), rows + 17),
        (Prompt(np.concatenate([long[:21], ids()]), landmarks=(21, 50)), 21),
        (Prompt(long[1:]), 0),
        (Prompt(long[1:]), rows + 21),
        (Prompt(other[1:]), rows),
    ]:
        request = answered(model, prompt, 3, reuse=True)
        assert (request.cached_tokens, request.scores) == (cached, answered(quiet(), prompt, 3).scores)


def test_state_is_not_shared_between_variants_or_without_reuse():
    model = quiet()
    answered(model, ids(), 1, reuse=True)
    assert answered(model, ids(), 1, top_k=2, reuse=True).cached_tokens == answered(model, ids(), 1).cached_tokens == 0
    assert model.generate(ids(), max_tokens=1, reuse=True).stats.passes == 0


def test_kept_state_stays_within_its_limit_and_is_in_the_plan():
    roomy = quiet()
    answered(roomy, ids(), 1, reuse=True)
    limit = int(2.5 * roomy.runtime.engine.prefixes.nbytes)
    model, planned = quiet(prefix_cache=limit), []
    arrange = model.runtime.runner.arrange
    model.runtime.runner.arrange = lambda plan: planned.append(plan.needs.result_bytes) or arrange(plan)
    for start in range(4):
        answered(model, LONG[start : start + 37], 1, reuse=True)
        assert 0 < model.runtime.engine.prefixes.nbytes <= min(limit, planned[-1])
    assert [answered(model, LONG[start : start + 37], 1, reuse=True).cached_tokens for start in (3, 0)] == [37, 0]
    assert (
        not answered(off := quiet(prefix_cache=0), ids(), reuse=True).cached_tokens
        and not off.runtime.engine.prefixes.kept
    )


def test_a_prompt_makes_room_for_its_prefixes_before_it_is_read():
    roomy = quiet()
    answered(roomy, ids(), 1, reuse=True)
    model = quiet(prefix_cache=(limit := int(1.5 * roomy.runtime.engine.prefixes.nbytes)))
    answered(model, LONG[:37], 1, reuse=True)
    with model.runtime.submitted([ask(model, ids(), 2, reuse=True)]) as step:
        step()
        assert [prefix.key.tolist() for prefix in model.runtime.engine.prefixes.kept] == [ids().tolist()]
        step()
        assert 0 < model.runtime.engine.prefixes.nbytes <= limit


def test_a_finished_reply_evicts_what_no_longer_fits():
    roomy = quiet()
    answered(roomy, ids(), 1, reuse=True)
    model = quiet(prefix_cache=int(1.5 * roomy.runtime.engine.prefixes.nbytes))
    answered(model, ids(), 3, reuse=True)
    assert [len(prefix.key) for prefix in model.runtime.engine.prefixes.kept] == [39]


def test_the_least_recently_used_prefix_is_evicted_and_none_is_kept_twice(monkeypatch):
    monkeypatch.setattr(prefix_cache, "MAX_PREFIXES", 3)
    model = quiet()
    for token in (1, 2, 3, 1, 4):
        answered(model, [token], 1, reuse=True)
    (cache := model.runtime.engine.prefixes).add(cache.kept[1])
    assert [prefix.key.tolist() for prefix in cache.kept] == [[3], [4], [1]]


def test_an_opening_that_two_prompts_share_is_kept_for_a_third():
    rows = (model := quiet()).runtime.settings.chunk_rows
    prompts = [np.concatenate([np.resize(LONG, rows + 1), np.full(rows, token)]) for token in (1, 2, 3)]
    assert [answered(model, prompt, 1, reuse=True).cached_tokens for prompt in prompts] == [0, 0, rows]


def test_a_prompt_that_is_scored_is_read_whole():
    model, scorer = quiet(), PromptScorer(ids(), 0, 288)
    answered(model, ids()[:20], 1, reuse=True)
    answered(model, ids(), 1, reuse=True, recorder=scorer)
    assert [score.token for score in scorer.scores] == ids()[1:].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("variant", [{}, {"numerics": "approx", "backbone": "int8"}], ids=["exact", "approx-int8"])
def test_saved_state_gives_the_bits_of_kept_state(tmp_path, variant):
    saving, loading, messages = quiet(**variant), quiet(**variant), [{"role": "user", "content": "é"}]
    prompt = [*answered(saving, LONG, 3, reuse=True).tokens, 9]
    for _ in "12":
        saving.save_state(tmp_path / "state", messages)
    assert loading.load_state(tmp_path / "state") == messages
    assert loading.runtime.engine.prefixes.nbytes == saving.runtime.engine.prefixes.nbytes
    ours, theirs = (answered(model, prompt, reuse=True) for model in (saving, loading))
    assert (theirs.cached_tokens, theirs.scores) == (152, ours.scores)


def test_a_load_that_is_refused_halfway_prints_nothing(tmp_path, capfd, monkeypatch):
    model, unraised = quiet(), []
    monkeypatch.setattr(sys, "unraisablehook", unraised.append)  # which prints, except under pytest
    for start in range(4):
        answered(model, LONG[start:][:20], 1, reuse=True)
    model.save_state(tmp_path / "state")
    for blob in (tmp_path / "state").rglob("d/*"):
        blob.write_bytes(blob.read_bytes()[:9])
    for _ in range(10):
        with pytest.raises(K3Error, match="damaged"):
            model.load_state(tmp_path / "state")
    time.sleep(0.5)  # for any reads that were left under way
    assert (capfd.readouterr().err, unraised) == ("", [])


def test_the_flags_and_what_they_refuse(tmp_path, folder):
    def generate(*flags, model=folder):
        return kimi("generate", "--model", model, "--backbone", "original", "--max_tokens", 2, "--json", *flags)

    state = tmp_path / "state"
    assert generate("--ids", "1,2,3", "--save_state", state).status == 0
    assert json.loads(generate("--ids", "1,2,3,4", "--load_state", state).out)["stats"]["cached_tokens"] == 3
    edit_json(next(shutil.copytree(state, tmp_path / "later").glob("*/*/record/*")), lambda r: r.update(version=99))
    for blob in shutil.copytree(state, tmp_path / "cut").rglob("d/*"):
        blob.write_bytes(blob.read_bytes()[:9])
    for flags, message in [
        (["--load_state", state, "--top_k", 2], "another variant: exact, original backbone, top-4"),
        (["--load_state", state, "--prefix_cache", "1kB"], "Raise --prefix_cache"),
        (["--load_state", tmp_path / "later"], "later version"),
        (["--load_state", tmp_path / "cut"], "damaged"),
        (["--load_state", K3], "no saved state"),
        (["--save_state", folder], "not empty"),
    ]:
        run = generate("--ids", "1", *flags)
        assert run.status == 2 and message in run.err, run.err
    shard(folder, 2).touch()
    with pytest.raises(K3Error, match="another model"):
        quiet(folder).load_state(state)


@pytest.mark.parametrize("room", ["ample", "for one prefix and a copy of KDA's state"])
def test_a_cancelled_prompt_goes_on_from_its_last_whole_pass(monkeypatch, room):
    rows = (model := quiet()).runtime.settings.chunk_rows
    engine = replanned(model, rows_per_pass=rows).runtime.engine
    prompt, size = np.resize(LONG, 4 * rows + 9), engine.budget.prefix_bytes
    if room != "ample":
        engine._prefix_limit = size(3 * rows) + size(0)
    engine.waiting.append(request := ask(model, prompt, 2, reuse=True))
    for _ in range(3):
        engine.step()
    run_layer = loop.run_layer
    with monkeypatch.context() as patch:
        patch.setattr(loop, "run_layer", lambda n, *rest: (run_layer(n, *rest), n == 4 and request.cancelled.set()))
        drain(engine)
    assert (request.finish_reason, [len(prefix.key) for prefix in engine.prefixes.kept]) == ("cancelled", [3 * rows])
    retry = answered(model, prompt, 2, reuse=True)
    assert (retry.cached_tokens, retry.scores) == (3 * rows, answered(quiet(), prompt, 2).scores)
