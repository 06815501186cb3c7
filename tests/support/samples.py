"""The samples of stored files in `tests/data`, and the calls that made those of commit 20bc4ac."""

import contextlib
import shutil
import sqlite3
import tarfile

import jax.numpy as jnp
import numpy as np
import pyarrow.parquet as pq
import pytest
from tiny import DATA, K3

from kimi_k3 import Edit
from kimi_k3.experiments import Quantize, ablate, attribute, capture, routing, score_tasks, verify

CLAIMED, PRESENT = 1, 2  # states of a part in the ledger
MACHINE = {"kernels": "jax", "device": "cpu", "progress": False}
STEERING = np.linspace(-1, 1, 56, dtype=np.float32)
TASK = {
    "task": "choose",
    "dataset_path": "json",
    "dataset_kwargs": {"data_files": {"test": "choices.jsonl"}},
    "test_split": "test",
    "output_type": "multiple_choice",
    "doc_to_text": "text",
    "doc_to_choice": "choices",
    "doc_to_target": "label",
    "target_delimiter": "",
}


def to_bfloat16(matrix):
    return matrix.astype(jnp.bfloat16).astype(jnp.float32)


# A sample's folder, with its study and the arguments that made it. Paths are from the archive's root.
STUDIES = {
    "ablate": (ablate, {"arms": ["zero=shared_out@2-4", "quantize=kda:int4", "quantize=experts:int3g32@5-8"]}),
    "functions": (
        ablate,
        {"arms": {"steered": Edit.add("mlp_out@3", STEERING), "rounded": Quantize("shared", to_bfloat16)}},
    ),
    "scan": (ablate, {"scan": "k=2", "scan_layers": 4, "budget": "80kB"}),
    "verify": (verify, {"arms": ["mxfp4", "int8:kda"]}),
    "routing": (routing, {"seq_len": 6, "max_tokens": 36}),
    "capture": (capture, {"sites": ["embedding", "expert_ids@1", "mlp_out@4"], "positions": [0, -1]}),
    "attribute": (attribute, {"checks": 1}),
    "patching": (
        attribute,
        {"corpus": None, "prompt": [243, 10, 22], "target": 14, "against": [243, 46, 22], "checks": 1},
    ),
}


def run_study(name, out):
    study, options = STUDIES[name]
    return study("install", out=out, **{"corpus": "corpus.jsonl"} | options | MACHINE)


def run_tasks(out):
    return score_tasks("install", tasks=[TASK], arms=["k=1"], out=out, **MACHINE)


def unpack(archive, folder, only=""):
    with tarfile.open(DATA / archive) as samples:
        members = [member for member in samples if member.name.removeprefix("./").startswith(only)]
        samples.extractall(folder, members, filter="data")
    return folder


def refill(folder):
    """A sample leaves out the bytes that k3-tiny has. They are put where its ledger says that they are.

    A copy of the ledger is read, since opening one folds in the log that a killed process left. Returns the parts.
    """
    copy = shutil.copytree(folder / "kimi-k3-install", folder.with_name("ledger"))
    with contextlib.closing(sqlite3.connect(copy / "ledger.sqlite")) as ledger:
        files = ledger.execute("SELECT name, size FROM files WHERE role IS NOT NULL").fetchall()
        parts = ledger.execute("SELECT file, start, stop, state FROM parts").fetchall()
    for name, size in files:
        if partial := next(folder.glob(f"kimi-k3-install/{name}.*.partial"), None):
            whole, held = (K3 / name).read_bytes(), bytearray(size)
            for file, start, stop, state in parts:
                if (file, state) == (name, PRESENT):
                    held[start:stop] = whole[start:stop]
            partial.write_bytes(held)
        else:
            shutil.copy(K3 / name, folder)
    return parts


def stamps(paths):
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in paths}


def assert_holds(new, old, tolerance, where):
    """`new` has all that `old` has, and perhaps more keys."""
    if isinstance(old, dict):
        assert old.keys() <= new.keys(), where
        for key in old:
            assert_holds(new[key], old[key], tolerance, f"{where}.{key}")
    elif isinstance(old, list):
        assert len(new) == len(old), where
        for number, pair in enumerate(zip(new, old, strict=True)):
            assert_holds(*pair, tolerance, f"{where}[{number}]")
    else:
        assert new == (pytest.approx(old, tolerance, tolerance, nan_ok=True) if isinstance(old, float) else old), where


def tables(out):
    return {path.stem: pq.read_table(path) for path in out.glob("*.parquet")}
