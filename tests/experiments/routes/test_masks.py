"""A mask that `routing` wrote is for the model that it was made of, and for its copies."""

import json
import os

import pytest
from hub import ID
from installs import streaming
from studies import corpus, undrawn
from tiny import DATA, K3, edit_json, edit_tensor, ids, quiet

from kimi_k3 import K3Error
from kimi_k3.experiments import ablate, capture, prune, routing


@pytest.fixture(scope="module")
def mask(tmp_path_factory):
    out = tmp_path_factory.mktemp("routes")
    quiet().generate(ids(), max_tokens=1, trace=out / "trace")
    with pytest.MonkeyPatch.context() as monkeypatch:
        undrawn(monkeypatch)
        return routing(trace=out / "trace", out=out / "study", progress=False).out / "mask.json"


def uses(model, mask, folder):
    terms, options = f"mask={mask}", {"out": folder / "refused", "progress": False}
    yield lambda: prune(model, mask, **options)
    yield lambda: quiet(model, policy=terms)
    yield lambda: quiet(model).logits([1], policy=terms)
    yield lambda: ablate(model, corpus(folder, [[1, 2]]), arms=[f"k=2,mask@2={mask}"], **options)
    yield lambda: capture(model, corpus(folder, [[1, 2]]), sites="final", policy=terms, **options)


@pytest.mark.parametrize("other", ["shape", "pruned", "gate.weight", "experts.5.w1.weight_packed"])
def test_another_model_refuses_it(mask, other, folder, tmp_path):
    if other == "shape":
        folder = DATA / "linear-tiny"
    elif other == "pruned":
        folder = prune(K3, mask, out=tmp_path / "pruned", progress=False).out
    else:
        edit_tensor(folder, 3, f"block_sparse_moe.{other}", lambda values: values[::-1].copy())
    for use in uses(folder, mask, tmp_path):
        with pytest.raises(K3Error, match="made for another model"):
            use()
    assert not (tmp_path / "refused").exists()


def test_a_copy_and_a_streaming_install_take_it(mask, folder, hub):
    for path in folder.iterdir():
        os.utime(path, (1, 1))
    quiet(folder, policy=f"mask={mask}")
    streaming(hub)
    quiet(ID, policy=f"mask={mask}")
    assert hub.range_bytes() == 0


def test_one_that_names_no_model_need_only_fit(mask, folder):
    written = json.loads(mask.read_text())
    assert (written["version"], written["model"]["experts"], written["model"]["layers"]) == (2, 32, list(range(1, 9)))
    edit_tensor(folder, 3, "block_sparse_moe.gate.weight", lambda values: -values)
    (path := folder / "mask.json").write_text(mask.read_text())
    edit_json(path, lambda contents: contents.pop("model"))
    quiet(folder, policy=f"mask={path}")
