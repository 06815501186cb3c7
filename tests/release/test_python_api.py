"""Every function, argument and field does what docs/api.md says.

These tests pass unchanged on every release, so they use public names alone and read no message's wording. A new
argument adds its use here.
"""

import ast
import base64
import inspect
import json
import os
import re
import shutil
import subprocess
import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow.parquet as pq
import pytest
from cluster import free_address
from command import kimi
from hub import COMMIT, ID
from safetensors.numpy import load_file
from studies import corpus, positions
from tiny import DATA, K3, K31, add_tokenizer, by_number, close, expected, ids, nvidia, standing_in

from kimi_k3 import (
    Capture,
    Config,
    Edit,
    K3Error,
    LowRank,
    Output,
    Policy,
    Replay,
    Routing,
    Scores,
    StatefulPolicy,
    Tokenizer,
    TokenMetric,
    TopK,
    WeightEdit,
    Weights,
    forward,
    init_state,
    route,
    sample,
    weigh,
)
from kimi_k3.experiments import (
    Pruned,
    Quantize,
    Result,
    ablate,
    attribute,
    capture,
    prune,
    rank_experts,
    routing,
    score_tasks,
    train,
    verify,
    warm,
    write_report,
)
from kimi_k3.offload import (
    Activations,
    Generation,
    Gradients,
    Logits,
    Model,
    Reply,
    Stats,
    Variant,
    download,
    installed_layers,
    load,
    load_prompt,
    load_tokenizer,
    load_weights,
)

pytestmark = pytest.mark.slow

PLAIN = {"kernels": "jax", "device": "cpu", "memory": "8GB", "expert_cache": 0, "read_ahead": False, "devices": 1}
PROMPT, GREEDY, LOGITS = (
    ids("prompt5").tolist(),
    expected()["prompt5.greedy_ids"].tolist(),
    expected()["prompt5.logits"],
)
EXPERT_BYTES, EXPERTS = 3 * 64 * 32 * 17 // 32, 8 * 32
HELLO = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return add_tokenizer(Path(shutil.copytree(K3, tmp_path_factory.mktemp("model") / "tiny")))


@pytest.fixture
def model(tiny):
    return load(tiny, progress=False, **PLAIN)


@pytest.fixture
def documents(tmp_path):
    return corpus(tmp_path, [PROMPT, PROMPT[::-1]])


