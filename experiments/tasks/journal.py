"""The tokens that a study has generated. Each save is a file of those that came since the one before."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
from absl import logging

from kimi_k3.errors import K3Error
from kimi_k3.experiments.harness.samples import Answer
from kimi_k3.experiments.sweep.store import Store

MOST_FILES = 64  # then they are joined into one
TOKENS = pa.schema(
    {"arm": pa.int32(), "request": pa.int64(), "start": pa.int64(), "token_ids": pa.large_list(pa.int32())}
    | {"finish_reason": pa.string(), "error": pa.string(), "on_cpu": pa.string()}
)

Key = tuple[int, int]  # an arm's place, and a request's number


class Journal:
    def __init__(self, store: Store, name: str, on_cpu: str) -> None:
        """`on_cpu` is the CPU's share of decoding, which all the tokens must have in common."""
        self._store = store
        self._name = name
        self._on_cpu = on_cpu
        self._files = store.kept_names(name)
        self.answers: dict[Key, Answer] = {}
        for file in self._files:
            if (table := store.kept(file)) is None:
                logging.warning("Some saved tokens are damaged (%s), and will be generated again.", file)
            else:
                self._read(table)
        self._saved = {key: len(answer.token_ids) for key, answer in self.answers.items()}

    def save(self, keys: Iterable[Key]) -> None:
        """What is new of these answers."""
        if len(self._files) < MOST_FILES:
            self._write({key: self._saved.get(key, 0) for key in keys})
            return
        earlier = list(self._files)
        self._write(dict.fromkeys(self.answers, 0))
        self._store.forget(earlier)
        del self._files[: len(earlier)]

    def _read(self, table: pa.Table) -> None:
        """Tokens that follow a lost file are passed over."""
        if (other := table["on_cpu"][0].as_py()) != self._on_cpu:
            raise K3Error(
                f"{self._store.out} holds tokens for which the CPU multiplied {other or 'no share'}. "
                "Give the same --cpu_experts, --cpu_split and --cpu_shared_experts, or choose another --out."
            )
        for row, tokens in zip(table.drop_columns("token_ids").to_pylist(), table["token_ids"], strict=True):
            answer = self.answers.setdefault((row["arm"], row["request"]), Answer())
            if row["start"] <= len(answer.token_ids):
                answer.token_ids = np.concatenate([answer.token_ids[: row["start"]], tokens.values.to_numpy()])
                answer.finish_reason = row["finish_reason"]
                answer.error = row["error"]

    def _write(self, starts: dict[Key, int]) -> None:
        rows = []
        for (arm, request), start in starts.items():
            answer = self.answers[arm, request]
            row = {"arm": arm, "request": request, "start": start, "token_ids": answer.token_ids[start:]}
            rows.append(row | {"finish_reason": answer.finish_reason, "error": answer.error, "on_cpu": self._on_cpu})
        number = 1 + int(self._files[-1].split("-")[-2]) if self._files else 0
        self._store.keep(file := f"{self._name}-{number:09}-{len(rows)}", pa.Table.from_pylist(rows, TOKENS))
        self._files.append(file)
        self._saved |= {key: len(self.answers[key].token_ids) for key in starts}
