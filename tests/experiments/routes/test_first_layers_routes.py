import json

import pyarrow.parquet as pq
import pytest
from command import kimi
from safetensors.numpy import load_file
from studies import corpus, undrawn
from tiny import K3, ids, quiet, shard

from kimi_k3 import K3Error
from kimi_k3.experiments import routing


@pytest.fixture
def partial(folder):
    for layer in range(4, 9):
        shard(folder, layer).unlink()
    return folder


def test_the_first_layers_have_the_whole_models_routes_and_say_that_they_are_not_all(partial, tmp_path, monkeypatch):
    path = corpus(tmp_path, [ids("prompt150"), ids()])
    run = kimi("routing", "--model", partial, "--corpus", path, "--layers", 4, "--out", tmp_path / "first")
    said = "covers only the first 4 layers: 3 of the model's 8 MoE layers"
    assert (run.status, said in " ".join(run.out.split())) == (0, True)
    undrawn(monkeypatch)
    whole = routing(K3, path, out=tmp_path / "whole", progress=False)
    in_whole = pq.read_table(whole.out / "trace.parquet", filters=[("layer", "<", 4)])
    assert pq.read_table(tmp_path / "first/trace.parquet").to_pydict() == in_whole.to_pydict()
    assert "first_layers" not in whole.summary["trace"]

    again = routing(trace=tmp_path / "first/trace.parquet", out=tmp_path / "again")
    assert (again.summary["trace"]["first_layers"], again.tables["layers"]) == (4, whole.tables["layers"].slice(0, 3))
    first, every = (json.loads((tmp_path / name / "mask.json").read_text())["masked"] for name in ("first", "whole"))
    assert first == {layer: every[layer] for layer in "123"}
    chosen = quiet(policy=f"mask={tmp_path / 'first/mask.json'}").logits(ids()).expert_ids
    assert not set(chosen[0].flat) & set(first["1"])


def test_what_the_first_layers_cannot_give_is_refused(partial, tmp_path):
    for options, cause in [
        ({"layers": 1}, "must be at least 2"),
        ({"layers": 5}, "--layers 4"),
        ({}, "--layers 4"),
        ({"layers": 4, "trace": tmp_path / "trace"}, "Leave out --layers"),
    ]:
        with pytest.raises(K3Error, match=cause):
            routing(partial, out=tmp_path / "out", progress=False, **options)


def test_the_flag_of_capture(partial, tmp_path):
    options = "--corpus", corpus(tmp_path, [ids()]), "--sites", "mlp_in", "--out", tmp_path / "out"
    assert kimi("capture", "--model", partial, "--layers", 2, *options).status == 0
    assert set(load_file(next((tmp_path / "out").rglob("*.safetensors")))) <= {"mlp_in@0", "mlp_in@1"}
