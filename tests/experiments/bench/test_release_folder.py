import errno
import json
from dataclasses import replace

import numpy as np
import pytest
from command import kimi
from tiny import K3, all_tensors, quiet

from kimi_k3 import Config
from kimi_k3.experiments.bench import release_folder, synthetic
from kimi_k3.experiments.bench.release_config import release_config
from kimi_k3.offload.installer.opening import open_checkpoint

TINY = open_checkpoint(K3).config


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(synthetic, "SLICE", TINY)


@pytest.mark.parametrize("config", [synthetic.K3, synthetic.SLICE, replace(TINY, eos_ids=(7,))])
def test_a_config_is_read_back_as_it_was(config):
    assert Config.from_dict(json.loads(json.dumps(release_config(config)))) == config


def test_each_key_has_the_value_that_the_release_gives_it(reference):
    def is_part(ours, theirs):
        if isinstance(ours, dict):
            return all(is_part(value, theirs[key]) for key, value in ours.items())
        return ours == theirs

    assert is_part(release_config(synthetic.K3), json.loads((reference / "release/config.json").read_text()))


def test_the_folder_has_the_names_types_and_shapes_of_the_release_and_runs(tmp_path, caplog):
    folder = tmp_path / "empty"
    folder.mkdir()
    written = json.loads(kimi("bench", "--write_slice", folder, "--json").out)
    ours = all_tensors(folder)
    theirs = {name: array for name, array in all_tensors(K3).items() if name.startswith("language_model.")}
    assert {name: (a.dtype, a.shape) for name, a in ours.items()} == {n: (a.dtype, a.shape) for n, a in theirs.items()}
    assert written["bytes"] == sum(array.nbytes for array in ours.values())
    assert np.isfinite(quiet(folder).logits([1, 2]).logits).all()
    assert not caplog.text


@pytest.mark.parametrize("name", ["notes.txt", ".hidden"])
def test_a_folder_that_has_anything_is_left_alone(tmp_path, name):
    (tmp_path / name).write_text("mine")
    for target in (tmp_path, tmp_path / name):
        done = kimi("bench", "--write_slice", target)
        assert (done.status, "not an empty folder" in done.err) == (2, True)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "mine")]


def test_a_failure_at_the_last_file_leaves_nothing(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(release_folder, "write_file", fail)
    done = kimi("bench", "--write_slice", tmp_path / "slice")
    assert (done.status, "Make room" in done.err, list(tmp_path.iterdir())) == (2, True, [])
