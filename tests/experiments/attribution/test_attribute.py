import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from command import kimi
from studies import corpus
from tiny import K3, add_tokenizer, close, expected, ids, one_item_a_wave, quiet

from kimi_k3 import Edit
from kimi_k3.experiments import attribute
from kimi_k3.experiments.attribution import estimates
from kimi_k3.offload.api.reversal import Reversal

PROMPT, OTHER = ids()[:12].tolist(), ids()[12:24].tolist()


def difference(logits):
    return logits[-1, 17] - logits[-1, 3]


def row_of(table, **keys):
    [row] = [row for row in table.to_pylist() if keys.items() <= row.items()]
    return row


@pytest.mark.slow
def test_estimates_effects_and_patches_are_those_that_the_model_gives(tmp_path):
    result = attribute(K3, out=tmp_path, prompt=PROMPT, target=17, versus=3, against=OTHER, checks=2, progress=False)
    model, tables, wrt = quiet(), result.tables, "embedding,attn_heads,attn_out,mlp_out,expert_weights"
    back, theirs = model.gradients(PROMPT, metric=difference, wrt=wrt), model.logits(OTHER, capture=wrt).captured
    plain = model.logits(PROMPT, capture="expert_ids,lens@5,mlp_mix@6").captured
    assert result.summary["value"] == pytest.approx(difference(expected()["prompt37.logits"][:12]), abs=1e-3)
    checks = tables["checks"].to_pylist()
    assert len(checks) == 10
    for check in checks:
        kind, layer, index = check["kind"], check["layer"], check["index"]
        site = {"expert": "expert_weights", "head": "attn_heads"}.get(kind, kind.removeprefix("patch "))
        key = "embedding" if kind == "token" else f"{site}@{layer}"
        new = back.captured[key].copy()
        if kind == "expert":
            new[plain[f"expert_ids@{layer}"] == index] = 0
        elif kind == "head":
            new[:, index] = 0
        else:
            new[slice(None) if kind in ("attn_out", "mlp_out") else index] = (
                theirs[key][index] if "patch" in kind else 0
            )
        estimate = ((new - back.captured[key]) * back.gradients[key]).sum()
        assert check["estimate"] == pytest.approx(estimate, abs=2e-3), check
        effect = difference(model.logits(PROMPT, edits=Edit.replace(key, new)).logits) - back.value
        assert check["effect"] == pytest.approx(effect, abs=1e-3)
    largest = max(tables["heads"].to_pylist(), key=lambda row: abs(row["estimate"]))
    assert largest["effect"] == checks[2]["effect"]
    assert tables["patches"].num_rows == 2 * 9 * 12
    lens = model.unembed(plain["lens@5"])
    assert row_of(tables["lens"], layer=5, best_token=lens[-1].argmax())["value"] == pytest.approx(
        difference(lens), abs=1e-4
    )
    close(row_of(tables["depth"], site="mlp_mix", layer=6, entry=1)["weight"], plain["mlp_mix@6"][:, 1].mean(), 1e-5)


@pytest.mark.slow
def test_a_corpus_in_waves_that_resume(tmp_path, monkeypatch):
    documents = [ids(), ids("prompt5")]
    options = {"corpus": corpus(tmp_path, documents), "checks": 1, "progress": False}
    whole = attribute(K3, out=tmp_path / "whole", **options)

    def loss(runs):
        return -np.concatenate(
            [jax.nn.log_softmax(r.logits)[np.arange(len(r.input_ids) - 1), r.input_ids[1:]] for r in runs]
        ).mean()

    model, token = quiet(), row_of(whole.tables["checks"], kind="token")
    assert whole.summary["value"] == pytest.approx(loss(model.logits_batch(documents)), abs=1e-4)
    assert row_of(whole.tables["lens"], layer=8)["value"] == pytest.approx(whole.summary["value"], abs=1e-4)
    zero = Edit("embedding", lambda value, at: jnp.where(at.tokens[:, None] == token["index"], 0, value))
    assert token["effect"] == pytest.approx(
        loss(model.logits_batch(documents, edits=zero)) - whole.summary["value"], abs=1e-4
    )

    run, waves = Reversal.run, []

    def interrupted(self, wave):
        waves.append(wave)
        if len(waves) == 2:
            raise KeyboardInterrupt
        return run(self, wave)

    monkeypatch.setattr(estimates.Reversal, "run", interrupted)
    with one_item_a_wave():
        with pytest.raises(KeyboardInterrupt):
            attribute(K3, out=tmp_path / "out", **options)
        resumed = attribute(K3, out=tmp_path / "out", **options)
    assert waves == [range(1), range(1, 2), range(1, 2)]
    close(resumed.tables["experts"]["estimate"], whole.tables["experts"]["estimate"], 1e-5)


@pytest.mark.slow
def test_the_command_keeps_a_users_text_as_text(folder, tmp_path):
    flags = "--model", add_tokenizer(folder), "--out", tmp_path / "out", "--prompt", "<b>$x^$", "--checks", 0
    assert "is 2: '<' (60), 'i' (105)" in kimi("attribute", *flags, "--target", "<i").err
    assert "have 7 and 1" in kimi("attribute", *flags, "--target", "<", "--against", "a").err
    assert "needs a --target" in kimi("attribute", *flags).err
    assert "the same token" in kimi("attribute", *flags, "--target", "<", "--versus_id", 60).err
    run = kimi("attribute", *flags, "--target", "<", "--json")
    assert json.loads(run.out)["objective"] == "the log-probability of '<'"
    page = (tmp_path / "out/report.html").read_text()
    assert "&lt;b&gt;$x^$" in page and "<b>$" not in page