@pytest.fixture
def quick_to_compile():
    """Like `unoptimised`, for one test."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


def logprobs(logits):
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def two_best(config, scores):
    _, chosen = jax.lax.top_k(scores.selection, 2)
    return chosen, weigh(config, scores, chosen)


def test_the_config_and_the_tokenizer(tiny, model):
    config = Config.from_dict(json.loads((K3 / "config.json").read_text()))
    assert config == model.config
    assert (config.layers, config.width, config.vocabulary, config.max_positions) == (9, 56, 288, 2**20)
    assert (config.moe.experts, config.moe.top_k, config.moe_layers) == (32, 4, tuple(range(1, 9)))
    assert (config.block_size, config.dense_inner_size, config.eps, config.eos_ids) == (4, 136, 1e-5, (282,))
    assert (config.kda_layers, config.situ_caps) == ((0, 1, 2, 4, 5, 6), (4, 25)) and config.kda and config.mla
    assert config.mixers[2:5] == ("kda", "mla", "kda")

    tokenizer = load_tokenizer(tiny)
    assert isinstance(tokenizer, Tokenizer) and tokenizer.control["[EOS]"] == 281 < tokenizer.size
    assert tokenizer.encode("he[EOS]") == model.tokenizer.encode("he[EOS]") == [256, *b"[EOS]"]
    assert tokenizer.encode("he[EOS]", special=True) == [256, 281]
    assert tokenizer.decode([256, 257, 111]) == "hello"
    assert load(K3, progress=False).tokenizer is None


def test_forward(quick_to_compile):
    config, weights = load_weights(K3, kernels="jax")
    output = jax.jit(forward, static_argnames="config")(config, weights, ids())
    assert isinstance(weights, Weights) and isinstance(output, Output)
    for name, values, tolerance in ("logits", output.logits, 1e-3), ("final_hidden", output.final_hidden, 3e-4):
        close(values, expected()[f"prompt37.{name}"], tolerance)
    close(np.stack(output.hidden), expected()["prompt37.hidden"], 2e-5)
    for found, chosen in zip(output.routings, expected()["prompt37.router_ids"], strict=True):
        assert (
            np.sort(found.ids).tolist()
            == np.sort(np.argsort(found.scores.selection)[:, -4:]).tolist()
            == chosen.tolist()
        )
        close(found.weights, weigh(config, found.scores, found.ids), 1e-6)
    assert [int(found.scores.layer) for found in output.routings] == list(config.moe_layers)


def test_state_policies_and_transformations(quick_to_compile):
    """On a model of two layers, which compiles sooner: layer 0, and layer 3 for its MLA and its experts."""
    raw, (_, whole) = json.loads((K3 / "config.json").read_text()), load_weights(K3)
    raw["text_config"]["num_hidden_layers"] = 2
    raw["text_config"]["linear_attn_config"] |= {"kda_layers": [1], "full_attn_layers": [2]}
    config, tokens = Config.from_dict(raw), jnp.array(PROMPT[:4])
    weights = replace(whole, layers=type(whole.layers)(whole.layers[n] for n in (0, 3)))
    assert jax.tree.leaves(weights.final) and jax.tree.leaves(weights.head)

    step = jax.jit(lambda tokens, state: forward(config, weights, tokens, state, policy=two_best))
    first = step(tokens[:2], init_state(config, 4))
    second = step(tokens[2:], first.state)
    assert second.routings[0].ids.shape == (2, 2)
    overflowing = second
    for _ in range(512):  # the capacity is rounded up
        overflowing = step(tokens[2:], overflowing.state)
    assert np.isnan(overflowing.logits).all()

    def total(embedding):
        own = replace(weights, embedding=embedding)
        logits = jax.vmap(lambda row: forward(config, own, row, policy=TopK(2)).logits)(tokens[None])
        return logits[0, -1, 0], logits[0]

    gradient, logits = jax.jit(jax.grad(total, has_aux=True))(weights.embedding)
    close(np.concatenate([first.logits, second.logits]), logits, 1e-3)
    assert set(np.flatnonzero(np.abs(gradient).sum(axis=1))) == set(PROMPT[:4])

    state = init_state(config, 4, jnp.bfloat16)
    rounded = jax.eval_shape(lambda: forward(config, weights, tokens, state, dtype=jnp.bfloat16))
    assert rounded.final_hidden.dtype == jnp.bfloat16 and first.final_hidden.dtype == jnp.float32
    assert jnp.bfloat16 in [leaf.dtype for leaf in jax.tree.leaves(state)]


def test_top_k_weigh_and_sample(model):
    affinity = jnp.zeros((1, 32)).at[0, :3].set(jnp.array([0.1, 0.3, 0.6]))
    scores = Scores(affinity=affinity, selection=affinity.at[0, 0].add(1), layer=jnp.int32(1))
    chosen, weights = TopK(k=2)(model.config, scores)
    assert (chosen.tolist(), TopK().k) == ([[0, 2]], None)
    close(weights, scores.affinity[:, [0, 2]] / 0.7, 1e-6)
    close(weigh(model.config, scores, chosen, keep=jnp.array([[True, False]])), [[1, 0]], 1e-6)

    logits, keys = jnp.log(jnp.array([0.1, 0.5, 0.4])), jax.random.split(jax.random.key(0), 100)
    assert sample(logits, keys[0]) == 1
    assert set(jax.vmap(lambda key: sample(logits, key, temperature=1))(keys).tolist()) == {0, 1, 2}
    assert set(jax.vmap(lambda key: sample(logits, key, temperature=1, top_p=0.8))(keys).tolist()) == {1, 2}


def test_logits(model, tmp_path):
    result = model.logits(PROMPT)
    variant = result.variant
    assert isinstance(model, Model) and isinstance(result, Logits) and isinstance(variant, Variant)
    assert (variant.numerics, variant.backbone, variant.top_k) == ("exact", "original", 4)
    assert (variant.kernels, variant.device, variant.as_released) == ("jax", "cpu", True)
    assert result.input_ids.tolist() == PROMPT and result.stats.passes == 1
    chosen, weights = by_number(result.expert_ids, result.expert_weights)
    assert chosen.tolist() == expected()["prompt5.router_ids"].tolist()
    close(result.logits, LOGITS, 1e-3)
    close(weights, expected()["prompt5.router_weights"], 2e-5)
    result.save(tmp_path / "logits")
    assert load_file(tmp_path / "logits")["logits"].tobytes() == result.logits.tobytes()

    image = (K3 / "image.png").read_bytes()
    for source in K3 / "image.png", image, f"data:image/png;base64,{base64.b64encode(image).decode()}":
        close(model.logits(ids("image"), images=[source]).logits, expected()["image.logits"], 1e-3)
    shown = model.generate(ids("image"), images=[image], max_tokens=1)
    assert shown.token_ids == [expected()["image.logits"][-1].argmax()]


def test_a_variant_for_the_model_or_for_one_call(tiny, capsys):
    fast = load(tiny, numerics="approx", backbone="int8", top_k=2, progress=False)
    wanted, tokens = fast.logits("hello"), fast.generate("hello", max_tokens=2).token_ids
    assert (fast.variant.numerics, fast.variant.backbone, fast.variant.top_k) == ("approx", "int8", 2)
    assert not fast.variant.as_released and wanted.expert_ids.shape == (8, 3, 2)
    assert capsys.readouterr().err == ""

    model = load(tiny, backbone="int8")
    text, listed = model.logits_batch(["hello", [256, 257, 111]], numerics="approx", top_k=2)
    for result in text, listed, model.logits("hello", numerics="approx", top_k=2):
        assert (result.logits.tobytes(), result.variant) == (wanted.logits.tobytes(), fast.variant)
    [batched] = model.generate_batch(["hello"], max_tokens=2, numerics="approx", top_k=2)
    for result in batched, model.generate("hello", max_tokens=2, numerics="approx", top_k=2):
        assert (result.token_ids, result.variant) == (tokens, fast.variant)
    assert (model.variant.numerics, model.variant.top_k) == ("exact", 4)
    assert capsys.readouterr().err


def test_generate_and_its_stats(model):
    pieces = []
    result = model.generate(PROMPT, max_tokens=4, on_text=pieces.append)
    stats = result.stats
    assert isinstance(result, Generation) and isinstance(stats, Stats)
    assert (result.token_ids, result.finish_reason, result.variant) == (GREEDY[:4], "length", model.variant)
    assert "".join(pieces) == result.text == model.tokenizer.decode(GREEDY[:4])
    assert stats.disk_bytes == stats.backbone_bytes + stats.expert_bytes + stats.embedding_bytes < stats.peak_rss_bytes
    assert stats.expert_bytes == stats.expert_demand_reads * EXPERT_BYTES > 0 and stats.passes == 4
    assert stats.expert_hits == stats.expert_read_ahead == stats.expert_read_ahead_wasted == 0
    assert stats.expert_card_hits == stats.link_bytes == stats.link_wasted_bytes == stats.fetched_bytes == 0
    assert stats.cached_tokens == stats.draft_tokens == stats.accepted_tokens == 0
    seconds = stats.load_seconds, stats.prefill_seconds, stats.seconds_per_token
    assert all(isinstance(value, float) for value in (*seconds, stats.backbone_wait_seconds, stats.expert_wait_seconds))


def test_sampling_alone_and_in_a_batch(model, tmp_path):
    texts, trace = defaultdict(str), tmp_path / "trace.parquet"

    def hear(index, text):
        texts[index] += text

    batch = model.generate_batch(
        [PROMPT, "hello"], max_tokens=4, temperature=5, top_p=0.9, seed=1, on_text=hear, trace=trace
    )
    assert [texts[0], texts[1]] == [result.text for result in batch] and batch[0].stats.passes == 4
    assert pq.read_table(trace).num_rows == 8 * (5 + 3 + 2 * 3)
    same, other = (model.generate(PROMPT, max_tokens=4, temperature=5, top_p=0.9, seed=seed) for seed in (1, 2))
    assert GREEDY[:4] != batch[0].token_ids == same.token_ids != other.token_ids
    assert model.generate(PROMPT, max_tokens=4, temperature=5, top_p=1e-6).token_ids == GREEDY[:4]


def test_stop_tokens(folder):
    config = folder / "config.json"
    config.write_text(config.read_text().replace('"eos_token_id": 282', f'"eos_token_id": {GREEDY[0]}'))
    model = load(folder, progress=False, **PLAIN)
    stopped = model.generate(PROMPT, max_tokens=2)
    assert (stopped.token_ids, stopped.finish_reason) == (GREEDY[:1], "stop")
    assert model.generate(PROMPT, max_tokens=2, ignore_eos=True).token_ids == GREEDY[:2]
    assert model.generate_batch([PROMPT], max_tokens=2, ignore_eos=True)[0].token_ids == GREEDY[:2]


def test_saved_state_and_drafts(tiny, model, tmp_path):
    model.generate_batch([PROMPT], max_tokens=2, reuse=True)
    model.save_state(tmp_path / "state", HELLO)
    later = load(tiny, prefix_cache="50MB", draft=tiny, draft_tokens=1, progress=False, **PLAIN)
    assert later.load_state(tmp_path / "state") == HELLO
    for reuse, cached in (True, 6), (False, 0):
        result = later.generate([*PROMPT, *GREEDY[:2]], max_tokens=8, reuse=reuse)
        assert (result.token_ids, result.stats.cached_tokens) == (GREEDY[2:10], cached)
        assert result.stats.passes == 8 - result.stats.accepted_tokens
    with pytest.raises(K3Error):
        load(tiny, prefix_cache=1000, progress=False, **PLAIN).load_state(tmp_path / "state")
    for wrong in {"draft": tmp_path / "absent"}, {"draft": "ngram", "draft_tokens": 17}:
        with pytest.raises(K3Error):
            load(tiny, **wrong)


def test_chat_continues_the_conversations_tokens(tiny, model, tmp_path):
    def continued(**conversation):
        (tmp_path / "chat").write_text(json.dumps({"messages": HELLO, **conversation}))
        prompt = json.loads(kimi("tokenize", "--model", tiny, "--chat", tmp_path / "chat", "--json").out)["token_ids"]
        return model.generate(prompt, max_tokens=4, temperature=0.5, top_p=0.9, seed=3).token_ids

    sampling, thoughts, pieces = {"max_tokens": 4, "temperature": 0.5, "top_p": 0.9, "seed": 3}, [], []
    reply = model.chat(HELLO, thinking_effort="low", on_reasoning=thoughts.append, **sampling)
    assert isinstance(reply, Reply) and (reply.finish_reason, reply.variant) == ("length", model.variant)
    assert reply.token_ids == continued(thinking_effort="low") != continued()
    assert "".join(thoughts) == reply.reasoning == reply.message["reasoning_content"] != ""

    plain = model.chat(HELLO, thinking=False, **sampling).token_ids
    json_object = {"type": "json_object"}
    assert model.chat(HELLO, thinking=False, response_format=json_object, **sampling).text.startswith("{")
    assert continued(thinking=False, response_format=json_object) != plain
    form = {"tools": [{"name": "f"}], "tool_choice": "none"}
    for name, value in form.items():
        reply = model.chat(HELLO, thinking=False, **{name: value}, **sampling)
        assert reply.token_ids == continued(thinking=False, **{name: value}) != plain, name
    assert reply.stats.drive_bytes.keys() == reply.stats.drive_wait_seconds.keys() != set()
    assert model.chat(HELLO, thinking=False, **form, **sampling).token_ids == continued(thinking=False, **form)

    reply = model.chat(HELLO, thinking=False, max_tokens=8, temperature=0, on_text=pieces.append)
    assert "".join(pieces) == reply.text == reply.message["content"] and reply.message["role"] == "assistant"
    stop = next(letter for letter in reply.text if letter.isascii())
    cut = model.chat(HELLO, thinking=False, max_tokens=8, temperature=0, stop=[stop])
    assert (cut.text, cut.finish_reason) == (reply.text.partition(stop)[0], "stop") and cut.stats.cached_tokens
    assert not model.chat(HELLO, thinking=False, max_tokens=1, reuse=False).stats.cached_tokens
    assert model.chat(HELLO, thinking=False, max_tokens=1, top_k=2).variant.top_k == 2

    url = f"data:image/png;base64,{base64.b64encode((K3 / 'image.png').read_bytes()).decode()}"
    parts = {"type": "image", "image": K3 / "image.png"}, {"type": "image_url", "image_url": {"url": url}}
    first, second = (model.chat([{"role": "user", "content": [part]}], thinking=False, **sampling) for part in parts)
    assert first.token_ids == second.token_ids and first.stats.cached_tokens < second.stats.cached_tokens


def test_the_bundled_model_calls_a_tool():
    tools = [{"type": "function", "function": {"name": "get_weather", "parameters": {"city": {"type": "string"}}}}]
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    reply = load(progress=False).chat(messages, tools=tools, temperature=0, top_p=1, seed=0)
    [call] = reply.message["tool_calls"]
    assert (reply.finish_reason, call["function"]["name"]) == ("tool_calls", "get_weather")
    assert json.loads(call["function"]["arguments"]) == {"city": "Paris"}


def test_a_closed_model_refuses_calls():
    with load(K3, progress=False, **PLAIN) as model:
        close(model.logits(PROMPT).logits, LOGITS, 1e-3)
    model.close()
    with pytest.raises(K3Error):
        model.logits(PROMPT)


def test_download_warm_and_preload(hub, model, tmp_path):
    model.generate(PROMPT, max_tokens=1, trace=(trace := tmp_path / "trace.parquet"))
    ranking, routed = rank_experts([trace], model.config), expected()["prompt5.router_ids"]
    for layer, chosen in enumerate(routed, 1):
        counts = np.bincount(chosen.ravel())
        assert counts[ranking[layer]].tolist() == sorted(counts[counts > 0], reverse=True)
    needed = sum(map(len, ranking.values()))

    folder, limit = tmp_path / "install", 20 * EXPERT_BYTES
    found = download(ID, dir=folder, stream=True, disk_cache=limit, revision=COMMIT, connections=2, progress=False)
    assert (found.folders, found.repository, found.revision) == ([str(folder)], ID, COMMIT)
    assert (found.streaming, found.disk_cache_bytes, found.shards, found.whole_shards) == (True, limit, 12, 4)
    assert (found.missing_experts, found.missing_bytes) == (EXPERTS, EXPERTS * EXPERT_BYTES)
    assert found.present_bytes + found.missing_bytes == sum(path.stat().st_size for path in K3.glob("model-*"))
    assert (found.missing, found.damaged, found.cure, found.share) == ([], [], None, None)
    with pytest.raises(K3Error, match="retry_seconds"):
        download(ID, dir=folder, retry_seconds=-1)
    for wrong in {"connections": 17}, {"revision": "absent"}:
        with pytest.raises(K3Error):
            download(ID, **wrong)

    warmed = warm(ID, [trace], fetch=3 * EXPERT_BYTES, progress=False)
    assert (warmed.choices, warmed.experts_past_disk_cache) == (routed.size, needed - 20)
    best = warmed.plan[-1]
    assert best.experts == 3 and best.fetch_bytes == warmed.fetched_bytes == 3 * EXPERT_BYTES
    assert 0 <= best.expected_hit_rate <= best.trace_hit_rate < 1
    assert load(ID, progress=False, **PLAIN).logits(PROMPT).stats.fetched_bytes >= (needed - 3) * EXPERT_BYTES

    found = download(ID, dir=[tmp_path / "a", tmp_path / "b"], num_processes=2, process_id=1, progress=False)
    assert (found.share, found.missing_experts, len(found.folders)) == ([2, 1], EXPERTS // 2, 2)

    cached = load(K3, kernels="jax", expert_cache="100MB", progress=False)
    cached.preload(ranking)
    stats = cached.logits(PROMPT).stats
    assert (stats.expert_hits, stats.expert_demand_reads) == (needed, 0)


def test_ablate(tiny, documents, tmp_path):
    result = ablate(
        tiny,
        documents,
        out=tmp_path / "out",
        top_k=[2],
        arms={"terms": "k=2", "own": two_best},
        generate=2,
        seq_len=3,
        max_tokens=6,
        numerics="approx",
        backbone="int8",
        progress=False,
    )
    assert isinstance(result, Result) and result.out == tmp_path / "out"
    assert result.summary == json.loads((result.out / "summary.json").read_text())
    rows = result.summary["arms"]
    assert [(row["name"], row["top_k"]) for row in rows] == [("k=4", 4), ("k=2", 2), ("terms", 2), ("own", 2)]
    assert {(row["numerics"], row["backbone"]) for row in rows} == {("approx", "int8")}
    assert rows[0]["kl_mean"] == 0 < rows[1]["kl_mean"] == rows[2]["kl_mean"] == pytest.approx(rows[3]["kl_mean"])
    assert max(result.tables["documents"]["tokens"].to_pylist()) == 3 and result.summary["corpus"]["tokens"] <= 6
    assert len(positions(result, "own")["kl"]) == result.summary["corpus"]["tokens"]
    assert result.tables["generations"].num_rows and "positions" not in result.tables
    assert str(result) == result.text and "own" in result.text


def test_verify(tiny, documents, tmp_path):
    result = verify(
        tiny,
        documents,
        out=tmp_path / "out",
        arms=["approx+int8"],
        top_k=2,
        seq_len=3,
        max_tokens=6,
        max_kl=0,
        min_top1=0,
        progress=False,
    )
    rows = [(row["top_k"], row["backbone"], row["replayed_routes"]) for row in result.summary["arms"]]
    assert rows == [(2, "original", False), (2, "int8", False), (2, "int8", True)]
    assert len(result.summary["failures"]) == 2 and result.summary["thresholds"] == {"max_kl": 0, "min_top1": 0}
    assert max(result.tables["documents"]["tokens"].to_pylist()) == 3 and result.summary["corpus"]["tokens"] <= 6
    assert result.tables["layers"].num_rows == 2 * 9


def test_routing(tiny, documents, tmp_path):
    result = routing(
        tiny,
        documents,
        out=tmp_path / "out",
        mask_share=0.5,
        top_k=2,
        seq_len=3,
        max_tokens=6,
        numerics="approx",
        backbone="int8",
        progress=False,
    )
    variant, trace = result.summary["trace"]["variant"], result.out / "trace.parquet"
    assert (variant["numerics"], variant["backbone"], variant["top_k"]) == ("approx", "int8", 2)
    assert max(result.tables["documents"]["tokens"].to_pylist()) == 3 and "trace" not in result.tables
    assert pq.read_table(trace).num_rows == 8 * result.summary["corpus"]["tokens"] <= 8 * 6
    assert len(json.loads((result.out / "mask.json").read_text())["masked"]["1"]) == 16

    again = routing(out=tmp_path / "again", trace=trace, disk_rate="1GB", progress=False)
    assert again.tables["experts"] == result.tables["experts"]
    assert (again.summary["disk_rate"], again.summary["disk_bytes"]) == (10**9, 0)


def joined(model, documents, address):
    """Runs in a new process, since JAX must be joined before it starts."""
    hosts = {"coordinator": address, "num_processes": 1, "process_id": 0}
    load(model, **hosts, **PLAIN).logits(PROMPT).save("logits")
    results = [
        ablate(model, documents, out="ablate", arms=["k=4"], **hosts, **PLAIN),
        verify(model, out="verify", against="logits", **hosts, **PLAIN),
        routing(model, documents, out="routing", **hosts, **PLAIN),
    ]
    print(json.dumps([jax.distributed.is_initialized(), *(result.summary for result in results)]))


def test_one_process_that_coordinates_itself(tiny, documents, tmp_path):
    program = f"""
