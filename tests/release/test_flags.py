"""Every flag of every command does what docs/commands.md says.

These tests pass unchanged on every release, so they use public names alone and read no message's wording. A new flag
adds its use here. Command lines name files in the `files` fixture's folder.
"""

import contextlib
import io
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import jax
import numpy as np
import pyarrow.parquet as pq
import pytest
from cluster import free_address
from command import kimi
from hub import COMMIT, ID
from safetensors.numpy import load_file, save_file
from serving import health, send, serving
from studies import corpus
from tiny import DATA, K3, add_tokenizer, close, expected, ids, nvidia, standing_in

from kimi_k3.offload import load, load_tokenizer

pytestmark = pytest.mark.slow

# Between them these give every choice but `--device gpu`. Each further variant would be compiled too.
PLAIN_MACHINE = "--kernels jax --device cpu --read_ahead off --memory 8GB --expert_cache 0"
FAST_MACHINE = "--kernels auto --device auto --read_ahead on"
PLAIN = f"--model tiny --numerics exact --backbone original {PLAIN_MACHINE}"
FAST = f"--model tiny --numerics approx --backbone int8 --top_k 2 {FAST_MACHINE}"

IDS, IMAGE_IDS = (",".join(map(str, ids(name))) for name in ("prompt5", "image"))
GREEDY = expected()["prompt5.greedy_ids"].tolist()
EXPERT_BYTES, EXPERTS = 3 * 64 * 32 * 17 // 32, 8 * 32
SHARD_BYTES = sum(path.stat().st_size for path in K3.glob("model-*"))
USED, RAN = set(), set()


def words(line):
    """Splits a command line, and notes its flags as public.txt spells them."""
    command, *rest = split = shlex.split(line)
    for word, following in zip(rest, [*rest[1:], ""], strict=True):
        USED.update({f"kimi-k3 {command} {word}", f"kimi-k3 {command} {word} {following}"})
    if not rest[0].startswith("--"):
        USED.add(f"kimi-k3 {command} {'DIR' if command == 'report' else 'MODEL'}")
    return split


def run(line, status=0):
    done = kimi(*words(f"{line} --json"))
    assert done.status == status, done.err
    return json.loads(done.out)


def refused(line):
    """An unknown flag gives status 2 as well, so each must be in the command's help."""
    command, *rest = words(line)
    known = re.findall(r"--\w+", kimi(command, "--help").out)
    flags = [word for word in rest if word.startswith("--")]
    interruption = threading.Timer(30, signal.raise_signal, [signal.SIGINT])  # a server that starts never returns
    interruption.start()
    try:
        done = kimi(command, *rest)
    finally:
        interruption.cancel()
    return (done.status, done.out) == (2, "") and all(word in known for word in flags)


def assert_plain(variant):
    wanted = {"numerics": "exact", "backbone": "original", "top_k": 4, "kernels": "jax", "as_released": True}
    assert wanted.items() <= variant.items()


def assert_fast(variant):
    assert {"numerics": "approx", "backbone": "int8", "top_k": 2, "as_released": False}.items() <= variant.items()
    assert variant["kernels"] != "jax"


@pytest.fixture(scope="module")
def files(tmp_path_factory, compiled):
    folder = tmp_path_factory.mktemp("files")
    add_tokenizer(Path(shutil.copytree(K3, folder / "tiny")))
    corpus(folder, [ids("prompt5"), ids("prompt5")[::-1]])
    model = load(folder / "tiny", kernels="jax", device="cpu", progress=False)
    model.generate(ids("prompt5"), max_tokens=1, trace=folder / "prompt5.parquet")
    return folder


@pytest.fixture(autouse=True)
def among_the_files(files, monkeypatch, request):
    monkeypatch.chdir(files)
    yield
    RAN.add(request.node.originalname)


def test_tokenize():
    assert run("tokenize --model tiny --prompt hello")["token_ids"] == [256, 257, ord("o")]
    assert run("tokenize --model tiny --prompt [EOS]")["token_ids"] == list(b"[EOS]")
    assert run("tokenize --model tiny --prompt [EOS] --special")["token_ids"] == [281]
    Path("flags").write_text("--model=tiny\n--prompt=hello\n")
    assert kimi("tokenize", "--flagfile=flags").out == "256,257,111\n"
    assert run("tokenize --prompt hello")["token_ids"] == load_tokenizer("k3-nano").encode("hello")


