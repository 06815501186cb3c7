"""Every stored format, under names that some library takes for a pattern, an address or bad text."""

import os
import shutil

import pytest
from hub import ID
from installs import assert_same_bits, install
from studies import corpus, undrawn
from tiny import K3, ids, quiet

from kimi_k3 import K3Error
from kimi_k3.experiments import ablate, rank_experts, verify
from kimi_k3.experiments.sweep import resuming, store
from kimi_k3.offload import load
from kimi_k3.offload.disk import saves

AWKWARD = "runs[1] *?#%41 'a'|b{c}\\é\n/.tmp.__lock/" + os.fsdecode(b"latin-\xe9")


@pytest.fixture
def place(tmp_path, monkeypatch):
    (folder := tmp_path / AWKWARD).mkdir(parents=True)
    monkeypatch.setenv("KIMI_K3_HOME", str(folder / "home"))
    return folder


def test_a_checkpoint_its_int8_copy_a_trace_and_saved_state(place):
    model = quiet(shutil.copytree(K3, place / "model[2]"), backbone="int8")
    first = model.generate(ids(), max_tokens=3, reuse=True)
    model.save_state(place / "state", [{"role": "user", "content": "Hi"}])
    model.generate(ids(), max_tokens=3, trace=(trace := place / "new" / ("long" * 60 + ".parquet")))
    other = quiet(place / "model[2]", backbone="int8")
    assert other.load_state(place / "state") == [{"role": "user", "content": "Hi"}]
    again = other.generate(ids(), max_tokens=3, reuse=True)
    assert (again.token_ids, again.stats.cached_tokens, len(rank_experts(trace, model.config))) == (
        first.token_ids,
        37,
        8,
    )


def test_an_install(hub, place):
    install(dir=[place / "first", place / "second"], stream=True, disk_cache="50kB")
    assert_same_bits(ID)
    install()
    assert_same_bits(place / "first")


@pytest.mark.slow
def test_a_resumed_sweep_and_logits(place, tmp_path, monkeypatch):
    def interrupt(self, name, layer, *rest, add_part=store.Store.add_part):
        if layer == 3:
            raise KeyboardInterrupt
        add_part(self, name, layer, *rest)

    def run(out):
        return ablate(K3, corpus(place, [ids()]), out=out, top_k=2, progress=False).summary["arms"]

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(resuming, "SAVE_SECONDS", 0)
        patch.setattr(store.Store, "add_part", interrupt)
        run(place / "out")
    assert store.Store(place / "out").has_streams(0, None)
    resumed = run(place / "out")
    undrawn(monkeypatch)
    assert resumed == run(tmp_path / "plain")
    quiet().logits(ids()).save(place / "new" / "logits")
    assert not verify(K3, against=place / "new" / "logits", out=place / "verify", max_kl=1e-6).summary["failures"]


def test_a_save_that_the_first_release_made_under_a_bracket_is_read(tmp_path):
    """It gave orbax the path as it was."""
    import orbax.checkpoint as orbax

    items = {"record": orbax.args.JsonSave({}), "arrays": orbax.args.StandardSave({"arrays": [ids()]})}
    with orbax.CheckpointManager(tmp_path / "a[1]") as manager:
        manager.save(1, args=orbax.args.Composite(**items))
    assert [array.tolist() for array in saves.Saves(tmp_path / "a[1]", 1).arrays()] == [ids().tolist()]


def test_a_loop_of_links_is_named(tmp_path, hub):
    (loop := tmp_path / "loop").symlink_to("loop")
    model = quiet()
    for use in (
        lambda: load(loop),
        lambda: install(dir=loop),
        lambda: model.save_state(loop / "state"),
        lambda: model.generate([1], trace=loop / "trace"),
        lambda: ablate(K3, loop, out=tmp_path / "out"),
        lambda: ablate(K3, corpus(tmp_path, [ids()]), out=loop),
    ):
        with pytest.raises(K3Error, match="is a loop of symbolic links"):
            use()
