"""A byte that is flipped in a stored file is noticed, or changes no result. FLIPS=200 makes this a thorough check."""

import os
import random
import shutil
import subprocess
import sys

import pyarrow.parquet as pq
import pytest
from hub import ID
from installs import install, local
from studies import corpus, undrawn
from tiny import K3, LAYER, flip, ids, quiet, with_room_for

from kimi_k3 import K3Error
from kimi_k3.experiments import ablate, rank_experts
from kimi_k3.experiments.routes.traces import open_trace
from kimi_k3.experiments.sweep import resuming, store, waves
from kimi_k3.offload.installer.opening import open_checkpoint

FLIPS = int(os.environ.get("FLIPS", 3))


def outcomes(folder, patterns, use, caplog, flips=FLIPS):
    """For each kind of file, flip bytes one at a time in a fresh state, and say what came of using it."""
    shutil.copytree(folder, saved := folder.with_name("undamaged"), symlinks=True)
    rng, wanted, found = random.Random(0), use(), {}
    for pattern in patterns:
        for _ in range(flips):
            shutil.rmtree(folder)
            shutil.copytree(saved, folder, symlinks=True)
            path = rng.choice(sorted(path for path in folder.glob(pattern) if path.is_file() and path.stat().st_size))
            filled = [place for place, byte in enumerate(path.read_bytes()) if byte]  # most of some files is empty
            flip(path, place := rng.choice(filled), 1 << rng.randrange(8))
            caplog.clear()
            try:
                outcome = "same" if use() == wanted else "warned" if "differs from the hub's" in caplog.text else None
            except K3Error:
                outcome = "refused"
            assert outcome, f"byte {place} of {path} changed the result"
            found.setdefault(pattern, set()).add(outcome)
    return found


def logits(model=K3, **options):
    with quiet(model, **options) as loaded:
        return loaded.logits(ids("prompt5")).logits.tobytes()


def test_an_int8_copy_is_rebuilt(home, caplog):
    logits(backbone="int8")
    found = outcomes(home / "int8-v1", ["*/*.safetensors", "*/*.json"], lambda: logits(backbone="int8"), caplog)
    assert list(found.values()) == [{"same"}] * 2


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.slow
def test_an_install(hub, tmp_path, caplog, stream):
    install(dir=tmp_path / "install", stream=stream)
    assert logits(ID) == local().logits.tobytes()
    patterns = ["*/*.partial", "*/ledger.sqlite*"] if stream else ["*.safetensors", "config.json"]
    outcomes(tmp_path / "install", patterns, lambda: logits(ID), caplog)


@pytest.mark.parametrize("stream", [True, False])
def test_a_flip_in_a_weight_that_an_install_reads(hub, caplog, stream):
    install(stream=stream)
    tensor = open_checkpoint(ID).tensors[f"{LAYER}.2.self_attn.o_proj.weight"]
    flip(tensor.file.path, tensor.offset + 1, 0x80)
    if stream:
        assert logits(ID) == local().logits.tobytes() and "is fetched again" in caplog.text
        hub.requests.clear()
        assert logits(ID) == local().logits.tobytes() and not hub.requests
    else:
        with pytest.raises(K3Error, match=f"{tensor.file.name} differs from what was fetched"):
            logits(ID)


def test_an_edited_config_of_an_install_is_named(hub, home, caplog):
    install()
    path = home / "models" / ID / "config.json"
    flip(path, path.read_bytes().index(b"1e-05") + 4)
    open_checkpoint(ID)
    assert f"{path} differs from the hub's" in caplog.text


@pytest.mark.slow
def test_saved_state(tmp_path, caplog):
    (model := quiet()).generate(ids(), max_tokens=2, reuse=True)
    model.save_state(tmp_path / "state", [{"role": "user", "content": "A message that is long enough. " * 400}])

    def use():
        messages = model.load_state(tmp_path / "state")
        return messages, [prefix.layers[0][0].tobytes() for prefix in model.runtime.engine.prefixes.kept]

    found = outcomes(tmp_path / "state", ["**/record/*", "**/d/*", "**/_*", "**/manifest*"], use, caplog, 4 * FLIPS)
    assert "refused" in found["**/record/*"] & found["**/d/*"]


def test_a_trace(tmp_path, caplog):
    (model := quiet()).generate(ids(), max_tokens=2, trace=(path := tmp_path / "traces" / "trace.parquet"))

    def use():
        trace = open_trace(path)
        weights = [batch.weights.tobytes() for layer in trace.layers for batch in trace.batches(layer)]
        return rank_experts(path, model.config), weights, trace.expert_bytes

    assert "refused" in outcomes(path.parent, ["*"], use, caplog, 10 * FLIPS)["*"]


def test_a_trace_that_its_owner_has_rewritten_is_not_taken_for_damaged(tmp_path):
    (model := quiet()).generate(ids(), max_tokens=2, trace=(path := tmp_path / "trace.parquet"))
    before, file = rank_experts(path, model.config), pq.ParquetFile(path)
    metadata = {key: value for key, value in file.metadata.metadata.items() if key != b"ARROW:schema"}
    pq.write_table(file.read().replace_schema_metadata(metadata), path, compression="none")
    assert b"kimi-k3-seal" in path.read_bytes() and rank_experts(path, model.config) == before


@pytest.mark.slow
def test_an_unfinished_sweep(tmp_path, caplog, monkeypatch):
    path, out = corpus(tmp_path, [ids("prompt150")[:100], ids()]), tmp_path / "out"
    add_part = store.Store.add_part
    monkeypatch.setattr(waves, "plan_one_use", with_room_for(128))
    undrawn(monkeypatch)

    def use():
        result = ablate(K3, path, out=out, top_k=2, progress=False)
        return result.summary["arms"], pq.read_table(out / "positions.parquet")

    def interrupt(self, name, layer, document, table):
        monkeypatch.setattr(resuming, "SAVE_SECONDS", 0 if (layer, document) == (4, 1) else 600)
        if (layer, document) == (5, 1):
            raise KeyboardInterrupt
        add_part(self, name, layer, document, table)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(store.Store, "add_part", interrupt)
        use()
    patterns = ["progress/positions*", "progress/usage*", "**/arrays/**/d/*", "**/record/*", "settings.json"]
    found = outcomes(out, patterns, use, caplog)
    assert [found[pattern] for pattern in patterns[:3]] == [{"same"}] * 3
    shutil.rmtree(out)
    shutil.copytree(tmp_path / "undamaged", out)
    finished = use()
    min(out.glob("progress/usage*")).unlink()
    assert use() == finished


COMPILE = """
import jax, numpy
from kimi_k3.offload.machine.compilation import keep_compilations
keep_compilations()
hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("cache_hits")))
print(jax.jit(lambda x: 2 * x + 1)(numpy.arange(3)), sum(hits))
"""


@pytest.mark.slow
def test_a_compiled_program_that_is_torn_or_flipped_is_replaced(home):
    def run():
        environment = {name: value for name, value in os.environ.items() if "CACHE" not in name}
        done = subprocess.run([sys.executable, "-P", "-c", COMPILE], env=environment, capture_output=True, text=True)
        return done.stdout + done.stderr

    assert run() == "[1 3 5] 0\n"
    [entry] = home.glob("compiled/*")
    for damage in (lambda: os.truncate(entry, 100), lambda: flip(entry, entry.stat().st_size - 9)):
        damage()
        assert [run(), run()] == ["[1 3 5] 0\n", "[1 3 5] 1\n"]
