import json
import shutil
from dataclasses import replace
from pathlib import Path

import mistakes
import numpy as np
import pytest
from command import kimi
from hub import ID
from programs import names_of_programs
from tiny import K3, K31, all_tensors, edit_json, edit_tensor, expected, ids, quiet, shard, single_file

from kimi_k3 import K3Error, forward
from kimi_k3.experiments.doctor import published
from kimi_k3.experiments.doctor.known_answer import PROMPT_IDS, check_known_answer, require_known
from kimi_k3.experiments.doctor.layer_check import judge
from kimi_k3.experiments.doctor.published import LayerFigures, Published
from kimi_k3.offload import download, load_weights
from kimi_k3.offload.checkpoint.folder import read_config


@pytest.fixture
def oracles_figures(monkeypatch):
    """In the place of K3's: those of k3-tiny, from Moonshot's code."""
    experts = [0, *(len(np.unique(layer)) for layer in expected()["prompt37.router_ids"])]
    deviations = expected()["prompt37.hidden"].std(axis=(1, 2), dtype=np.float64)[-9:].tolist()
    embedding = all_tensors(K3)["language_model.model.embed_tokens.weight"][ids()].astype(float).std()
    layers = tuple(map(LayerFigures, experts, deviations, deviations))
    monkeypatch.setattr(published, "K3", Published(read_config(K3), tuple(ids()), float(embedding), layers))


def doctor(model, *flags):
    return kimi("doctor", "--model", model, "--known_answer", *flags)


def test_the_figures_are_the_oracles_and_each_comes_as_its_layer_ends(oracles_figures):
    programs, seen_after = [], []
    with names_of_programs(programs):
        answer = check_known_answer(quiet(layers=9), lambda check: seen_after.append(len(programs)))
    assert (answer.passed, [check.layer for check in answer.layers]) == (True, [None, *range(9)])
    for check in answer.layers:
        assert check.deviation == pytest.approx(check.published_deviation, rel=1e-4)
        assert check.experts == check.published_experts
    assert len(set(seen_after)) == 9


def test_a_folder_with_the_first_layers_is_checked_as_far_as_it_goes(oracles_figures, folder):
    for layer in range(4, 9):
        shard(folder, layer).unlink()
    lacking, asked = doctor(folder), doctor(folder, "--layers", 3)
    assert (lacking.status, "matches in the first 4 layers" in lacking.out) == (1, True)
    assert (asked.status, asked.out.count("  ok   "), "matches in the first 3 layers" in asked.out) == (0, 4, True)
    too_many = doctor(folder, "--layers", 5, "--json")
    assert (too_many.status, json.loads(too_many.out)["known_answer"]) == (1, None)


@pytest.mark.parametrize("stream", [False, True])
def test_an_install_of_the_first_layers_passes(oracles_figures, hub, stream):
    download(ID, layers=3, stream=stream, progress=False)
    run = doctor(ID)
    assert (run.status, "matches in the first 3 layers" in run.out) == (0, True)
    assert kimi("doctor", "--model", ID).status == 0


def test_the_first_layer_that_is_off_is_named(oracles_figures, folder):
    edit_tensor(folder, 2, "self_attn.o_proj.weight", np.zeros_like)
    run = doctor(folder, "--layers", 5)
    assert (run.status, "  OFF  layer 2" in run.out, "DOES NOT MATCH, first at layer 2." in run.out) == (1, True, True)
    report = json.loads(doctor(folder, "--layers", 5, "--json").out)
    assert (report["passed"], report["known_answer"]["first_off"]) == (False, "layer 2")


@pytest.mark.slow
@pytest.mark.parametrize(("favourite", "first_off"), [(17374, None), (17375, "the next token")])
def test_a_whole_model_must_also_know_the_next_token(
    oracles_figures, monkeypatch, reference, tmp_path, favourite, first_off
):
    """A small model with K3's tokenizer, whose head is made to favour one token after the prompt."""
    tensors, folder = all_tensors(K3), tmp_path / "model"
    embedding, head = (next(name for name in tensors if part in name) for part in ("embed_tokens", "lm_head"))
    tensors[embedding] = np.resize(tensors[embedding], (163_840, 56))
    config, weights = load_weights(K3)
    tensors[head] = np.zeros_like(tensors[embedding])
    tensors[head][favourite] = forward(config, weights, np.array(PROMPT_IDS) % config.vocabulary).final_hidden[-1]
    edit_json(single_file(folder, tensors) / "config.json", lambda raw: raw["text_config"].update(vocab_size=163_840))
    for name in ("tiktoken.model", "tokenizer_config.json"):
        shutil.copy(reference / "release" / name, folder)
    monkeypatch.setattr(published, "K3", published.K3._replace(config=read_config(folder)))
    run = doctor(folder, "--json")
    answer = json.loads(run.out)["known_answer"]
    assert (run.status, answer["first_off"], len(answer["layers"])) == (int(bool(first_off)), first_off, 10)
    assert (answer["prompt_ids"], answer["best_ids"][0]) == ([1008, 10484, 318, 15383, 387], favourite)
    assert ("DOES NOT MATCH" in doctor(folder).out) == bool(first_off)


def test_models_and_routing_that_the_figures_are_not_for_are_refused(oracles_figures):
    for model, flags, cause in [
        ("k3-nano", [], "another vocabulary"),
        (K3, ["--top_k", 2], "own routing"),
        (K3, ["--policy", "share=0.7"], "own routing"),
    ]:
        run = doctor(model, *flags)
        assert (run.status, cause in run.err) == (2, True)
    config = read_config(K3)
    for changes, cause in [
        ({"indexer": read_config(K31).indexer}, "K3.1"),
        ({"moe": replace(config.moe, experts=16)}, "pruned"),
        ({"eps": 1e-6}, "other layers or sizes"),
    ]:
        with pytest.raises(K3Error, match=cause):
            require_known(replace(config, **changes), K3)


def test_the_figures_are_for_the_release_and_not_for_its_successor(reference):
    require_known(read_config(reference / "release"), reference)
    with pytest.raises(K3Error, match=r"K3\.1"):
        require_known(read_config(reference / "release31"), reference)


def test_the_sources_two_engines_agree_within_the_tolerance_which_widens_at_the_first_mla_layer():
    k3 = published.K3
    assert (len(k3.ids), len(k3.layers)) == (34, 93)
    assert max(abs(layer.bf16_deviation / layer.deviation - 1) for layer in k3.layers) < 0.01
    for change, first_passing in (0.02, 3), (-0.02, 3), (0.04, 93):
        passed = [judge(k3, number, layer.deviation * (1 + change)).passed for number, layer in enumerate(k3.layers)]
        assert passed == [number >= first_passing for number in range(93)]
    assert not judge(k3, 5, np.nan).passed


@pytest.mark.slow
def test_it_catches_and_misses_the_mistakes_that_the_docs_say():
    page = (Path(__file__).parents[3] / "docs/known-answer.md").read_text()
    rows = [line.strip("| ").split(" | ") for line in page.splitlines()]
    documented = {name: cells for name, *cells in rows if name in mistakes.MISTAKES}
    for name, *cells in mistakes.table():
        assert documented[name][::3] == cells[::3], name
        figures = [[float(cell.rstrip("%")) for cell in own[1::3] + own[2::3]] for own in (documented[name], cells)]
        assert figures[0] == pytest.approx(figures[1], abs=0.11), name