def test_generate_with_saved_state_traces_and_drafts():
    line = f"generate {PLAIN} --ids {IDS} --max_tokens 2 --ignore_eos"
    first = run(f"{line} --save_state generated --prefix_cache 50MB --trace generated.parquet")
    assert (first["token_ids"], first["finish_reason"]) == (GREEDY[:2], "length")
    assert first["text"] == load_tokenizer("tiny").decode(GREEDY[:2])
    assert first["stats"]["expert_hits"] == first["stats"]["expert_read_ahead"] == 0
    assert_plain(first["variant"])
    assert pq.read_table("generated.parquet").num_rows == 8 * 6

    line = f"generate {PLAIN} --ids {IDS},{GREEDY[0]},{GREEDY[1]} --load_state generated"
    resumed = run(f"{line} --max-tokens 2 --ignore-eos")
    assert (resumed["token_ids"], resumed["stats"]["cached_tokens"]) == (GREEDY[2:4], 6)
    assert refused(f"{line} --prefix_cache 1000")

    line = f"generate {PLAIN} --ids {IDS} --max_tokens 1 --expert_cache 100MB"
    assert run(line)["stats"]["expert_hits"] == 0
    assert run(f"{line} --preload prompt5.parquet generated.parquet")["stats"]["expert_demand_reads"] == 0

    line = f"generate {PLAIN} --ids {IDS} --max_tokens 8 --ignore_eos"
    for draft in ("ngram", "tiny"):
        assert run(f"{line} --draft {draft} --draft_tokens 1")["token_ids"] == GREEDY[:8]
    assert refused(f"{line} --draft absent") and refused(f"{line} --draft ngram --draft_tokens 17")


def test_generate_samples_and_stops():
    def drawn(flags):
        return run(f"generate {FAST} --prompt hello --max_tokens 6 --ignore_eos {flags}")

    greedy, first, again, other = map(drawn, ["", *(f"--temperature 5 --seed {seed}" for seed in (1, 1, 2))])
    assert greedy["token_ids"] != first["token_ids"] == again["token_ids"] != other["token_ids"]
    assert drawn("--temperature 5 --top_p 0.000001")["token_ids"] == greedy["token_ids"]
    assert_fast(greedy["variant"])
    assert greedy["stats"]["expert_read_ahead"] > 0

    config = Path(shutil.copytree(K3, "stopping")) / "config.json"
    config.write_text(config.read_text().replace('"eos_token_id": 282', f'"eos_token_id": {GREEDY[0]}'))
    line = f"generate {PLAIN} --model stopping --ids {IDS} --max_tokens 2"
    stopped = run(line)
    assert (stopped["token_ids"], stopped["finish_reason"]) == (GREEDY[:1], "stop")
    assert run(f"{line} --ignore_eos")["token_ids"] == GREEDY[:2]


def test_logits_and_images():
    flags, truth = f"{PLAIN} --ids {IMAGE_IDS} --image tiny/image.png", expected()["image.logits"]
    assert_plain(run(f"logits {flags} --out image.safetensors")["variant"])
    close(load_file("image.safetensors")["logits"], truth, 1e-3)
    assert run(f"generate {flags} --max_tokens 1")["token_ids"] == [truth[-1].argmax()]

    assert_fast(run(f"logits {FAST} --prompt hello --out hello.safetensors")["variant"])
    written = load_file("hello.safetensors")
    assert (written["input_ids"].tolist(), written["expert_ids"].shape) == ([256, 257, 111], (8, 3, 2))


def test_chat(monkeypatch):
    def chat(flags):
        monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n"))
        return run(f"chat --max_tokens 3 {flags}")

    def continued(sampling, **conversation):
        Path("chat.json").write_text(json.dumps(conversation))
        prompt = ",".join(map(str, run("tokenize --model tiny --chat chat.json")["token_ids"]))
        return run(f"generate {PLAIN} --ids {prompt} --max_tokens 3 {sampling}")["token_ids"]

    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    sampling = "--temperature 2 --top_p 0.5 --seed 3"
    first = chat(f"{PLAIN} --system 'Be brief.' --reasoning_effort none {sampling} --save_state talk")
    assert first["messages"][:2] == messages
    assert first["replies"][0]["token_ids"] == continued(sampling, messages=messages, thinking=False)
    assert_plain(first["replies"][0]["variant"])

    line = f"{PLAIN} --reasoning_effort none --load_state talk"
    second = chat(f"{line} --prefix_cache 50MB --expert_cache 100MB --draft ngram --draft_tokens 1")
    assert second["messages"][:4] == [*first["messages"], messages[1]]
    assert second["replies"][0]["stats"]["cached_tokens"] > 0
    for flags in ("--prefix_cache 1000", "--draft absent", "--draft_tokens 17", "--preload absent"):
        assert refused(f"chat {line} {flags}"), flags

    for asked, effort in {"low": "low", "medium": "high", "high": "high", "max": "max"}.items():
        [reply] = chat(f"{PLAIN} --reasoning_effort {asked} --temperature 0")["replies"]
        assert reply["token_ids"] == continued("", messages=messages[1:], thinking_effort=effort)

    shown = chat(f"{FAST} --reasoning_effort none --image tiny/image.png --preload prompt5.parquet")
    assert shown["messages"][0]["content"][0] == {"type": "image", "image": str(Path("tiny/image.png").resolve())}
    assert shown["replies"][0]["stats"]["expert_hits"] > 0
    assert_fast(shown["replies"][0]["variant"])


