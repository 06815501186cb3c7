import json

import numpy as np
import pyarrow.parquet as pq
import pytest
from command import kimi
from safetensors.numpy import load_file
from studies import corpus
from tiny import K3, close, expected, ids, one_item_a_wave, quiet

from kimi_k3 import Capture, Edit, K3Error
from kimi_k3.experiments import capture
from kimi_k3.experiments.activations import shards
from kimi_k3.experiments.sweep import resuming

DOCUMENTS = [ids(), ids("prompt150"), ids("prompt5")]


def rows_of(out, key):
    index = pq.read_table(out / "tokens.parquet").to_pylist()
    files = {name: load_file(out / name)[key] for name in {row["shard"] for row in index}}
    return np.stack([files[row["shard"]][row["row"]] for row in index]), index


def test_the_command_states_its_size_and_reads_no_layer_too_many(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 12_000)
    flags = "--model", K3, "--corpus", corpus(tmp_path, DOCUMENTS, "aba"), "--json"
    run = kimi("capture", *flags, "--sites", "block_sum@2,expert_ids@1", "--out", tmp_path / "out")
    assert run.err.splitlines()[1].startswith("Capturing 2 tensors for 192 tokens: 46") and "in 4 shards" in run.err
    values, index = rows_of(tmp_path / "out", "block_sum@2")
    close(values[:37], expected()["prompt37.hidden"][2], 2e-5)
    np.testing.assert_array_equal(
        np.sort(rows_of(tmp_path / "out", "expert_ids@1")[0][37:187]), expected()["prompt150.router_ids"][0]
    )
    assert [row["token"] for row in index] == np.concatenate(DOCUMENTS).tolist()
    assert (index[40]["document"], index[40]["position"], index[40]["domain"]) == (1, 3, "b")
    whole = kimi("capture", *flags, "--sites", "final", "--positions=-1", "--out", tmp_path / "last")
    close(rows_of(tmp_path / "last", "final")[0][0], expected()["prompt37.final_hidden"][-1], 3e-4)
    assert json.loads(run.out)["disk_bytes"] < 0.5 * json.loads(whole.out)["disk_bytes"]


@pytest.mark.slow
def test_a_run_that_failed_resumes_in_other_waves_to_the_same_bytes(tmp_path, monkeypatch):
    edit, norms = Edit.zero("attn_out@1"), Capture("mla_pattern@3", reduce=lambda value, at: value.max(axis=2))
    options = {"sites": ["embedding", "mlp_out@4", norms], "edits": edit, "progress": False}
    path, out = corpus(tmp_path, DOCUMENTS), tmp_path / "out"
    whole = capture(K3, path, out=tmp_path / "whole", **options)
    alone = quiet().logits(ids(), capture=options["sites"], edits=edit).captured
    close(rows_of(whole.out, "mla_pattern@3")[0][:37], alone["mla_pattern@3"], 1e-6)
    np.testing.assert_array_equal(rows_of(whole.out, "mlp_out@4")[0][:37], alone["mlp_out@4"])

    add_part = shards.ShardStore.add_part

    def fail(self, name, layer, first_document, table):
        if (layer, first_document) == (4, 1):
            raise KeyboardInterrupt
        add_part(self, name, layer, first_document, table)

    with monkeypatch.context() as patch, one_item_a_wave(), pytest.raises(KeyboardInterrupt):
        patch.setattr(resuming, "SAVE_SECONDS", 0)
        patch.setattr(shards.ShardStore, "add_part", fail)
        capture(K3, path, out=out, **options)
    assert not list(out.glob("*.safetensors"))
    for changed, cause in ({"edits": Edit.zero("attn_out@1", index=0)}, "arms"), ({"positions": 0}, "positions"):
        with pytest.raises(K3Error, match=f"differs in: {cause}"):
            capture(K3, path, out=out, **options | changed)
    for _ in range(2):
        [name] = capture(K3, path, out=out, **options).summary["shards"]
        assert (out / name).read_bytes() == (whole.out / name).read_bytes()
    (out / name).unlink()
    with pytest.raises(K3Error, match="is lost"):
        capture(K3, path, out=out, **options)


def test_more_than_the_disk_holds_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: type("Usage", (), {"free": 100}))
    with pytest.raises(K3Error, match="Not enough disk space: the captures"):
        capture(K3, corpus(tmp_path, DOCUMENTS), out=tmp_path / "out", sites="mlp_out", progress=False)
