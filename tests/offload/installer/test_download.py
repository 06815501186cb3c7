import errno
import json
import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
from command import kimi
from decoding import ask
from hub import COMMIT, ID, digest
from installs import EXPERT_BYTES, EXPERTS, SHARD_BYTES, SHARDS, assert_release, assert_same_bits, install, routed
from tiny import K3

from kimi_k3 import K3Error
from kimi_k3.offload import download, load
from kimi_k3.offload.disk import sparse
from kimi_k3.offload.installer.install import Install
from kimi_k3.offload.installer.survey import survey

INDEX = "model.safetensors.index.json"


def test_a_full_install_is_the_release_and_a_second_run_asks_for_nothing(hub, home):
    with pytest.raises(K3Error, match=f"kimi-k3 download {ID}"):
        load(ID)
    assert not hub.requests
    run = kimi("download", ID, "--json")
    found = json.loads(run.out)
    assert (run.status, found["revision"], found["whole_shards"], found["missing_bytes"]) == (0, COMMIT, 12, 0)
    assert f"Fetching {SHARD_BYTES / 1e6:.2f} MB" in run.err
    assert_release()
    assert not list(home.rglob("*.py"))
    assert sorted(request.name for request in hub.seen("resolve")) == SHARDS
    hub.requests.clear()
    install()
    assert_same_bits("SomeOne/Tiny")
    assert not hub.requests


def with_int8_copy():
    """A model that has made its copy and run no pass, so it has fetched no expert."""
    model = load(ID, backbone="int8", progress=False)
    with model.runtime.submitted([ask(model, [1])]):
        return model


def test_going_from_streaming_to_full_keeps_every_byte_and_the_int8_copy(hub, home):
    found = install(stream=True, disk_cache="1MB")
    folder, used = home / "models" / ID, len(routed())
    assert (found.streaming, found.missing_experts) == (True, EXPERTS)
    assert sorted(path.name for path in folder.rglob("*.safetensors")) == [SHARDS[0], *SHARDS[9:]]
    assert_same_bits()
    model = with_int8_copy()
    copy, inode = sorted(home.glob("int8*/*/*")), Install.find(folder).partial(SHARDS[1]).stat().st_ino
    hub.requests.clear()
    assert install().disk_cache_bytes is None
    assert hub.range_bytes() == (EXPERTS - used) * EXPERT_BYTES
    assert_release()
    assert (folder / SHARDS[1]).stat().st_ino == inode
    assert model.generate([1, 2], max_tokens=2).stats.fetched_bytes == 0  # it was open all the while
    with_int8_copy()
    assert sorted(home.glob("int8*/*/*")) == copy


def test_a_failed_file_fails_the_command_and_a_second_run_fetches_only_the_rest(hub):
    hub.fault = lambda request: 500 if request.name == SHARDS[6] and request.stop - request.start > 50_000 else None
    run = kimi("download", ID, "--connections", 1)
    assert (run.status, run.out) == (2, "")
    assert f"{SHARDS[6]} failed on try" in run.err
    with pytest.raises(K3Error, match=r"unfinished.*kimi-k3 download"):
        load(ID)
    hub.fault = lambda request: None
    hub.requests.clear()
    install()
    assert hub.range_bytes() == sum((K3 / name).stat().st_size for name in SHARDS[6:])
    assert not hub.seen("small")
    assert_release()


def test_a_failed_small_file_fails_the_command(hub):
    hub.fault = lambda request: 404 if request.name == "config.json" else None
    with pytest.raises(K3Error, match=r"config\.json"):
        install()
    with pytest.raises(K3Error, match="only begun"):
        load(ID)


def test_wrong_bytes_are_caught_by_the_hash(hub):
    def spoil(request):
        return "wrong bytes" if request.name == SHARDS[2] and request.stop == len(hub.files[SHARDS[2]]) else None

    hub.fault = spoil
    with pytest.raises(K3Error, match=f"{SHARDS[2]} keeps arriving with another hash"):
        install()
    hub.fault = lambda request: None
    install()
    assert_release()


def test_free_space_is_checked_before_any_shard(hub, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=SHARD_BYTES - 1))
    with pytest.raises(K3Error, match=r"Not enough disk space.*--stream"):
        install()
    assert not hub.seen("range")
    assert install(stream=True).streaming


def test_a_full_disk_loses_nothing(hub, monkeypatch):
    write, calls = sparse.write_durably, []

    def filling(path, start, data):
        calls.append(len(data))
        write(path, start, data if len(calls) <= 4 else data[:100])
        if len(calls) > 4:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(sparse, "write_durably", filling)
        with pytest.raises(K3Error, match=r"No space left.*is kept"):
            install(connections=1)
    hub.requests.clear()
    install()
    assert hub.range_bytes() == SHARD_BYTES - sum(calls[:4])
    assert_release()


