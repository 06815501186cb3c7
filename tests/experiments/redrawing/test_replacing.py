"""A report replaces only what a report wrote."""

import tarfile

import pytest
from command import kimi
from tasks import TASKS

from kimi_k3 import K3Error
from kimi_k3.experiments.redrawing import replacing
from kimi_k3.experiments.redrawing.replacing import write_files


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_its_own_files_are_replaced_until_the_user_edits_one(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    write_files(tmp_path, {"a.tex": b"1", "b.tex": b"1"})
    write_files(tmp_path, {"a.tex": b"2"})
    write_files(tmp_path, {"a.tex": b"3", "b.tex": b"3"})
    (tmp_path / "b.tex").write_text("edited")
    before = contents(tmp_path)
    with pytest.raises(K3Error, match=r"edited since: b\.tex\. Move them away"):
        write_files(tmp_path, {"a.tex": b"4", "b.tex": b"4"})
    assert contents(tmp_path) == before and (before["a.tex"], before["notes.txt"]) == (b"3", b"mine")


def test_a_run_that_was_stopped_halfway_leaves_its_files_known(tmp_path, monkeypatch):
    def write(path, data, real=replacing.write_file):
        if path.name == "b":
            raise KeyboardInterrupt
        real(path, data)

    write_files(tmp_path, {"a": b"1", "b": b"1"})
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(replacing, "write_file", write)
        write_files(tmp_path, {"a": b"2", "b": b"2"})
    write_files(tmp_path, {"a": b"3", "b": b"3"})


def test_the_command_in_a_users_folder_and_in_a_released_reports(tmp_path):
    with tarfile.open(TASKS.parent / "tasks-v1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    (paper := tmp_path / "paper").mkdir()
    (paper / "scores.csv").write_text("mine")
    run = kimi("report", tmp_path / "sums", "--out", paper)
    assert run.status == 2 and "scores.csv" in run.err and contents(paper) == {"scores.csv": b"mine"}

    before = contents(out := tmp_path / "report")
    assert [kimi("report", tmp_path / "sums", "--out", out).status for _ in "12"] == [0, 0]
    [kept] = out.glob("earlier-report-*")
    assert contents(out)["scores.csv"] != before["scores.csv"]
    assert before.items() <= (contents(out) | contents(kept)).items()
