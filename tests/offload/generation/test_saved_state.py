"""Saved state is never erased unseen, is private, and outlasts a full disk."""

import io
import shutil
import subprocess
import sys
import textwrap

import numpy as np
import PIL.Image
import pytest
from command import kimi
from tiny import K3, add_tokenizer, ids, quiet

from kimi_k3 import K3Error
from kimi_k3.offload.disk import saves
from kimi_k3.offload.disk.saves import Saves


def said(text):
    return [{"role": "user", "content": text}]


@pytest.fixture
def state(tmp_path):
    return tmp_path / "state"


def test_a_model_replaces_only_what_it_has_loaded_or_saved(state):
    one, other = quiet(), quiet()
    one.save_state(state, said("first"))
    one.save_state(state, said("second"))
    with pytest.raises(K3Error, match=r"has not loaded.*load_state"):
        other.save_state(state, said("lost"))
    assert other.load_state(state) == said("second")
    other.save_state(state, said("third"))
    with pytest.raises(K3Error, match="has not loaded"):
        one.save_state(state, said("stale"))
    other.save_state(state)
    assert one.load_state(state) == said("third")
    one.save_state(state, [])
    assert other.load_state(state) == []


def test_a_users_files_outlast_a_save(state):
    def mine(*names):
        for name in names:
            (state / name).parent.mkdir(parents=True, exist_ok=True)
            (state / name).write_text("mine")
        return [state / name for name in names]

    model = quiet()
    mine("steps/1/notes")
    with pytest.raises(K3Error, match="not empty"):
        model.save_state(state)
    shutil.rmtree(state)
    model.save_state(state)
    files = mine("notes", "steps/tmp/notes", "steps/tmp-plots/notes", "steps/0/notes")
    (state / "steps/1.orbax-checkpoint-tmp-0").mkdir()  # as a killed release left it
    model.save_state(state)
    assert sorted(path.name for path in (state / "steps").iterdir()) == ["0", "2", "tmp", "tmp-plots"]
    files += mine("steps/100/notes")
    with pytest.raises(K3Error, match="left as it is"):
        model.save_state(state)
    assert [path.read_text() for path in files] == ["mine"] * 5


def test_a_chat_is_its_owners_alone_from_the_first_byte(state, monkeypatch):
    def open_to_others():
        return [path for path in (state, *state.rglob("*")) if path.stat().st_mode & 0o077]

    def write(folder, arrays, real=saves.write_arrays):
        watched.append({state, state / "steps", folder.parent}.intersection(open_to_others()))
        real(folder, arrays)

    model, watched = quiet(), []
    model.generate(ids("prompt5"), max_tokens=1, reuse=True)
    model.save_state(state, said("secret"))
    assert open_to_others() == []
    for path in (state, *state.rglob("*")):
        path.chmod(0o755 if path.is_dir() else 0o644)  # as the release left them
    monkeypatch.setattr(saves, "write_arrays", write)
    model.save_state(state, said("secret"))
    assert (open_to_others(), watched) == ([], [set()])


def test_a_full_disk_gives_one_message_and_keeps_the_last_save(state):
    program = """
        import pathlib, resource, sys
        import numpy as np
        from kimi_k3 import K3Error
        from kimi_k3.offload.disk.saves import Saves

        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        for record, count in ({}, 30), ({"long": "x" * 200_000}, 0):
            try:
                Saves(pathlib.Path(sys.argv[1]), 1).save(record, list(np.random.rand(count, 50_000)))
            except K3Error as error:
                print(error)
    """
    Saves(state, 1).save({"whole": True}, [ids()])
    program = textwrap.dedent(program)
    run = subprocess.run([sys.executable, "-P", "-c", program, state], capture_output=True, text=True)
    cure = "Make room, or choose a place on another drive. The last save is kept."
    assert (run.stderr, run.stdout) == ("", f"Cannot save in {state}: File too large. {cure}\n" * 2)
    assert [path.name for path in state.iterdir()] == ["1"] and Saves(state, 1).record() == {"whole": True}
    assert np.array_equal(*Saves(state, 1).arrays(), ids())


def test_orbax_restores_a_saves_arrays_however_many_commits_they_took(state, monkeypatch):
    import jax.numpy as jnp
    import orbax.checkpoint as orbax

    monkeypatch.setattr("kimi_k3.offload.disk.array_handlers.BATCH_BYTES", 100)
    arrays = [ids(), np.zeros((3, 2), np.float32), jnp.arange(90, dtype="bfloat16"), np.array([-0.0]), np.array(7)]
    Saves(state, 1).save({}, arrays)
    restored = orbax.PyTreeCheckpointer().restore(state / "1" / "arrays")["arrays"]
    for found in (restored, Saves(state, 1).arrays()):
        assert list(map(saves.checksum, found)) == list(map(saves.checksum, arrays))


def test_an_image_that_was_replaced_is_not_shown_in_the_old_ones_place(state, tmp_path):
    image = shutil.copyfile(K3 / "image.png", tmp_path / "screenshot.png")
    model, messages = quiet(), said([{"type": "image", "image": str(image)}])
    model.save_state(state, messages)
    assert model.load_state(state) == messages
    PIL.Image.new("RGB", (28, 28)).save(image)
    with pytest.raises(K3Error, match=r"screenshot\.png has changed"):
        model.load_state(state)


@pytest.mark.slow
def test_nor_within_one_chat(folder, monkeypatch):
    class Typist(io.StringIO):
        def readline(self):
            if (line := super().readline()) == "And this?\n":
                PIL.Image.new("RGB", (28, 28)).save(folder / "image.png")
            return line

    monkeypatch.setattr("sys.stdin", Typist("What is this?\nAnd this?\n"))
    flags = "--backbone", "original", "--max_tokens", 1, "--image", folder / "image.png"
    run = kimi("chat", "--model", add_tokenizer(folder), *flags)
    assert run.status == 2 and "image.png has changed" in run.err
