"""Shards that change under an open model."""

import os
import shutil

import pytest
from hub import ID
from installs import SHARDS, install, streaming
from tiny import edit_tensor, flip, ids, quiet, shard, squeezed

from kimi_k3 import K3Error
from kimi_k3.offload.installer.opening import open_checkpoint


def replaced(folder):
    os.replace(shutil.copy2(shard(folder, 2), folder / "new"), shard(folder, 2))  # noqa: PTH105


CHANGES = {
    "replaced": replaced,
    "rewritten": lambda folder: edit_tensor(folder, 2, "self_attn.o_proj.weight", lambda values: -values),
    "with its time put back": lambda folder: flip(shard(folder, 2), 60_000),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("when", ["before any read", "between calls", "within a call"])
def test_the_model_stops_and_names_the_shard(folder, change, when):
    model = squeezed(0, folder) if when == "within a call" else quiet(folder)
    if when == "between calls":
        model.generate(ids(), max_tokens=3)
    if when != "within a call":
        change(folder)
    with pytest.raises(K3Error, match=f"{shard(folder, 2).name} was changed or replaced"):
        model.generate(ids(), max_tokens=3, on_text=lambda _: when == "within a call" and change(folder))


def test_a_new_mode_or_a_backups_link_is_no_change(folder):
    before = (model := squeezed(0, folder)).logits(ids()).logits
    shard(folder, 2).chmod(0o400)
    (folder / "backup").hardlink_to(shard(folder, 3))
    assert (model.logits(ids()).logits == before).all()


def test_state_is_saved_under_the_name_of_the_weights_that_made_it(folder, tmp_path):
    (model := quiet(folder)).generate(ids(), max_tokens=1, reuse=True)
    CHANGES["rewritten"](folder)
    model.save_state(tmp_path / "state")
    with pytest.raises(K3Error, match="before its files changed"):
        quiet(folder).load_state(tmp_path / "state")


def test_a_partial_shard_that_is_made_again(hub):
    partial = streaming(hub).partial(SHARDS[2])
    (model := quiet(ID, expert_cache=0)).logits(ids("prompt5"))
    partial.unlink()
    install(stream=True)
    with pytest.raises(K3Error, match=f"{SHARDS[2]}.* was removed or replaced"):
        model.logits(ids("prompt5"))


def test_an_adopted_shard_that_was_touched_is_checked_once_and_refused_if_it_differs(hub, folder, caplog):
    install(dir=folder)
    shard(folder, 2).touch()
    for _ in "12":
        open_checkpoint(ID)
    assert caplog.text.count(f"{shard(folder, 2)} has been touched") == 1
    flip(shard(folder, 2), 60_000)
    with pytest.raises(K3Error, match=f"{shard(folder, 2)} differs from the hub's"):
        open_checkpoint(ID)