def test_a_copy_in_a_folder_is_used_as_it_is_and_never_overwritten(hub, folder, home):
    assert download(folder).whole_shards == 12
    assert not hub.requests
    (folder / SHARDS[3]).unlink()
    (folder / SHARDS[4]).write_bytes(b"the user's own")
    (folder / "config.json").write_text("{}")
    with pytest.raises(K3Error, match=f"not the files.*(?=.*config.json).*{SHARDS[4]}"):
        install(dir=folder)
    assert (folder / SHARDS[4]).read_bytes() == b"the user's own"
    assert not (folder / "kimi-k3-install").exists() and not (home / "models").exists()
    (folder / SHARDS[4]).unlink()
    (folder / "config.json").unlink()
    install(dir=folder)
    assert {request.name for request in hub.seen("range")} == set(SHARDS[3:5])
    assert_release(folder)
    assert_same_bits()
    (folder / "config.json").write_text("edited")
    install()
    assert [path.read_text() for path in folder.glob("kimi-k3-install/config.json.*")] == ["edited"]


def test_an_unfinished_full_download_loses_neither_the_bound_nor_its_experts(hub, monkeypatch):
    def fail(*_):
        raise K3Error("stopped")

    install(stream=True, disk_cache="100kB")
    with monkeypatch.context() as patch, pytest.raises(K3Error, match="stopped"):
        patch.setattr("kimi_k3.offload.installer.download._Download._finish", fail)
        install(connections=1)
    reached = survey(ID)
    assert_same_bits()
    assert (reached.disk_cache_bytes, reached.present_bytes) == (100_000, survey(ID).present_bytes)
    assert install(stream=True, disk_cache="none").disk_cache_bytes is None


def test_a_copy_in_the_hubs_cache_is_linked_and_a_damaged_shard_of_it_is_replaced(hub):
    cached = {name: huggingface_hub.hf_hub_download(ID, name) for name in [*SHARDS, "config.json", INDEX]}
    assert_same_bits()
    with open(cached[SHARDS[5]], "r+b") as file:  # noqa: PTH123
        file.seek(-8, 2)
        file.write(bytes(8))
    assert json.loads(kimi("doctor", "--model", ID, "--deep", "--json").out)["damaged"] == [SHARDS[5]]
    install()
    assert {request.name for request in hub.seen("range")} == {SHARDS[5]}
    assert_release()


def test_shards_are_spread_over_folders(hub, tmp_path):
    folders = [tmp_path / name for name in "abc"]
    install(dir=folders, stream=True)
    assert_same_bits()
    install()
    assert all(sum(not path.is_symlink() for path in folder.glob("*.safetensors")) >= 3 for folder in folders)
    assert_release(folders[0])
    folders[1].rename(tmp_path / "unmounted")
    for attempt in (install, lambda: load(ID)):
        with pytest.raises(K3Error, match=f"Mount {folders[1]}"):
            attempt()
    hub.requests.clear()
    install(dir=[folders[0], tmp_path / "unmounted"])
    assert not hub.requests
    assert_release(folders[0])


@pytest.mark.parametrize(
    "name", ["../outside.safetensors", "/tmp/outside.safetensors", "kimi-k3-install/a.safetensors"]
)
def test_an_index_cannot_lead_outside_the_install(hub, tmp_path, name):
    hub.files |= {
        INDEX: json.dumps({"weight_map": {"x": name}}).encode(),
        name: hub.files[SHARDS[0]],
        "../a.json": b"1",
    }
    hub.digests = {name: digest(name, data) for name, data in hub.files.items()}
    with pytest.raises(K3Error, match=r"outside its folder|no safetensors file"):
        install(dir=tmp_path / "a/install")
    assert [path.name for path in (tmp_path / "a").iterdir()] == ["install"]
    assert not hub.seen("resolve")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["someone/else"], "The hub refused someone/else (404)"),
        ([ID, "--revision", "nothing"], "Check the name and the revision"),
        ([ID, "--disk_cache", "1GB"], "Add --stream"),
        ([ID, "--connections", "0"], "from 1 to 16"),
        (["no such folder"], "There is no folder"),
    ],
)
def test_mistakes(hub, home, arguments, message):
    run = kimi("download", *arguments)
    assert run.status == 2
    assert message in run.err
    assert not home.exists()


def test_another_model_or_a_later_ledger_is_refused(hub, tmp_path):
    install(dir=tmp_path / "a")
    with pytest.raises(K3Error, match=f"holds {ID} at {COMMIT}"):
        download("someone/else", dir=tmp_path / "a")
    Install.find(tmp_path / "a").ledger.query("PRAGMA user_version = 2")
    with pytest.raises(K3Error, match="later version"):
        load(ID)
