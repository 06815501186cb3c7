"""A file of logits or a trace replaces an earlier one, and nothing else."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from command import kimi
from tiny import quiet, shard

from kimi_k3 import Capture, K3Error


def test_no_other_file_is_replaced(folder, tmp_path):
    model = quiet()
    run = model.logits([1, 2])
    pq.write_table(pa.table({"text": ["mine"]}), tmp_path / "corpus.parquet")
    (tmp_path / "link").symlink_to(shard(folder, 1))
    for path in (shard(folder, 0), folder / "config.json", tmp_path / "corpus.parquet", tmp_path / "link"):
        before = path.read_bytes()
        with pytest.raises(K3Error, match="not a kimi-k3-logits file"):
            run.save(path)
        with pytest.raises(K3Error, match="not a kimi-k3-trace file"):
            model.generate([1, 2], max_tokens=1, trace=path)
        command = kimi("logits", "--model", folder, "--ids", "1,2", "--out", path)
        assert (command.status, "Variant" in command.err, path.read_bytes()) == (2, False, before)


def test_an_empty_file_and_one_of_the_same_kind_are(tmp_path):
    model = quiet()
    logits, trace = tmp_path / "logits", tmp_path / "trace"
    for path in (logits, trace):
        path.touch()
    for _ in range(2):
        model.logits([1, 2]).save(logits)
        model.generate([1, 2], max_tokens=1, trace=trace)
    with pytest.raises(K3Error, match="left alone"):
        model.logits([1, 2]).save(trace)


def test_a_capture_is_not_dropped_for_its_name(tmp_path):
    with pytest.raises(K3Error, match="another `name`"):
        quiet().logits([1, 2], capture=Capture("final", name="logits")).save(tmp_path / "logits")