def test_serve():
    def serve(flags):
        words("serve --port --api_key --json")  # `serving` gives these
        return serving(*words(f"serve {flags}")[1:])

    def complete(server, headers=None, **body):
        body = {"model": "tiny", "prompt": ids("prompt5").tolist(), "max_tokens": 2, "temperature": 0} | body
        with contextlib.closing(send(server, "/v1/completions", body, **headers or {})) as connection:
            return (response := connection.getresponse()).status, json.load(response)

    limits = "--max_batch 1 --max_queue 1 --max_context 16 --cors http://localhost:3000 --allowed_hosts k3.lan"
    with serve(f"{PLAIN} --host 127.0.0.1 {limits} --save_state served --prefix_cache 50MB") as server:
        assert re.fullmatch(r"http://127\.0\.0\.1:\d+/v1", server.url)
        assert (server.model, server.max_context) == ("tiny", 16)
        assert_plain(server.variant)
        status, reply = complete(server, n=2)
        assert (status, reply["choices"][1]["text"]) == (200, load_tokenizer("tiny").decode(GREEDY[:2]))
        assert complete(server, n=3)[0] in (400, 429)
        assert complete(server, max_tokens=16)[0] == 400
        assert complete(server, {"Authorization": "Bearer another"})[0] == 401
        assert [complete(server, {"Host": name})[0] for name in ("k3.lan", "page.example")] == [200, 403]
    resumed = run(f"generate {PLAIN} --ids {IDS},7 --max_tokens 1 --load_state served")
    assert resumed["stats"]["cached_tokens"] == 5

    run(f"generate {FAST} --ids {IDS} --max_tokens 1 --save_state fast")
    with serve(f"{FAST} --load_state fast --preload prompt5.parquet --draft ngram --draft_tokens 1") as server:
        assert_fast(server.variant)
        assert health(server)["kept_bytes"] > 0
    for flags in ("--prefix_cache 1000", "--draft absent", "--draft_tokens 17", "--preload absent"):
        assert refused(f"serve {FAST} --port 0 --load_state fast {flags}"), flags


def test_ablate():
    flags = "--corpus corpus.jsonl --seq_len 3 --max_tokens 6 --arm k=2 --arm k@0-8=2 --generate 2"
    summary = run(f"ablate {FAST} {flags} --out ablated")
    assert summary == json.loads(Path("ablated/summary.json").read_text())
    baseline, halved, by_layer = summary["arms"]
    assert (baseline["top_k"], baseline["kl_mean"], by_layer["name"]) == (4, 0, "k@0-8=2")
    assert_fast(halved)
    assert halved["expert_bytes_per_token"] == by_layer["expert_bytes_per_token"] == 8 * 2 * EXPERT_BYTES
    assert summary["corpus"]["tokens"] <= 6
    assert max(pq.read_table("ablated/documents.parquet")["tokens"].to_pylist()) == 3
    assert set(pq.read_table("ablated/generations.parquet")["arm"].to_pylist()) >= {"k=2", "k@0-8=2"}


def test_verify():
    flags = "--corpus corpus.jsonl --seq_len 3 --max_tokens 6 --top_k 2 --arms approx+int8"
    summary = run(f"verify --model tiny {FAST_MACHINE} {flags} --max_kl 0 --out verified", status=1)
    reference, free, replayed = summary["arms"]
    assert (reference["top_k"], reference["kernels"], replayed["replayed_routes"]) == (2, "jax", True)
    assert_fast(free)
    assert len(summary["failures"]) == 2 and summary["corpus"]["tokens"] <= 6
    assert max(pq.read_table("verified/documents.parquet")["tokens"].to_pylist()) == 3


