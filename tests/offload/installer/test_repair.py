import json
import os

import pytest
from command import kimi
from hub import ID
from installs import EXPERT_BYTES, SHARDS, assert_release, assert_same_bits, install, routed, streaming, zero
from tiny import K3, flip, ids, quiet

from kimi_k3 import K3Error
from kimi_k3.offload.disk.files import File
from kimi_k3.offload.installer.install import Install
from kimi_k3.offload.installer.streaming import WholeShard


def doctor(*flags, model=ID):
    run = kimi("doctor", "--model", model, "--json", *flags)
    found = json.loads(run.out)
    assert run.status == (not found["passed"])
    return found


def test_a_zeroed_expert_is_found_and_fetched_again_alone(hub):
    streaming(hub)
    assert_same_bits()
    layer, expert = min(routed())
    zero(ID, f"{layer}.block_sparse_moe.experts.{expert}.w2.weight_packed")
    found = doctor()
    assert (found["passed"], found["missing_experts"]) == (True, 256 - len(routed()))
    assert "Memory plan" in found["plan"]
    assert doctor("--deep")["damaged"] == [f"{SHARDS[layer]}: layer {layer}, expert {expert}"]
    hub.requests.clear()
    install(stream=True)
    assert hub.range_bytes() == EXPERT_BYTES
    assert doctor("--deep")["passed"]
    assert_same_bits()


@pytest.mark.parametrize("stream", [True, False])
def test_an_int8_copy_of_a_damaged_backbone_is_not_served_after_the_repair(hub, monkeypatch, stream):
    install(stream=stream)
    zero(ID, "2.self_attn.o_proj.weight")
    with monkeypatch.context() as patch:  # as if the damage had got past the checks of a read
        patch.setattr(WholeShard, "_damaged", lambda *_: [])
        wrong, right = (quiet(model, backbone="int8").logits(ids("prompt5")).logits.tobytes() for model in (ID, K3))
    assert wrong != right
    assert doctor("--deep")["damaged"][0].startswith(SHARDS[2])
    with pytest.raises(K3Error, match="kimi-k3 download"):
        quiet(ID)
    hub.requests.clear()
    install(stream=stream)
    assert hub.range_bytes() == len(hub.files[SHARDS[2]]) - 32 * EXPERT_BYTES
    assert quiet(ID, backbone="int8").logits(ids("prompt5")).logits.tobytes() == right


def test_download_repairs_missing_truncated_and_changed_files(hub, home):
    install()
    folder = home / "models" / ID
    (folder / SHARDS[1]).unlink()
    os.truncate(folder / SHARDS[2], len(hub.files[SHARDS[2]]) - 5)
    (folder / "config.json").write_text("{}")
    found = doctor("--deep")
    assert (found["missing"], sorted(found["damaged"])) == ([SHARDS[1]], ["config.json", SHARDS[2]])
    assert "Cure" in kimi("doctor", "--model", ID).out
    hub.requests.clear()
    assert kimi("download", folder).status == 0
    assert hub.range_bytes() == len(hub.files[SHARDS[1]]) + EXPERT_BYTES
    assert_release()
    assert doctor("--deep")["passed"]


def test_shards_in_several_folders_of_the_users_own(folder, tmp_path):
    (other := tmp_path / "other").mkdir()
    for name in SHARDS[::2]:
        (folder / name).rename(other / name)
    assert doctor(model=folder)["missing"] == SHARDS[::2]
    assert doctor(model=f"{other}:{folder}")["whole_shards"] == 12
    assert_same_bits(f"{other}:{folder}")
    assert "no hashes to check against" in kimi("doctor", "--model", K3, "--deep").err


@pytest.mark.parametrize("place", ["a folder that is added", "a partial shard's name", "an unfetched shard's name"])
def test_a_users_file_with_a_shards_name_is_not_repaired(hub, tmp_path, place):
    first, added = tmp_path / "first", tmp_path / "added"
    install(dir=first, stream=place != "a folder that is added")
    if place == "an unfetched shard's name":
        Install.find(first).partial(SHARDS[2]).unlink()
    added.mkdir()
    mine = (added if place == "a folder that is added" else first) / SHARDS[2]
    mine.write_text("another model's")
    with pytest.raises(K3Error, match=r"Move (it|them) away"):
        install(dir=[first, added])
    assert mine.read_text() == "another model's"
    if place == "a folder that is added":
        assert_same_bits(first)
    mine.unlink()
    install(dir=[first, added])
    assert_release(first)


def test_a_config_that_changed_without_a_write_is_refused_as_damaged(hub, home, monkeypatch):
    install()
    path = home / "models" / ID / "config.json"
    before = File(path).stamp()
    flip(path, path.read_bytes().index(b"1e-05") + 4)
    with monkeypatch.context() as patch:
        patch.setattr(File, "stamp", lambda *_: before)  # decay leaves a file's times alone
        with pytest.raises(K3Error, match=r"config\.json is damaged. Run `kimi-k3 download"):
            quiet(ID)
