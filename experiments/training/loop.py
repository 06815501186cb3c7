"""The steps of a run, with its saves. A run that is started again goes on from the last one, to the same bits."""

import itertools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import logging

from kimi_k3.errors import ComputedWrongly, K3Error, NotFinite
from kimi_k3.experiments.sweep.estimate import duration
from kimi_k3.experiments.training.batches import Batches
from kimi_k3.experiments.training.lora import Params
from kimi_k3.experiments.training.trainer import State, Trainer
from kimi_k3.offload.api.runtime import Runtime
from kimi_k3.offload.disk.saves import Damaged, Saves

VERSION = 1
SAVE_SECONDS = 10.0  # a step that ends sooner after the last save is not saved
SAY_SECONDS = 5.0
SPARE = 0.9  # of the tokens that fit in a pass. A later run may find a little less memory, and must cut the same passes


class Loop:
    """`rows` has one for each step that is done."""

    def __init__(self, runtime: Runtime, trainer: Trainer, batches: Batches, saves: Saves) -> None:
        self._runtime = runtime
        self._trainer = trainer
        self._batches = batches
        self._saves = saves
        self.rows: list[dict[str, Any]] = []
        self._saved_steps = 0

    def run(self, write: Callable[[Params], str]) -> State:
        """`write` stores an adapter, and returns its place. If a loss is not finite, it gets the last good one."""
        state = self._restored() or self._begun()
        saved_at = said_at = time.monotonic()
        try:
            for documents in itertools.islice(self._batches, len(self.rows), None):
                start = time.monotonic()
                stepped_state, stepped = self._trainer.step(state, len(self.rows), documents)
                now = time.monotonic()
                row = {"step": len(self.rows) + 1, **stepped._asdict(), "seconds": now - start}
                state, self.rows = stepped_state, [*self.rows, row]
                if now - said_at >= SAY_SECONDS or len(self.rows) in (1, self._batches.steps):
                    self._say(row)
                    said_at = now
                if now - saved_at >= SAVE_SECONDS:
                    self._save(state)
                    saved_at = time.monotonic()
        except (NotFinite, ComputedWrongly) as error:
            self._save(state)
            raise self.stopped(error, state, write) from error
        self._save(state)
        return state

    def stopped(self, error: K3Error, state: State, write: Callable[[Params], str]) -> K3Error:
        """For parameters whose loss is not finite."""
        if not (done := len(self.rows)):
            return K3Error(f"The loss is not finite before any training. {error}")
        return K3Error(
            f"The loss is not finite after step {done}, so the run has stopped. {write(state.earlier)} has the adapter "
            f"after step {done - 1}, the last with a finite loss. Start again in another --out with a lower "
            "--learning_rate."
        )

    def _begun(self) -> State:
        first = next(iter(self._batches))
        waves = self._trainer.plan(first).waves
        fitting = [len(first[number].ids) for number in waves[0].items]
        self._trainer.wave_tokens = int(SPARE * sum(fitting)) if waves[1:] else self._batches.tokens
        return self._trainer.initial()

    def _restored(self) -> State | None:
        if not (record := self._saves.record()):
            return None
        outlines, structure = jax.tree.flatten(jax.eval_shape(self._trainer.initial))
        with self._runtime.runner.working():
            arrays = list(map(jnp.asarray, self._saves.arrays()))
        if [(one.size, one.dtype) for one in arrays] != [(one.size, one.dtype) for one in outlines]:
            raise Damaged(
                "The saved state is not that of this adapter and this version of optax. Choose another --out."
            )
        self.rows, self._trainer.wave_tokens = record["rows"], record["wave_tokens"]
        self._saved_steps = len(self.rows)
        self._runtime.terminal.say(f"Going on after step {len(self.rows)} of {self._batches.steps}")
        if following := next(itertools.islice(self._batches, len(self.rows), None), None):
            self._warn_of_less_memory(following)
        return jax.tree.unflatten(
            structure, [one.reshape(like.shape) for one, like in zip(arrays, outlines, strict=True)]
        )

    def _warn_of_less_memory(self, documents: list[Any]) -> None:
        if self._trainer.plan(documents).is_cut_by_memory:
            logging.warning(
                "With this much memory a step takes more passes than it did, so its sums round differently. For the "
                "very adapter of an unbroken run, give the --memory and --device_memory that it began with."
            )

    def _save(self, state: State) -> None:
        if len(self.rows) > self._saved_steps:
            record = {"version": VERSION, "rows": self.rows, "wave_tokens": self._trainer.wave_tokens}
            self._saves.save(record, [np.atleast_1d(array) for array in jax.tree.leaves(state)])
            self._saved_steps = len(self.rows)

    def _say(self, row: dict[str, Any]) -> None:
        steps = self._batches.steps
        left = f", about {duration(row['seconds'] * (steps - row['step']))} left" * (1 < row["step"] < steps)
        rate = row["tokens"] / row["seconds"]
        self._runtime.terminal.say(f"Step {row['step']} of {steps}: loss {row['loss']:.4g}, {rate:,.0f} tokens/s{left}")
