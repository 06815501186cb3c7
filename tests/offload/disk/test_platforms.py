"""Systems that cannot be had here. Each test fakes a system call as that system's documents describe it."""

import errno
import fcntl
import functools
import gc
import os
import resource
import shutil
import sqlite3
from types import SimpleNamespace

import psutil
import pytest
from hub import ID
from huggingface_hub import hf_hub_download
from installs import EXPERT_BYTES, SHARD_BYTES, SHARDS, assert_release, assert_same_bits, install, local, streaming
from tiny import K3, ids, quiet

from kimi_k3 import K3Error
from kimi_k3.offload.disk import locks, sparse
from kimi_k3.offload.disk.saves import Saves
from kimi_k3.offload.disk.writing import write_atomically
from kimi_k3.offload.installer.install import Install
from kimi_k3.offload.installer.opening import open_checkpoint
from kimi_k3.offload.installer.parts import State
from kimi_k3.offload.installer.survey import survey


def refusing(number):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    return refuse


def mounted_as(monkeypatch, folder, kind):
    mounts = [*psutil.disk_partitions(all=True), SimpleNamespace(mountpoint=str(folder), fstype=kind)]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)


def test_macos_is_asked_to_flush_the_drive_and_a_save_is_synced_before_it_counts(tmp_path, monkeypatch):
    flushed = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda descriptor, _: flushed.append(os.fstat(descriptor).st_ino))
    with write_atomically(tmp_path / "file") as file:
        file.write(b"x")
    sparse.write_durably(tmp_path / "file", 0, memoryview(b"y"))
    assert flushed == [path.stat().st_ino for path in (tmp_path / "file", tmp_path, tmp_path / "file")]
    Saves(tmp_path / "saves", 1).save({}, [ids()])
    assert {path.stat().st_ino for path in (tmp_path / "saves").rglob("*")} <= set(flushed)
    monkeypatch.setattr(fcntl, "fcntl", refusing(errno.ENOTSUP))  # as over SMB
    monkeypatch.setattr(os, "fsync", flushed.append)
    count = len(flushed)
    sparse.write_durably(tmp_path / "file", 0, memoryview(b"z"))
    assert len(flushed) == count + 1


def test_the_limit_of_open_files_is_raised():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, before[1]))
    try:
        open_checkpoint(K3)
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] >= min(1024, before[1])
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


def test_nfs_locks_a_file_only_in_a_way_that_it_is_open_for(hub, monkeypatch):
    def flock(file, operation, real=fcntl.flock):
        lacking = os.O_WRONLY if operation & fcntl.LOCK_SH else os.O_RDONLY
        (refusing(errno.EBADF) if fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE == lacking else real)(file, operation)

    monkeypatch.setattr(fcntl, "flock", flock)
    streaming(hub, disk_cache="50kB")
    assert_same_bits()


def test_a_file_system_without_locks_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", refusing(errno.ENOSYS))
    with pytest.raises(K3Error, match=r"Cannot lock.*-o flock"), locks.exclusive(tmp_path / "lock"):
        pass


def test_sqlite_before_3_35(hub, monkeypatch):
    class Old(sqlite3.Connection):
        def execute(self, statement, *values):
            return super().execute(statement.replace("RETURNING", "a syntax error"), *values)

    monkeypatch.setattr(sqlite3, "connect", functools.partial(sqlite3.connect, factory=Old))
    streaming(hub, disk_cache="50kB")
    assert_same_bits()


@pytest.mark.parametrize("made", ["there", "on a local drive"])
def test_a_network_file_system_has_no_write_ahead_log(hub, tmp_path, monkeypatch, made):
    folder = tmp_path / "nfs" / "install"
    if made == "there":
        mounted_as(monkeypatch, folder.parent, "nfs4")
        install(dir=folder, stream=True, disk_cache="1MB")
    else:  # and copied while its log held the latest changes
        install(dir=tmp_path / "local", stream=True, disk_cache="1MB")
        held = Install.find(tmp_path / "local")
        assert held.ledger.query("PRAGMA journal_mode") == [("wal",)]
        assert_same_bits(held.folder)
        shutil.copytree(held.folder, folder)
        mounted_as(monkeypatch, folder.parent, "nfs4")
    hub.requests.clear()
    assert_same_bits(folder)
    assert bool(hub.requests) == (made == "there")
    first, second = Install.find(folder).ledger, Install.find(folder).ledger
    assert first.query("PRAGMA journal_mode") == [("delete",)] and not list(folder.rglob("*-wal"))
    first.touch([part := first.parts("expert IS NOT NULL AND state = ?", State.PRESENT)[0]])
    assert second.overlapping(part.file, part.start, part.stop)[0].used == part.used
    first.store_touches()
    assert second.overlapping(part.file, part.start, part.stop)[0].used > part.used


@pytest.mark.parametrize("evicted", ["before it is opened", "while it is open"])
def test_a_read_only_install_never_reads_a_hole(hub, monkeypatch, caplog, evicted):
    """Another host evicts experts. What it has done so far is in the log alone, since it keeps the ledger open."""
    folder = streaming(hub, disk_cache="1MB").folder
    assert_same_bits()
    gc.collect()  # the last connection to close moves the log into the ledger
    writer = Install.find(folder)

    def evict():
        writer.ledger.configure(disk_cache=EXPERT_BYTES)
        writer.claim([])

    if evicted == "before it is opened":
        evict()
    with monkeypatch.context() as patch:
        patch.setattr(
            os, "access", lambda path, mode, real=os.access: str(folder) not in str(path) and real(path, mode)
        )
        model = quiet(ID, expert_cache=0)
    assert model.logits(ids("prompt5")).logits.tobytes() == local().logits.tobytes()
    assert "damaged" not in caplog.text
    evict()
    before = survey(ID).present_bytes
    assert model.logits(ids("prompt5")).logits.tobytes() == local().logits.tobytes()
    assert survey(ID).present_bytes == before


def test_a_download_resumes_where_a_partial_shard_has_taken_all_its_room(hub, home, monkeypatch):
    """exFAT has no sparse files."""
    hub.fault = lambda request: 404 if request.stop - request.start > 50_000 else None
    with pytest.raises(K3Error):
        install()
    for partial in home.rglob("*.partial"):
        partial.write_bytes(partial.read_bytes())
    hub.fault = lambda request: None
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=SHARD_BYTES // 100))
    install()
    assert_release()


def test_a_file_system_without_links(hub, tmp_path, monkeypatch):
    def symlink(target, link, *rest, real=os.symlink):
        (refusing(errno.EPERM) if "/exfat/" in str(link) else real)(target, link, *rest)

    hf_hub_download(ID, SHARDS[1])
    monkeypatch.setattr(os, "symlink", symlink)
    install(dir=[tmp_path / "exfat", tmp_path / "other"])
    assert (tmp_path / "exfat" / SHARDS[1]).is_file() and list((tmp_path / "other").glob("*.safetensors"))
    assert_same_bits()


def test_punching_holes_is_probed(hub, monkeypatch, caplog):
    streaming(hub, disk_cache=3 * EXPERT_BYTES)
    before = survey(ID).present_bytes
    sparse.can_punch.cache_clear()
    monkeypatch.setattr(sparse, "punch", refusing(errno.EOPNOTSUPP))
    assert_same_bits()
    assert survey(ID).present_bytes == before + 3 * EXPERT_BYTES and "no more is kept" in caplog.text
    with pytest.raises(K3Error, match="cannot free part of a file"):
        install(stream=True)
    assert install(stream=True, disk_cache="none").streaming