def test_routing():
    summary = run(f"routing {FAST} --corpus corpus.jsonl --seq_len 3 --max_tokens 6 --mask_share 0.5 --out routed")
    assert_fast(summary["trace"]["variant"])
    trace = pq.read_table("routed/trace.parquet")
    assert trace.num_rows == 8 * summary["corpus"]["tokens"] <= 8 * 6
    assert max(trace["position"].to_pylist()) == 2
    assert [len(experts) for experts in json.loads(Path("routed/mask.json").read_text())["masked"].values()] == [16] * 8

    summary = run("routing --trace prompt5.parquet --disk_rate 1GiB --out traced")
    assert (summary["trace"]["tokens"], summary["disk_bytes"], summary["disk_rate"]) == (5, 0, 2**30)


def test_bench():
    result = run(f"bench {FAST} --layers 9 --tokens 2 --prompt_tokens 3")
    assert_fast(result["variant"])
    assert [result[key] for key in ("synthetic", "layers", "tokens", "prompt_tokens")] == [False, 9, 2, 3]
    assert result["traffic"]["passes"] == 2
    assert refused("bench --model tiny --layers 10")
    # These take minutes and gigabytes on synthetic weights, so only their refusals are tried.
    for flags in ("--sweep 1", "--together 2", "--context 8", "--from_memory", "--matmul --devices 2"):
        assert refused(f"bench --model tiny {flags}"), flags


def test_bench_of_passes():
    timed = run("bench --model tiny --passes token,short --threads 1")
    assert (list(timed["passes"]), timed["threads"]) == (["token", "short"], 1)
    assert refused("bench --model tiny --all --matmul") and refused("bench --passes none")


def test_bench_of_paths():
    timed = run("bench --model tiny --paths prompt.tiny --sizes small --repeats 1 --profile")
    assert (timed["paths"].keys(), timed["sizes"]) == ({"token", "prompt.tiny"}, "small")
    assert timed["paths"]["token"]["repeats"] == 1 and "host" in timed["paths"]["token"]["profile"]
    for flags in (
        "--paths none --sizes full",
        "--paths token --slice --layers 2",
        "--drafts --layers 2",
        "--write_slice tiny",
    ):
        assert refused(f"bench {flags}"), flags


def test_threads():
    assert run(f"generate {PLAIN} --ids {IDS} --max_tokens 2 --ignore_eos --threads 1")["token_ids"] == GREEDY[:2]
    lines = ["chat", "serve", f"logits --ids {IDS} --out none", "ablate --out none --top_k 2", "verify --out none"]
    for line in (*lines, "routing --out none"):
        assert refused(
            f"{line} --model tiny --threads 0"
            + " --corpus corpus.jsonl" * (" --out none" in line and "--ids" not in line)
        ), line
    assert kimi(*words("doctor --model tiny --threads 0")).status != 0


def test_a_policy_on_each_command():
    assert run(f"generate {PLAIN} --ids {IDS} --max_tokens 1 --policy share=0.5")["variant"]["policy"] == "share=0.5"
    studies = (f"{name} --out none --corpus corpus.jsonl" for name in ("ablate", "verify", "routing", "attribute"))
    for line in (
        "chat",
        "serve",
        "bench",
        f"logits --ids {IDS} --out none",
        "capture --out none --sites final",
        *studies,
    ):
        assert refused(f"{line} --model tiny --policy k=33"), line
    assert run("doctor --model tiny --policy k=33", status=1)["problem"]
    assert refused("bench --gradients 0")


def test_captures():
    run(f"logits {PLAIN} --ids {IDS} --out captured --capture final --positions 4")
    flags = "--corpus corpus.jsonl --sites final --positions 4"
    [name] = run(f"capture {PLAIN} {flags} --seq_len 8 --max_tokens 10 --threads 2 --devices 1 --out sites")["shards"]
    values = load_file(Path("sites", name))["final"]
    assert values.shape == (2, 56) and abs(values - load_file("captured")["final"]).max(axis=1).min() < 1e-5
    assert_fast(run(f"capture {FAST} {flags} --out fast_sites")["arms"][0])


def test_attribute():
    found = run(
        f"attribute {PLAIN} --kernels auto --ids {IDS} --target_id 3 --versus_id 4 "
        "--against_ids 1,2,3,4,5 --checks 0 --out why"
    )
    assert found["value"] == pytest.approx(np.subtract(*expected()["prompt5.logits"][-1, 3:5]), abs=1e-3)
    flags = "--model tiny --corpus corpus.jsonl --seq_len 4 --max_tokens 4 --threads 2 --devices 1 --checks 0"
    assert run(f"attribute {flags} --out loss")["corpus"]["tokens"] == 4
    assert refused(f"attribute {FAST} --prompt a --target b --versus c --against too_long --out none")


