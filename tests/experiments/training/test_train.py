import json
import signal
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from command import kimi
from safetensors.numpy import load_file
from sited import assert_agree, in_memory
from studies import corpus
from tiny import K3, ids, quiet
from variants import mean_kl

from kimi_k3 import K3Error, TopK, forward
from kimi_k3.experiments import train
from kimi_k3.experiments.corpus.documents import Document
from kimi_k3.experiments.report.page import Report
from kimi_k3.experiments.training.batches import Batches, split
from kimi_k3.experiments.training.lora import Lora
from kimi_k3.experiments.training.options import Hyperparameters
from kimi_k3.experiments.training.trainer import Trainer
from kimi_k3.offload.checkpoint.adapters import TENSORS

slow = pytest.mark.slow
DOCUMENTS = [np.roll(ids("prompt150"), 7 * n)[: 12 + n % 3] for n in range(20)]
OPTIONS = {"lora": "layers.8.self_attn.o_proj", "rank": 2, "batch_tokens": 40, "progress": False}


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr("kimi_k3.experiments.training.study.draw", lambda *_: Report("", ""))
    return corpus(tmp_path, DOCUMENTS)


def adapter_of(out):
    return (out / "adapter" / TENSORS).read_bytes()


def documents_from(sources):
    return [Document(np.arange(3, dtype=np.int32) + n, "", source) for n, source in enumerate(sources)]


def test_whole_sources_are_held_out_or_else_the_end_of_each():
    many, book = documents_from([f"file {n // 3}" for n in range(60)]), documents_from(["book"] * 20)
    training, held = split(many, 0.1)
    assert (len(training), len(held)) == (54, 6) and not {one.source for one in training} & {one.source for one in held}
    assert split(book, 0.1) == (book[:18], book[18:])
    copy = Document(book[-1].ids, "", "book")
    assert copy not in split([copy, *book], 0.1)[0]
    with pytest.raises(K3Error, match="No document is left"):
        split(book[:1], 0.1)


def test_an_epoch_takes_each_document_once_and_the_next_takes_another_order():
    documents = documents_from(["book"] * 10)
    batches = list(Batches(documents, Hyperparameters(lora=("*",), epochs=2, batch_tokens=10)))
    first, second = ([one for batch in half for one in batch] for half in (batches[:4], batches[4:]))
    assert list(map(len, batches)) == [3, 3, 3, 1] * 2
    assert set(first) == set(second) == set(documents) and first != second


@slow
@pytest.mark.parametrize("distill", [False, True])
def test_the_steps_are_those_of_optax_on_forward(tmp_path, path, distill):
    options = {
        "lora": "layers.[78].self_attn.o_proj",
        "rank": 2,
        "alpha": 6,
        "learning_rate": 0.01,
        "weight_decay": 0.1,
    }
    options |= {"steps": 3, "batch_tokens": 1000, "schedule": "constant"}
    result = train(K3, path, out=tmp_path / "out", arm="k=2", distill=distill, progress=False, **options)
    is_held = result.tables["documents"]["held_out"].to_pylist()
    training = [prompt for prompt, held in zip(DOCUMENTS, is_held, strict=True) if not held]
    lora = Lora(in_memory()[0], [options["lora"]], 2, 6)

    @jax.jit
    @jax.value_and_grad
    def of_prompt(params, prompt):
        logits = forward(*in_memory(), prompt, policy=TopK(2), edits=lora.edits(params)).logits
        if distill:
            teacher = jax.nn.log_softmax(forward(*in_memory(), prompt).logits)
            return jnp.sum(jnp.exp(teacher) * (teacher - jax.nn.log_softmax(logits)))
        return optax.softmax_cross_entropy_with_integer_labels(logits[:-1], prompt[1:]).sum()

    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adamw(0.01, weight_decay=0.1))
    state = optimizer.init(params := lora.initial(0))
    for row in result.tables["steps"].to_pylist():
        tokens = sum(len(prompt) - (not distill) for prompt in training)
        value, grads = jax.tree.map(
            lambda *each, n=tokens: sum(each) / n, *(of_prompt(params, one) for one in training)
        )
        assert (row["tokens"], row["loss"]) == (tokens, pytest.approx(float(value), rel=1e-4))
        updates, state = optimizer.update(grads, state, params)
        params = optax.apply_updates(params, updates)
    stored = load_file(result.out / "adapter" / TENSORS)
    key = "base_model.model.language_model.model.{}.lora_{}.weight".format
    true = {key(name, n.upper()): np.asarray(pair[n]) for name, pair in lora.factors(params).items() for n in "ab"}
    assert_agree(stored, true, 1e-3)

    held = [prompt for prompt, held in zip(DOCUMENTS, is_held, strict=True) if held]
    plain, adapted = quiet().logits_batch(held), quiet(adapter=result.out, top_k=2).logits_batch(held)
    kl = mean_kl(*(np.concatenate([run.logits for run in runs]) for runs in (plain, adapted)))
    arms = result.summary["held_out"]["arms"]
    assert [arm["name"] for arm in arms] == ["k=4", "k=2", "trained"] and arms[2]["kl_mean"] == pytest.approx(
        kl, rel=1e-3
    )


