"""Outages, listings, and what the Hugging Face cache holds already."""

import contextlib
import json
import shutil
from pathlib import Path

import pytest
from command import kimi
from hub import COMMIT, ID, digest
from huggingface_hub import constants
from installs import SHARDS, assert_release, assert_same_bits, install
from tiny import K3, flip

from kimi_k3 import K3Error
from kimi_k3.offload import load
from kimi_k3.offload.hub import retry


class Clock:
    """Stands in for `time` and for the event that a wait is made on, so that hours take no time."""

    now = 0.0

    def monotonic(self):
        return self.now

    def wait(self, seconds):
        self.now += seconds


@pytest.mark.parametrize(("outage", "survives"), [(11 * 3600, True), (13 * 3600, False)])
def test_a_download_waits_for_hours_and_says_so(monkeypatch, caplog, outage, survives):
    def fetch():
        if clock.now < outage:
            raise ConnectionError
        return "bytes"

    monkeypatch.setattr(retry, "time", clock := Clock())
    monkeypatch.setattr(retry.logging, "log_every_n_seconds", lambda level, text, _, *rest: said.append(text % rest))
    said = []
    with contextlib.nullcontext() if survives else pytest.raises(K3Error, match="--retry_seconds"):
        assert retry.persist(fetch, "a part", retry.DOWNLOAD_SECONDS, clock) == "bytes"
    assert clock.now == pytest.approx(min(outage, 12 * 3600), abs=16)
    assert "Trying again in 1 s, and for up to 11:59:59 more" in said[0]


@pytest.mark.parametrize("fault", ["unreachable", 503])
def test_the_user_sets_the_wait_and_it_is_kept(hub, monkeypatch, fault):
    monkeypatch.setattr(retry, "LONGEST_WAIT_SECONDS", 0.001)
    hub.fail(fault)
    assert "failed on try 1" in kimi("download", ID, "--retry_seconds", 0, "--connections", 1).err
    hub.fail(fault)
    with pytest.raises(K3Error, match="failed on try 1"):
        install()
    hub.fail(*[fault] * 40)
    install(retry_seconds=60)
    assert_release()


def test_a_listing_that_stalls_is_asked_for_again(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 1)
    stalls = ["stalled"]
    hub.fault = lambda request: stalls.pop() if request.name == "tree" and stalls else None
    install()
    first, second = (request.time for request in hub.requests if request.name == "tree")
    assert second - first < 30  # the hub hung up on it only then


def cached_copy(xet=False):
    """A complete snapshot of an older commit. `refs/main` has moved to a newer one, of which only the config came."""
    repository = Path(constants.HF_HUB_CACHE) / "models--SomeOne--Tiny"
    for commit, paths in ("ab" * 20, K3.iterdir()), (COMMIT, [K3 / "config.json"]):
        for path in paths:
            blob = repository / "blobs" / digest(path.name, path.read_bytes())
            blob.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, blob)
            if xet and path.name in SHARDS:
                (shared := repository.parent / "blobs" / "ff").mkdir(parents=True, exist_ok=True)
                blob.symlink_to(blob.rename(shared / blob.name[::-1]))
            (link := repository / "snapshots" / commit / path.name).parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(Path("../../blobs") / blob.name)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(COMMIT)
    return repository


def test_a_complete_copy_is_found_after_main_has_moved(hub, caplog):
    cached_copy()
    assert_same_bits()
    assert "Using someone/tiny at abababababab" in caplog.text and not hub.requests
    install()
    assert not hub.seen("range")
    assert_release()


def test_doctor_checks_a_xet_cache_by_the_hubs_hashes(hub):
    def damaged():
        return json.loads(kimi("doctor", "--model", ID, "--deep", "--json").out)["damaged"]

    repository = cached_copy(xet=True)
    assert damaged() == []
    flip((repository / "snapshots" / ("ab" * 20) / SHARDS[2]).resolve(), 60_000)
    assert damaged() == [SHARDS[2]]


@pytest.mark.parametrize("name", ["k3-Q4.gguf", "Q2_K/k3-00001-of-00009.GGUF"])
def test_gguf_is_told_so(hub, tmp_path, home, name):
    (path := tmp_path / "gguf" / name).parent.mkdir(parents=True)
    path.write_bytes(b"GGUF")
    shutil.copy(K3 / "config.json", tmp_path / "gguf")
    hub.files = {name: b"GGUF", "config.json": b"{}"}
    hub.digests = {name: digest(name, data) for name, data in hub.files.items()}
    for attempt in (lambda: load(path), lambda: load(tmp_path / "gguf"), install):
        with pytest.raises(K3Error, match="GGUF is not read"):
            attempt()
    assert not home.exists()


def test_a_repository_without_a_tokenizer_is_warned_about_before_its_download(hub, caplog):
    install()
    [warning] = (record for record in caplog.records if "has no tiktoken.model" in record.getMessage())
    assert warning.created < min(request.time for request in hub.requests if request.kind != "api")