@pytest.mark.parametrize("command", ["capture --sites final", "attribute"])
def test_the_other_choices_of_the_later_studies(command):
    for flags in (
        "--backbone mxfp4 --device gpu",
        "--device cpu --device_memory 8GB",
        "--coordinator nowhere --num_processes 2 --process_id 2",
    ):
        assert refused(f"{command} --model tiny --corpus corpus.jsonl --out none {flags}"), flags


@pytest.mark.parametrize(
    "command", ["ablate --top_k 2", "verify --arms int8", "routing", "capture --sites final", "attribute"]
)
def test_plans_columns_and_scores(command):
    Path("rows.json").write_text(
        json.dumps([{"own": [1, 2, 3], "loss_mask": [0, 1, 1]}, {"own": [4, 5], "loss_mask": [0, 0]}])
    )
    line = f"{command} --model tiny --corpus rows.json --column own --plan --disk_rate 1kB"
    plan = run(line)["plan"]
    assert plan["waves"] == 1 and plan["seconds"] == pytest.approx(plan["disk_bytes"] / 1000)
    if not command.startswith(("routing", "capture")):
        assert [run(f"{line} --score {score}")["plan"]["tokens"] for score in ("assistant", "all")] == [3, 5]
    Path("rows.json").write_text(json.dumps([{"ids": [1, 2, 3], "page": n // 2, "own": [4]} for n in range(3)]))
    line = f"{command} --model tiny --corpus rows.json --plan"
    assert run(f"{line} --prompt_column ids --column own --ignore page")["plan"]["tokens"] == 12
    assert run(f"{line} --join")["corpus"]["documents"] == 1
    if not command.startswith(("routing", "capture")):
        assert run(f"{line} --join --seq_len 5 --stride 4 --context 2")["corpus"]["first_document"]["scored"] == 3
    if command.startswith(("ablate", "verify")):
        assert run(f"{line} --join --group_by page")["corpus"]["documents"] == 2


def test_a_scan_a_budget_a_report_and_a_pruned_model():
    found = run(
        f"ablate {PLAIN} --corpus corpus.jsonl --scan k=2 --scan_layers 5 --budget {24 * EXPERT_BYTES} --out scan"
    )
    assert found["schedule"]["expert_bytes_per_token"] == 24 * EXPERT_BYTES
    report = run("report scan --compare k@0-4=2 k@5-8=2 --out paper")
    assert "scan.pdf" in report["files"] and report["comparisons"][0]["other"] == "k@5-8=2"
    for criterion in ("saliency", "reap"):
        run(f"routing {PLAIN} --corpus corpus.jsonl --mask_by {criterion} --mask_domain default --out ranked")
    assert run("prune --model tiny --mask ranked/mask.json --out pruned")["experts"] == 24


def test_a_study_of_tasks(monkeypatch):
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    Path("tasks").mkdir()
    Path("asked.jsonl").write_text('{"text": "he", "choices": ["llo", "y"], "label": 0}\n' * 3)
    task = {"task": "own", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "asked.jsonl"}}}
    task |= {"test_split": "test", "output_type": "multiple_choice", "doc_to_text": "text", "doc_to_target": "label"}
    Path("tasks/own.yaml").write_text(json.dumps(task | {"doc_to_choice": "choices"}))
    given = (
        "--tasks own --include_path tasks --limit 2 --num_fewshot 0 --max_length 99 --system_instruction Hi --seed 1"
    )
    found = run(f"eval {PLAIN} {given} --apply_chat_template --top_k 2 --arm k=1 --policy k=3 --threads 2 --out scores")
    assert [(row["arm"], row["documents"]) for row in found["scores"][:3]] == [("k=3", 2), ("k=2", 2), ("k=1", 2)]
    for flags in f"{FAST} --arm bits=2", "--backbone mxfp4 --device gpu", "--device cpu --device_memory 8GB":
        assert refused(f"eval {given} --out none {flags}"), flags


def test_tasks_with_thinking(monkeypatch):
    pytest.importorskip("lm_eval")
    monkeypatch.chdir(DATA / "tasks" / "sums")
    given = "eval --tasks sums --include_path . --limit 1 --thinking --thinking_effort low --max_gen_toks 9 --repeats 2"
    given += " --temperature 1 --top_p 0.9 --gen_kwargs until=@ --confirm_run_unsafe_code"
    rented = "--plan --device_memory 24GB --link_rate 25GB --gpu_tflops 165 --disk_rate 7GB --expected_tokens 5"
    for split in "route", "number":
        plan = run(f"{given} {rented} --cpu_experts 0.5 --cpu_split {split} --cpu_shared_experts")["plan"]
        assert (plan["batch"], plan["tokens"], plan["device_memory_bytes"]) == (2, 10, 24 * 10**9)


def test_train_and_its_adapter(monkeypatch):
    Path("six.json").write_text(json.dumps([{"ids": [n, 7, 8], "own": [9], "page": n // 2} for n in range(6)]))
    given = "--corpus six.json --prompt_column ids --column own --lora layers.8.self_attn.o_proj --rank 2"
    optimiser = "--learning_rate 0.1 --schedule constant --warmup 0 --beta1 0.5 --beta2 0.9 --weight_decay 0.1 --clip 0"
    sizes = "--steps 2 --batch_tokens 8 --held_out 0.34 --seed 1 --alpha 4 --ignore page --threads 2"
    found = run(f"train {PLAIN} {given} --policy k=3 --arm k=1 --distill {optimiser} {sizes} --out trained")
    assert [arm["name"] for arm in found["held_out"]["arms"]] == ["k=3", "k=1", "trained"]
    assert pq.read_table("trained/steps.parquet")["learning_rate"].to_pylist() == pytest.approx([0.1, 0.1])
    assert json.loads(Path("trained/adapter/adapter_config.json").read_text())["lora_alpha"] == 4
    run(f"logits {PLAIN} --ids {IDS} --adapter trained/adapter --out adapted.safetensors")
    assert abs(load_file("adapted.safetensors")["logits"] - expected()["prompt5.logits"]).max() > 0.01

    line = f"train --model tiny {given} --plan --disk_rate 1GB --batch_tokens 4"
    rented = "--device_memory 24GB --link_rate 25GB --gpu_tflops 165"
    for steps, flags in {  # each of the three pages gives up its last row, or else two of the six rows are held out
        6: f"{FAST_MACHINE} --numerics approx --backbone int8 --schedule linear --score assistant --group_by page",
        8: f"{rented} --backbone mxfp4 --schedule cosine --score all --max_tokens 24 --adapter trained",
    }.items():
        assert run(f"{line} {flags} --held_out 0.34 --epochs 2")["plan"]["steps"] == steps
    windows = "--corpus six.json --column ids --join --seq_len 4 --stride 2 --context 1"
    assert run(f"train --model tiny --lora lm_head --plan {windows}")["corpus"]["documents"] > 6
    assert refused(f"train --model tiny {given} --device gpu --device_memory 1MB --out none")

    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n"))
    studies = ("ablate", "verify", "routing", "attribute", "capture --sites final")
    others = "chat", "serve --port 0", f"generate --ids {IDS}", "eval --tasks none --out none"
    for line in (*others, *(f"{study} --corpus corpus.jsonl --out none" for study in studies)):
        assert refused(f"{line} --model tiny --adapter absent"), line
    assert refused("bench --train 1")

    save_file({"lm_head": np.zeros((expected()["prompt5.logits"].shape[1], 56), np.float32)}, "head.safetensors")
    run("prune --model tiny --weights head.safetensors --out headless")
    run(f"logits {PLAIN} --model headless --ids {IDS} --out zeros.safetensors")
    assert not load_file("zeros.safetensors")["logits"].any()


def test_plans_for_another_machine():
    rented = "--plan --memory 2TB --device_memory 24GB --link_rate 25GB --gpu_tflops 165"
    for study in "ablate", "verify", "routing", "capture --sites final", "attribute":
        plan = run(f"{study} --model tiny --corpus corpus.jsonl {rented}")["plan"]
        assert (plan["memory_bytes"], plan["device_memory_bytes"]) == (2 * 10**12, 24 * 10**9)


def test_the_mxfp4_backbone(monkeypatch):
    flags = f"{PLAIN} --backbone mxfp4"
    found = run(f"doctor {flags}")
    assert found["int8_missing_bytes"] == 0 < found["mxfp4_missing_bytes"]
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n"))
    variants = [
        run(f"generate {flags} --ids {IDS} --max_tokens 1")["variant"],
        run(f"logits {flags} --ids {IDS} --out mxfp4.safetensors")["variant"],
        run(f"chat {flags} --max_tokens 1")["replies"][0]["variant"],
        run(f"bench {flags} --tokens 1")["variant"],
        run(f"ablate {flags} --corpus corpus.jsonl --top_k 4 --generate 1 --out mxfp4-ablate")["arms"][0],
        run(f"routing {flags} --corpus corpus.jsonl --out mxfp4-routing")["trace"]["variant"],
    ]
    with serving(*words(f"serve {flags}")[1:]) as server:
        variants.append(server.variant)
    assert {(variant["backbone"], variant["as_released"]) for variant in variants} == {("mxfp4", False)}
    assert run(f"doctor {flags}")["mxfp4_missing_bytes"] == 0


def test_the_cpu_beside_a_gpu(monkeypatch):
    flags = "--model tiny --backbone original --cpu_experts 0.5 --cpu_shared_experts"
    with standing_in(nvidia()):
        generated = run(f"generate {flags} --ids {IDS} --max_tokens 2")
    assert generated["token_ids"] == GREEDY[:2]
    assert "0.5 of the routed experts and the shared experts" in generated["variant"]["on_cpu"]
    with standing_in(nvidia()):
        by_route, by_number = (
            run(f"generate {flags} --cpu_split {split} --ids {IDS} --max_tokens 2") for split in ("route", "number")
        )
    assert by_number["token_ids"] == GREEDY[:2] and by_number["variant"] != by_route["variant"] == generated["variant"]
    for line in "bench", "chat", "serve --port 0", "verify --corpus corpus.jsonl --out refused-share":
        for split in "", "--cpu_split route", "--cpu_split number":
            monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n"))
            assert refused(f"{line} --model tiny --device cpu --cpu_experts 0.5 --cpu_shared_experts {split}")
    assert refused("bench --batch 32 --arm k=8 --shares 0.5 --device cpu")


def test_one_process_that_coordinates_itself():
    """JAX must be joined before it starts, so these run in a new process: all in one, which imports once."""
    load("tiny", kernels="jax", progress=False).logits(ids("prompt5")).save("theirs.safetensors")
    hosts = f"--devices 1 --coordinator {free_address()} --num_processes 1 --process_id 0 --json"
    lines = [
        f"generate {PLAIN} --ids {IDS} --max_tokens 2",
        f"logits {PLAIN} --ids {IDS} --out joined.safetensors",
        f"ablate {PLAIN} --corpus corpus.jsonl --top_k 4 --out joined-ablate",
        f"verify --model tiny {PLAIN_MACHINE} --against theirs.safetensors --min_top1 1 --out joined-verify",
        f"routing {PLAIN} --corpus corpus.jsonl --out joined-routing",
        f"bench {PLAIN} --tokens 1",
    ]
    program = """
import json, sys, jax
from command import kimi
results = [vars(kimi(*line)) for line in json.load(sys.stdin)]
print(json.dumps([jax.distributed.is_initialized(), *results]))
"""
    paths = os.pathsep.join([*filter(None, [os.environ.get("PYTHONPATH")]), str(DATA.parent / "support")])
    printed = subprocess.check_output(
        [sys.executable, "-P", "-c", program],
        input=json.dumps([words(f"{line} {hosts}") for line in lines]).encode(),
        env=os.environ | {"PYTHONPATH": paths, "JAX_NUM_CPU_DEVICES": str(len(jax.devices("cpu")))},
        timeout=600,
    )
    joined, *results = json.loads(printed.splitlines()[-1])
    assert joined and [result["status"] for result in results] == [0] * 6, results
    generated, logits, ablated, verified, routed, timed = (json.loads(result["out"]) for result in results)
    assert generated["token_ids"] == GREEDY[:2]
    close(load_file("joined.safetensors")["logits"], expected()["prompt5.logits"], 1e-3)
    for variant in logits["variant"], ablated["arms"][0], routed["trace"]["variant"], timed["variant"]:
        assert_plain(variant)
    for result in ablated, verified, routed:
        assert (result["processes"], result["devices"], result["budget_bytes"]) == (1, 1, 8 * 10**9)
    assert (verified["failures"], verified["thresholds"]["min_top1"]) == ([], 1)
    assert verified["arms"][-1]["name"] == "against" and verified["arms"][-1]["logit_error_max"] < 1e-3
    assert (timed["budget_bytes"], timed["necessary_disk_bytes_per_token"]) == (8 * 10**9, 8 * 4 * EXPERT_BYTES)


@pytest.mark.parametrize(
    "line",
    [
        f"generate --ids {IDS}",
        f"logits --ids {IDS} --out refused.safetensors",
        *(f"{study} --corpus corpus.jsonl --out refused-{study}" for study in ("ablate", "verify", "routing")),
        "bench",
        "chat",
        "serve --port 0",
    ],
    ids=lambda line: line.split()[0],
)
def test_a_machine_that_cannot_be_had_is_refused(line, monkeypatch):
    wrong = ["--memory 1MB", "--device cpu --device_memory 8GB", "--top_k 33", "--device gpu"]
    if not line.startswith(("chat", "serve")):
        wrong += ["--devices 0", "--num_processes 1", "--process_id 0", "--coordinator nowhere"]
    for flags in wrong:
        monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n"))
        if flags == "--device gpu" and jax.default_backend() != "cpu":
            words(f"{line} {flags}")  # here it can be had
        else:
            assert refused(f"{line} --model tiny {flags}"), flags


def test_download_and_warm(hub, tmp_path):
    found = run(f"download {ID} --dir {tmp_path}/a --stream --disk_cache {20 * EXPERT_BYTES} --revision {COMMIT}")
    assert (found["repository"], found["revision"], found["folders"]) == (ID, COMMIT, [f"{tmp_path}/a"])
    assert (found["streaming"], found["disk_cache_bytes"]) == (True, 20 * EXPERT_BYTES)
    assert (found["missing_experts"], found["missing_bytes"]) == (EXPERTS, EXPERTS * EXPERT_BYTES)
    assert refused(f"download {ID} --revision absent")

    line = f"warm --model {ID} --trace prompt5.parquet prompt5.parquet"
    planned = run(line)
    assert (planned["choices"], planned["fetched_bytes"], planned["plan"][-1]["experts"]) == (2 * 5 * 8 * 4, 0, 20)
    assert run(f"{line} --fetch {3 * EXPERT_BYTES}")["fetched_bytes"] == 3 * EXPERT_BYTES
    found = run(f"download {tmp_path}/a --stream --disk_cache none")
    assert (found["missing_experts"], found["disk_cache_bytes"]) == (EXPERTS - 3, None)

    found = run(f"download {ID} --dir {tmp_path}/b {tmp_path}/c --num_processes 2 --process_id 1 --connections 1")
    assert (found["share"], found["missing_experts"], len(found["folders"])) == ([2, 1], EXPERTS // 2, 2)
    assert list((tmp_path / "c").rglob("model-*"))
    assert refused(f"download {ID} --connections 17") and refused(f"download {ID} --retry_seconds -1")


def test_the_first_layers(hub, tmp_path):
    assert run(f"download {ID} --layers 3")["layers"] == 3
    given = f"--model {ID} --layers 2 --corpus {corpus(tmp_path, [ids('prompt5')])} {PLAIN_MACHINE}"
    assert run(f"routing {given} --out {tmp_path}/routes")["trace"]["first_layers"] == 2
    run(f"capture {given} --sites mlp_out --out {tmp_path}/values")
    stored = {key for path in (tmp_path / "values").rglob("*.safetensors") for key in load_file(path) if "@" in key}
    assert stored == {"mlp_out@0", "mlp_out@1"}
    assert refused(f"doctor --model {ID} --layers 2 --known_answer") and refused(f"logits --model {ID} --ids 1")


def test_doctor(hub, home):
    found = run(f"download {ID}")
    assert (found["whole_shards"], found["present_bytes"]) == (12, SHARD_BYTES)
    plain, fast = run(f"doctor {PLAIN} --model {ID} --deep"), run(f"doctor {FAST} --model {ID}")
    assert plain["passed"] and fast["passed"] and plain["plan"] != fast["plan"]
    assert plain["int8_missing_bytes"] == 0 < fast["int8_missing_bytes"]
    for flags in ("--memory 1MB", "--device cpu --device_memory 8GB", "--top_k 33"):
        assert run(f"doctor --model {ID} {flags}", status=1)["problem"], flags
    run(f"doctor --model {ID} --device gpu", status=int(jax.default_backend() == "cpu"))
    assert refused(f"doctor --model {ID} --known_answer")  # which is K3's alone

    shard = home / "models" / ID / "model-00010-of-000012.safetensors"
    shard.write_bytes(shard.read_bytes()[:-4] + b"flaw")
    assert run(f"doctor --model {ID} --deep", status=1)["damaged"] == [shard.name]


def test_every_released_flag_was_used(request):
    """This stands last, and needs the others to have run in the same process."""
    if {name for name in globals() if name.startswith("test_")} - {request.node.name} - RAN:
        pytest.skip("only some of this file's tests ran")
    lines = (DATA.parent / "public.txt").read_text().splitlines()
    assert sorted({line.partition(" = ")[0] for line in lines if line.startswith("kimi-k3 ")} - USED) == []