KILLED = """
import json, os, sys
from kimi_k3.experiments import train
from kimi_k3.experiments.training import loop, trainer

loop.SAVE_SECONDS, step = 0, trainer.Trainer.step
trainer.Trainer.step = lambda self, state, n, batch: os.kill(os.getpid(), 9) if n == 8 else step(self, state, n, batch)
train(sys.argv[1], sys.argv[2], out=sys.argv[3], **json.loads(sys.argv[4]))
"""


@slow
def test_a_killed_run_ends_with_the_same_adapter(tmp_path, path, capsys):
    options, out = OPTIONS | {"steps": 11, "arm": "k=2", "distill": True}, tmp_path / "out"
    killed = subprocess.run([sys.executable, "-P", "-c", KILLED, K3, path, out, json.dumps(options)])
    assert killed.returncode == -signal.SIGKILL
    assert train(K3, path, out=out, plan=True, **options).summary["plan"]["steps_left"] == 3
    resumed = train(K3, path, out=out, **options | {"progress": True})
    assert "Going on after step 8 of 11" in capsys.readouterr().err
    whole = train(K3, path, out=tmp_path / "whole", **options)
    assert adapter_of(out) == adapter_of(whole.out) and resumed.tables["steps"]["loss"] == whole.tables["steps"]["loss"]
    assert train(K3, path, out=out, **options).summary["held_out"] == whole.summary["held_out"]
    with pytest.raises(K3Error, match="learning_rate"):
        train(K3, path, out=out, **options, learning_rate=0.5)
    assert adapter_of(out) == adapter_of(whole.out)


@slow
def test_a_loss_that_is_not_finite_keeps_the_last_good_step(tmp_path, path, monkeypatch):
    options = OPTIONS | {"schedule": "constant", "warmup": 0}
    good, step = train(K3, path, out=tmp_path / "good", steps=2, **options), Trainer.step

    def overflowing(self, state, number, documents):
        new, row = step(self, state, number, documents)
        return new._replace(params=jax.tree.map(lambda one: one * 1e30, new.params)) if number == 2 else new, row

    monkeypatch.setattr(Trainer, "step", overflowing)
    for steps in 5, 3:
        with pytest.raises(K3Error, match=r"not finite after step 3.*after step 2"):
            train(K3, path, out=tmp_path / str(steps), steps=steps, **options)
        assert adapter_of(tmp_path / str(steps)) == adapter_of(good.out)


@slow
def test_an_adapter_that_is_trained_on_top_of_another_holds_both(tmp_path, path):
    first = train(K3, path, out=tmp_path / "first", steps=2, learning_rate=0.1, **OPTIONS)
    options = OPTIONS | {"lora": "layers.[78].self_attn.o_proj", "alpha": 6, "learning_rate": 0.1}
    second = train(K3, path, out=tmp_path / "second", steps=2, adapter=first.out, **options)
    is_held = second.tables["documents"]["held_out"].to_pylist()
    held = [prompt for prompt, held in zip(DOCUMENTS, is_held, strict=True) if held]
    before, after = (quiet(adapter=run.out).logits_batch(held) for run in (first, second))
    kl = mean_kl(*(np.concatenate([run.logits for run in runs]) for runs in (before, after)))
    assert second.summary["held_out"]["arms"][-1]["kl_mean"] == pytest.approx(kl, rel=1e-3)


def test_a_plan_writes_nothing(tmp_path, path):
    run = kimi("train", "--model", K3, "--corpus", path, "--lora", "*o_proj", "--rank", 2, "--plan", "--json")
    plan = json.loads(run.out)["plan"]
    assert plan["parameters"] == sum(2 * sum(quiet().weight(name).shape) for name in quiet().weight_names("*o_proj"))
    assert (plan["steps"], plan["matrices"]) == (18, 9) and plan["seconds"] > plan["step_seconds"] > 0
    assert [one.name for one in tmp_path.iterdir()] == ["corpus.jsonl"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lora": "layers.*.selfattn.o_proj"}, "nearest names"),
        ({"distill": True}, "Give one, as in --arm"),
        ({"distill": True, "arm": "k=4"}, "nothing to distil"),
        ({"rank": 0}, "rank must be from 1"),
        ({"learning_rate": float("nan")}, "learning_rate must be"),
        ({"steps": 2, "epochs": 1}, "not both"),
        ({"batch_tokens": 5}, "more than batch_tokens"),
    ],
)
def test_refusals_leave_no_folder(tmp_path, path, options, message):
    with pytest.raises(K3Error, match=message):
        train(K3, path, out=tmp_path / "out", **OPTIONS | options)
    assert not list(tmp_path.glob("out/*"))