import json, jax
from kimi_k3.experiments import ablate, routing, verify
from kimi_k3.offload import load
PLAIN, PROMPT = {PLAIN}, {PROMPT}
{inspect.getsource(joined)}
joined({str(tiny)!r}, {str(documents)!r}, {free_address()!r})
"""
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(len(jax.devices("cpu")))}
    printed = subprocess.check_output([sys.executable, "-P", "-c", program], cwd=tmp_path, env=environment, timeout=600)
    is_joined, ablated, verified, routed = json.loads(printed.splitlines()[-1])
    assert is_joined
    close(load_file(tmp_path / "logits")["logits"], LOGITS, 1e-3)
    for summary in ablated, verified, routed:
        assert (summary["processes"], summary["devices"], summary["budget_bytes"]) == (1, 1, 8 * 10**9)
    assert ablated["arms"][0]["kernels"] == routed["trace"]["variant"]["kernels"] == "jax"
    assert verified["arms"][-1]["name"] == "against" and verified["arms"][-1]["logit_error_max"] < 1e-3
    nll = pq.read_table(tmp_path / "ablate/positions.parquet")["nll"].to_pylist()
    close(nll[:4], -logprobs(LOGITS)[range(4), PROMPT[1:]], 1e-3)


def test_a_machine_that_cannot_be_had_is_refused(documents, tmp_path):
    out, card = tmp_path / "out", {"device": "cpu", "device_memory": "8GB"}
    for call in (
        lambda: load(K3, **card),
        lambda: ablate(K3, documents, out=out, **card),
        lambda: verify(K3, documents, out=out, **card),
        lambda: routing(K3, documents, out=out, **card),
        lambda: load(K3, memory="1MB").logits(PROMPT),
        lambda: load(K3, devices=0),
        lambda: load(K3, threads=0),
        lambda: load(tmp_path / "absent"),
    ):
        with pytest.raises(K3Error):
            call()


def test_task_scores(tiny, model):
    pytest.importorskip("lm_eval")
    from lm_eval.api.instance import Instance
    from lm_eval.api.registry import get_model

    from kimi_k3.experiments.harness import HarnessModel

    def asked(kind, *arguments):
        return [Instance(kind, {}, arguments, 0)]

    def direct(tokens, count, **variant):
        return logprobs(model.logits(tokens[:-1], **variant).logits)[range(-count, 0), tokens[-count:]].sum()

    ours = HarnessModel(tiny, batch_size=1, max_batch_size=1, progress=False, **PLAIN)
    assert get_model("kimi-k3") is HarnessModel and ours.get_model_info()["variant"]["kernels"] == "jax"
    close(ours.loglikelihood(asked("loglikelihood", "abc", "de"))[0][0], direct(list(b"abcde"), 2), 1e-3)
    close(ours.loglikelihood_rolling(asked("loglikelihood_rolling", "abc")), [direct([281, *b"abc"], 3)], 1e-3)
    generated = ours.generate_until(asked("generate_until", "abc", {"until": ["never"], "max_gen_toks": 3}))
    assert generated == [model.generate("abc", max_tokens=3).text]

    ours = HarnessModel(tiny, prefix_token_id=7, seed=1, trust_remote_code=True, progress=False, **PLAIN)
    close(ours.loglikelihood_rolling(asked("loglikelihood_rolling", "abc")), [direct([7, *b"abc"], 3)], 1e-3)

    for policy in "k=2", two_best:
        ours = HarnessModel(pretrained=tiny, policy=policy, max_length=3, progress=False, **PLAIN)
        close(ours.loglikelihood(asked("loglikelihood", "abc", "de"))[0][0], direct(list(b"bcde"), 2, top_k=2), 1e-3)


def test_captures_and_edits(tiny):
    edits = [
        Edit.add(site="final", vector=np.ones(56), positions=slice(0, 2)),
        Edit.project_out(site="final", direction=np.eye(56)[0], positions=0),
        Edit.replace(site="final", values=np.full((1, 56), 7), positions=[2]),
        Edit.zero(site="final", index=1, positions=3),
    ]
    twice = Edit(site="final", function=lambda value, at: 2 * value)
    first = Capture(site="final", positions=slice(0, 4), reduce=lambda value, at: value[:, :2], name="two")
    assert (twice.site, callable(twice.function), first.positions.stop, callable(first.reduce), first.name) == (
        "final",
        True,
        4,
        True,
        "two",
    )
    plain = load(tiny, progress=False).logits(PROMPT, capture=first).captured["two"]
    wanted = 2 * np.array([[0, plain[0, 1] + 1], plain[1] + 1, [7, 7], [plain[3, 0], 0]])
    model = load(tiny, progress=False, policy="k=4", edits=edits)
    run = model.logits(PROMPT, policy="k=4", capture=[first, "final"], edits=twice)
    close(run.captured["two"], wanted, 1e-5)
    close(model.unembed(vectors=run.captured["final"]), run.logits, 1e-4)
    close(model.logits_batch([PROMPT], policy="k=4", capture=first, edits=twice)[0].captured["two"], wanted, 1e-5)
    close(
        model.generate_batch([PROMPT], max_tokens=1, policy="k=4", capture=first, edits=twice)[0].captured["two"],
        wanted,
        1e-5,
    )
    reply = model.chat(HELLO, max_tokens=1, policy="share=0.5", capture=first, edits=twice)
    assert (reply.captured["two"][2].tolist(), reply.variant.policy, reply.variant.edits) == (
        [14, 14],
        "share=0.5",
        "final",
    )
    assert reply.variant.digest != run.variant.digest

    config, weights = load_weights(tiny, vision=True)
    prompt, images = load_prompt(model=tiny, prompt=PROMPT, images=[])
    output = forward(
        config, weights, prompt, images=images, capture=[first, "mlp_in@1"], edits=[*edits, twice], start=0
    )
    close(output.captured["two"], wanted, 1e-3)
    policy: Policy = TopK()
    chosen = route(
        config, policy, weights.layers[1].feed_forward.router, output.captured["mlp_in@1"], 1, prompt, prompt * 0
    )
    assert isinstance(chosen, Routing) and (chosen.ids == output.routings[0].ids).all() and weights.vision
    assert (chosen.scores.tokens.tolist(), chosen.scores.positions.tolist()) == (PROMPT, [0] * 5)


def test_gradients_and_the_studies_of_sites(tiny, documents, tmp_path):
    model = load(tiny, progress=False)
    back = model.gradients(prompt=PROMPT, images=(), metric=lambda logits: logits[-1, 3], wrt="final")
    assert isinstance(back, Gradients) and back.value == pytest.approx(LOGITS[-1, 3], abs=1e-3)
    close((back.gradients["final"] * back.captured["final"]).sum(), back.value, 1e-4)
    [same] = model.gradients_batch(
        [PROMPT],
        metric=[lambda logits: logits[-1, 3]],
        wrt="final",
        numerics="exact",
        top_k=None,
        policy="k=4",
        edits=[],
    )
    assert same.value == back.value

    machine = {
        "kernels": "auto",
        "device": "cpu",
        "memory": "8GB",
        "expert_cache": 0,
        "read_ahead": False,
        "devices": 1,
        "device_memory": None,
        "coordinator": None,
        "num_processes": None,
        "process_id": None,
    }
    shared = {
        "top_k": 4,
        "policy": None,
        "seq_len": 4,
        "max_tokens": 4,
        "numerics": "exact",
        "backbone": "original",
        "progress": False,
    }
    written = capture(
        tiny, documents, out=tmp_path / "a", sites="final", positions=0, edits=Edit.zero("final"), **shared, **machine
    )
    assert not load_file(written.out / written.summary["shards"][0])["final"].any()
    shared["max_tokens"] = None
    why = attribute(
        tiny, None, out=tmp_path / "b", prompt=PROMPT, target=3, versus=4, against=None, checks=0, **shared, **machine
    )
    assert why.summary["value"] == pytest.approx(LOGITS[-1, 3] - LOGITS[-1, 4], abs=1e-3)
    for study in (
        lambda: ablate(tiny, documents, out=tmp_path / "c", policy="k=33"),
        lambda: verify(tiny, documents, out=tmp_path / "c", policy="k=33"),
        lambda: routing(tiny, documents, out=tmp_path / "c", policy="k=33"),
    ):
        with pytest.raises(K3Error):
            study()


@pytest.mark.slow
def test_plans(tmp_path):
    given = {"corpus": [{"own": [1, 2, 3]}], "column": "own", "plan": True, "disk_rate": "1GB", "progress": False}
    plans = [ablate(K3, score="all", **given), verify(K3, score="all", **given), attribute(K3, score="all", **given)]
    plans += [routing(K3, **given), capture(K3, sites="final", **given)]
    assert [own.summary["plan"]["tokens"] for own in plans] == [3] * 5


@pytest.mark.slow
def test_how_a_corpus_is_read():
    rows = [{"ids": [1, 2, 3], "page": 1, "mask": [1]}] * 3
    read = {"prompt_column": None, "ignore": ["mask"], "join": True, "seq_len": 5, "plan": True, "progress": False}
    cut = {"stride": 2, "context": 1}
    plans = [ablate(K3, rows, group_by="page", **read, **cut), verify(K3, rows, group_by="page", **read, **cut)]
    plans += [attribute(K3, rows, **read, **cut), routing(K3, rows, **read), capture(K3, rows, sites="final", **read)]
    assert [plan.summary["corpus"]["documents"] for plan in plans] == [3, 3, 3, 2, 2]


@pytest.mark.slow
def test_a_scan_a_rounding_a_report_and_a_pruned_model(tmp_path):
    rows, rounding = (
        [ids("prompt5"), ids("prompt5")[::-1]],
        Quantize(tensors="kda", function=np.round, layers=[1], bits=2),
    )
    assert (rounding.tensors, rounding.function, rounding.layers, rounding.bits) == ("kda", np.round, [1], 2)
    scanned = ablate(
        K3, rows, out=tmp_path / "scan", arms={"own": rounding}, scan="k=2", scan_layers=5, budget="80kB", **PLAIN
    )
    assert scanned.compare("own", "k=4")["kl_mean_difference"][0].as_py() > 0
    assert (
        "schedule.tex" in write_report(scanned.out, out=tmp_path / "paper", compare=[("own", "k=4")]).summary["files"]
    )
    ranked = routing(K3, rows, out=tmp_path / "ranked", mask_by="reap", mask_domain="default", **PLAIN)
    done = prune(K3, ranked.out / "mask.json", out=tmp_path / "pruned", progress=False)
    assert isinstance(done, Pruned) and done.bytes < done.original_bytes
    assert load(done.out).config.moe.experts == done.experts == 24 and not load(done.out).variant.quantized
    assert done.experts_by_layer == dict.fromkeys(range(1, 9), 24) and done.notes


def test_the_first_layers(hub, documents, tmp_path):
    download(ID, layers=3, progress=False)
    assert (installed_layers(ID), installed_layers(K3)) == (3, None)
    model = load(ID, layers=3, progress=False, **PLAIN)
    options = {"numerics": "exact", "top_k": 4, "policy": None, "capture": "block_sum", "edits": ()}
    first = model.activations(PROMPT, images=(), **options)
    [again] = model.activations_batch([PROMPT], **options)
    assert isinstance(first, Activations) and list(first.moe_layers) == [1, 2]
    np.testing.assert_array_equal(np.sort(first.expert_ids), expected()["prompt5.router_ids"][:2])
    np.testing.assert_array_equal(first.captured["block_sum@2"], again.captured["block_sum@2"])
    assert len(routing(ID, documents, out=tmp_path / "routes", layers=2, **PLAIN).tables["layers"]) == 1
    captured = capture(ID, documents, out=tmp_path / "values", sites="mlp_out", layers=1, **PLAIN)
    assert {key for path in captured.out.rglob("*.safetensors") for key in load_file(path) if "@" in key} == {
        "mlp_out@0"
    }


def test_k31():
    model = load(K31, progress=False, **PLAIN)
    result = model.logits(ids("prompt37", "k31-tiny"), policy="index_k=5", capture="index_ids@3,index_scores@3")
    close(result.logits, expected("k31-tiny")["prompt37.logits_index5"], 1e-3)
    assert (model.config.indexer.top_k, result.variant.index_k) == (16, "5@3+7-8")
    assert [result.captured[f"{site}@3"].shape for site in ("index_ids", "index_scores")] == [(37, 5), (37, 37)]


@pytest.mark.slow
def test_a_study_of_tasks(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    (data := tmp_path / "asked.jsonl").write_text('{"text": "hello"}\n' * 3)
    task = {"task": "own", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}}
    task |= {"test_split": "test", "output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"}
    given = {
        "top_k": 2,
        "arms": ["k=1"],
        "policy": "k=3",
        "numerics": "exact",
        "backbone": "original",
        "progress": False,
    }
    form = {"apply_chat_template": False, "system_instruction": None, "num_fewshot": 0, "limit": 2, "max_length": 9}
    found = score_tasks(
        add_tokenizer(folder), tasks=[task], out=tmp_path / "out", include_path=None, seed=1, **given, **form, **PLAIN
    )
    assert [(row["arm"], bool(row["difference"])) for row in found.summary["scores"][:3]] == [
        ("k=3", False),
        ("k=2", True),
        ("k=1", True),
    ]


def test_thinking_in_batches_and_tasks(tmp_path, monkeypatch):
    pytest.importorskip("lm_eval")
    from kimi_k3.experiments.harness import HarnessModel

    sampling = {"temperature": 1.0, "top_p": 0.9}
    decoding = {"thinking": True, "thinking_effort": "low", "max_gen_toks": 6, "repeats": 1}
    monkeypatch.chdir(DATA / "tasks" / "sums")
    study = {"tasks": "sums", "include_path": ".", "limit": 1, "gen_kwargs": {"until": []}, "progress": False}
    plan = score_tasks(plan=True, disk_rate="7GB", expected_tokens=4, **study, **sampling, **decoding).summary["plan"]
    found = score_tasks(out=tmp_path, confirm_run_unsafe_code=False, **study, **sampling, **decoding)
    [sample] = found.tables["samples"].to_pylist()
    assert (plan["tokens"], len(sample["token_ids"])) == (4, 6)

    model = HarnessModel(progress=False, **sampling, **decoding).model
    pieces = []
    streams = {"on_text": lambda _, text: pieces.append(text), "on_reasoning": lambda _, text: pieces.append(text)}
    plain = {"stop": (), "reuse": False, "top_k": None, "policy": None, "capture": (), "edits": ()}
    options = {"max_tokens": 6, "seed": sample["seed"], "thinking_effort": "low"}
    [reply] = model.chat_batch([json.loads(sample["messages"])], **options, **sampling, **streams, **plain)
    assert (reply.token_ids, "".join(pieces)) == (sample["token_ids"], sample["reasoning"] + sample["response"])
    assert len(reply.logprobs) == 6 and reply.stats.state_link_bytes == 0


def test_the_cpu_beside_a_gpu():
    with standing_in(nvidia()), load(K3, cpu_experts=0.25, cpu_shared_experts=True, cpu_split="route") as model:
        assert model.variant.on_cpu.startswith("0.25 of the routed experts and the shared experts")


def test_functions_that_see_more(model, tiny):
    def step(config, scores, seen):
        ids, weights = TopK()(config, scores)
        return ids, weights, seen + scores.input[0]

    policy, reading = (
        StatefulPolicy(step, np.zeros(56, np.float32)),
        Edit("mlp_out@8", lambda _, at: at.values["mlp_in"], reads=["mlp_in"]),
    )
    assert (policy.step, policy.initial.shape, list(reading.reads)) == (step, (56,), ["mlp_in"])
    whole = forward(*load_weights(tiny), jnp.array(PROMPT), policy=policy, capture="mlp_in@1")
    [state] = jax.tree.leaves(whole.routings[0].states)
    close(state, whole.captured["mlp_in@1"].sum(axis=0), 1e-4)
    plain, edited = model.logits_batch([PROMPT, PROMPT], edits=[[], [reading]], capture="mlp_in@8,mlp_out@8")
    np.testing.assert_array_equal(edited.captured["mlp_out@8"], plain.captured["mlp_in@8"])
    np.testing.assert_array_equal(model.logits(PROMPT[::-1], policy=Replay(plain)).expert_ids, plain.expert_ids)


def test_weights_and_their_gradients(model, tiny, tmp_path):
    assert model.weight_names(pattern="lm_*") == ["lm_head"]
    head, double = model.weight(name="lm_head"), WeightEdit("lm_head", lambda weight, name: 2 * weight)
    again = LowRank("lm_head", np.eye(56), head)
    assert (double.pattern, double.function(1, ""), again.name, len(again.a), len(again.b)) == (
        "lm_head",
        2,
        "lm_head",
        56,
        len(head),
    )
    written = prune(tiny, weights={"lm_head": 2 * head}, out=tmp_path / "doubled", progress=False).out
    for run in (
        model.logits(PROMPT, edits=double),
        model.logits(PROMPT, edits=again),
        load(written, **PLAIN).logits(PROMPT),
    ):
        close(run.logits, 2 * LOGITS, 2e-3)

    metric, options = TokenMetric(lambda logits, target, position: logits[target]), {"numerics": "exact", "top_k": 4}
    value, slope = model.value_and_grad(
        lambda gain: [Edit("final", lambda x, at: gain * x)],
        1.0,
        [PROMPT],
        metric=metric,
        policy=None,
        edits=double,
        **options,
    )
    true = 2 * sum(metric.function(row, target, 0) for row, target in zip(LOGITS, PROMPT[1:], strict=False))
    assert [value, slope] == pytest.approx([true, true], abs=1e-2)


def test_training(tiny, tmp_path):
    reading = {"seq_len": 8, "max_tokens": None, "column": None, "prompt_column": None, "ignore": (), "join": False}
    scoring = {"stride": None, "context": 0, "group_by": None, "score": "all", "held_out": 0.34}
    optimiser = {"learning_rate": 0.01, "schedule": "constant", "warmup": 0, "beta1": 0.9, "beta2": 0.99, "clip": 0}
    sizes = {"rank": 2, "alpha": 2, "steps": 2, "epochs": None, "batch_tokens": 20, "weight_decay": 0, "seed": 1}
    variant = {"numerics": "exact", "backbone": "original", "policy": None, "arm": None, "distill": False}
    rows, options = corpus(tmp_path, [[n, *PROMPT[1:]] for n in range(6)]), {"plan": False, "disk_rate": "1GB"}
    result = train(
        tiny,
        rows,
        lora="lm_head",
        out=tmp_path / "out",
        progress=False,
        **reading,
        **scoring,
        **optimiser,
        **sizes,
        **variant,
        **options,
        **PLAIN,
    )
    before, after = result.summary["held_out"]["arms"]
    assert after["perplexity"] < before["perplexity"] and result.tables["steps"].num_rows == 2
    change = load(tiny, adapter=result.summary["adapter"]).weight("lm_head") - load(tiny).weight("lm_head")
    assert np.linalg.matrix_rank(change, tol=1e-4) == 2


def test_every_released_name_and_argument_is_used():
    """By this file's source. A method or a field is known by its last name alone."""
    nodes = list(ast.walk(ast.parse(Path(__file__).read_text())))
    names = {getattr(node, "id", None) or getattr(node, "attr", None) for node in nodes}
    given = defaultdict(set)  # by function: its keywords, and the places of its positional arguments
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        own = given[getattr(call.func, "id", None) or getattr(call.func, "attr", None)]
        own |= set(range(len(call.args)))
        for keyword in call.keywords:
            own |= {keyword.arg} if keyword.arg else keys_of(keyword.value, nodes)

    machine = {*PLAIN, "device_memory", "coordinator", "num_processes", "process_id"}
    sampling = {"max_tokens", "temperature", "top_p", "seed", "ignore_eos", "reuse", "numerics", "top_k", "trace"}
    gathered = {  # what docs/api.md lists for each `**keywords`
        **{(study, "machine"): machine for study in ("ablate", "verify", "routing", "capture", "attribute")},
        ("score_tasks", "machine"): set(PLAIN),
        ("train", "machine"): set(PLAIN),
        ("gradients", "options"): {"metric", "wrt"},
        ("generate", "options"): sampling,
        ("chat", "form"): {"tools", "thinking", "thinking_effort", "tool_choice", "response_format"},
        ("chat_batch", "form"): {"thinking_effort"},
        ("HarnessModel", "options"): set(PLAIN),
    }
    lines, unused = (DATA.parent / "public.txt").read_text().splitlines(), []
    for line in (line for line in lines if line.startswith("kimi_k3.")):
        path, argument, place = re.fullmatch(r"([\w.]+)(?:\((\w+).*\)(?: at (\d+))?)?", line).groups()
        name, is_method = path.rpartition(".")[2], f"{path}(self) at 0" in lines
        if argument in (None, "self"):
            used = name in names
        else:
            used = gathered.get((name, argument), {argument}) <= given[name]
            used |= place is not None and int(place) - is_method in given[name]
        unused += [line] * (not used)
    assert unused == []


def keys_of(unpacked, nodes):
    """Of the dicts that are assigned to the name in `**name`."""
    keys = set()
    for node in (node for node in nodes if isinstance(node, ast.Assign)):
        [target], value = node.targets, node.value
        both = isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple)
        for name, held in zip(target.elts, value.elts, strict=True) if both else [(target, value)]:
            if ast.unparse(name) == ast.unparse(unpacked) and isinstance(held, ast.Dict):
                keys |= {key.value for key in held.keys}
    return keys
