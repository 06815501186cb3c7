"""`download --layers`: what it fetches, and that nothing is fetched twice."""

import json

import numpy as np
import pytest
from command import kimi
from hub import ID
from installs import EXPERT_BYTES, SHARD_BYTES, SHARDS, assert_release, assert_same_bits, install, local, routed
from tiny import K3, all_tensors, flip, ids, quiet, single_file

from kimi_k3 import K3Error
from kimi_k3.offload import installed_layers
from kimi_k3.offload.checkpoint.first_layers import layer_of_tensor
from kimi_k3.offload.installer.opening import open_checkpoint
from kimi_k3.offload.installer.survey import survey

EMBEDDING, HEAD = "language_model.model.embed_tokens.weight", "language_model.lm_head.weight"


def times_fetched(hub, folder=K3):
    """For each tensor, the most often that one of its bytes was asked for."""
    counts = {name: np.zeros(len(data), int) for name, data in hub.files.items()}
    for request in hub.seen("range"):
        counts[request.name][request.start : request.stop] += 1
    tensors = open_checkpoint(folder).tensors.items()
    return {name: int(counts[t.file.name][t.offset : t.offset + t.nbytes].max()) for name, t in tensors}


def assert_same_routes(layers):
    first = quiet(ID, layers=layers).activations(ids("prompt5"))
    np.testing.assert_array_equal(first.expert_ids, local().expert_ids[: layers - 1], strict=True)
    np.testing.assert_array_equal(first.expert_weights, local().expert_weights[: layers - 1], strict=True)


def test_only_the_embedding_and_the_layers_are_fetched(hub):
    run = kimi("download", ID, "--layers", 2, "--json")
    found = json.loads(run.out)
    assert (found["layers"], found["missing"], found["cure"], found["whole_shards"]) == (2, [], None, 2)
    assert "for the first 2 layers" in run.err
    fetched = times_fetched(hub)
    assert (fetched[EMBEDDING], fetched[HEAD]) == (1, 0)
    assert {name for name, count in fetched.items() if count and ".layers." in name} == {
        name for name in fetched if ".layers.0." in name or ".layers.1." in name
    }
    assert {request.name for request in hub.seen("range")} == {*SHARDS[:2], SHARDS[9]}
    hub.requests.clear()
    assert installed_layers(ID) == 2
    assert_same_routes(2)
    assert not hub.requests
    with pytest.raises(K3Error, match=r"partial install.*the head\. Run `kimi-k3 download \S+`.*layers=2"):
        quiet(ID)
    with pytest.raises(K3Error, match=r"needs the first 3 layers\. Run `kimi-k3 download \S+ --layers 3`"):
        quiet(ID, layers=3)


@pytest.mark.parametrize("streams", [(False, False, False), (True, False, True), (False, True, False)])
def test_later_downloads_keep_every_byte(hub, streams, home):
    for layers, stream in zip((2, 4, None), streams, strict=True):
        assert install(layers=layers, stream=stream).layers == layers == installed_layers(ID)
        assert_same_routes(layers or 9)
        if layers == 2:
            quiet(ID, layers=2, backbone="int8").activations(ids("prompt5"))
            copies = {path: path.stat().st_mtime_ns for path in home.rglob("layer-*")}
            fingerprint = open_checkpoint(ID, 2).fingerprint()
    assert_same_bits()
    assert install().present_bytes == SHARD_BYTES
    assert_release()
    assert set(times_fetched(hub).values()) == {1}
    quiet(ID, backbone="int8").logits(ids("prompt5"))
    assert copies and copies == {path: path.stat().st_mtime_ns for path in copies}
    assert open_checkpoint(ID, 2).fingerprint() == fingerprint


def test_streaming_fetches_the_experts_that_are_routed_to(hub):
    found = install(layers=3, stream=True)
    assert (found.streaming, found.missing_experts) == (True, 2 * 32)
    hub.requests.clear()
    assert_same_routes(3)
    assert hub.range_bytes() == EXPERT_BYTES * sum(layer < 3 for layer, _ in routed())


def test_the_bound_outlasts_layers_without_experts(hub):
    install(layers=1, stream=True, disk_cache=10 * EXPERT_BYTES)
    assert install(stream=True).disk_cache_bytes == 10 * EXPERT_BYTES


def test_asking_for_fewer_layers_takes_nothing_away(hub):
    install(layers=4)
    assert install(layers=2).layers == 4
    install()
    assert install(layers=2).layers is None
    assert_same_bits()


def test_a_bad_number_changes_nothing(hub):
    before = install(layers=2)
    hub.requests.clear()
    for layers in (0, 10):
        with pytest.raises(K3Error, match="layers must be"):
            install(layers=layers, stream=True)
    assert survey(ID) == before and not hub.seen("range")


def test_an_interrupted_one_is_cured_by_the_same_command(hub):
    hub.fault = lambda request: 404 if request.kind == "range" and request.name == SHARDS[1] else None
    with pytest.raises(K3Error):
        install(layers=2)
    found = survey(ID)
    assert SHARDS[1] in found.missing and SHARDS[2] not in found.missing and "--layers 2`" in found.cure
    with pytest.raises(K3Error, match="--layers 2`"):
        quiet(ID, layers=2)
    hub.fault = lambda request: None
    assert not install(layers=2).missing
    assert_same_routes(2)


def test_damage_is_found_and_repaired(hub):
    install(layers=3)
    tensors = open_checkpoint(ID, 3).tensors
    for name in (EMBEDDING, "language_model.model.layers.2.input_layernorm.weight"):
        flip(tensors[name].file.path, tensors[name].offset)
    found = survey(ID, deep=True, progress=False)
    assert len(found.damaged) == 2 and "--layers 3`" in found.cure
    install(layers=3)
    assert not survey(ID, deep=True, progress=False).damaged
    assert times_fetched(hub)[HEAD] == 0
    assert_same_routes(3)


def test_of_a_single_file(hub, tmp_path):
    hub.serve(folder := single_file(tmp_path / "one", all_tensors(K3)))
    install(layers=2)
    fetched = times_fetched(hub, folder)
    assert not any(count for name, count in fetched.items() if layer_of_tensor(name) >= 2 and "q_proj" in name)
    assert fetched[HEAD] == 0 and installed_layers(ID) == 2
    hub.requests.clear()
    assert_same_routes(2)
    assert not hub.requests
