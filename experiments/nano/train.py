"""Training by `jax.grad` through the model's own `forward`."""

import hashlib
import json
import os
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from jaxtyping import Array, Float, Int
from numpy.typing import NDArray

from kimi_k3.config import Config
from kimi_k3.errors import K3Error
from kimi_k3.experiments.nano.recipe import Recipe
from kimi_k3.experiments.nano.weights import Parameters, as_weights, export, initialize, specs
from kimi_k3.model import forward
from kimi_k3.offload import load_tokenizer
from kimi_k3.offload.checkpoint.folder import RANKS
from kimi_k3.offload.checkpoint.shards import read_header
from kimi_k3.offload.disk.array_store import plain_path
from kimi_k3.offload.disk.files import File
from kimi_k3.offload.disk.saves import checksum
from kimi_k3.offload.disk.writing import make_folder, require_empty, require_space, write_atomically
from kimi_k3.offload.runner.spec import NUMERICS

VERSION = 1
TOKENS_FILE = "tokens.safetensors"
SAVE_OVERHEAD_BYTES = 1 << 20

State = dict[str, Any]  # the parameters and the optimizer's state
Report = Callable[[int, float], object]  # takes a step and the mean loss since the last report


def train(
    corpus: str | os.PathLike[str],
    out: str | os.PathLike[str],
    recipe: Recipe = Recipe(),  # noqa: B008 (it is immutable)
    save_every: int = 500,
    report: Report | None = None,
) -> Path:
    """Train on what `build_corpus` wrote, and return the finished checkpoint's folder.

    The same call resumes an interrupted run: a step's batch depends on the seed and its number alone.
    """
    corpus, out = Path(corpus), Path(out).resolve()
    tokenizer, tokens = load_tokenizer(corpus), read_header(File(corpus / TOKENS_FILE))["tokens"].read()
    raw_config, starts = recipe.config(tokenizer), np.flatnonzero(tokens == tokenizer.control["[EOS]"]) + 1
    config, report = Config.from_dict(raw_config), report or partial(_print_loss, time.monotonic())
    _claim(out, {"version": VERSION, "corpus": hashlib.sha256(tokens.data).hexdigest(), **asdict(recipe)})

    parameters = initialize(config, recipe.seed)
    state: State = {"parameters": parameters, "optimizer": _optimizer(config, recipe).init(parameters)}
    only_last = ocp.CheckpointManagerOptions(max_to_keep=1)
    with plain_path(make_folder(out / "state")) as steps, ocp.CheckpointManager(steps, options=only_last) as saved:
        if done := saved.latest_step() or 0:
            state = saved.restore(done, args=ocp.args.StandardRestore(state))
            if (path := out / f"step-{done}.crc32").exists() and path.read_bytes() != _checksums(state):
                raise K3Error(f"{out / 'state'} is damaged: it does not match {path}.")
        losses = []
        for step in range(done + 1, recipe.steps + 1):
            state, loss = _step(config, recipe, state, _batch(tokens, starts, recipe, step))
            losses.append(loss)
            if step % save_every == 0 or step == recipe.steps:
                if not np.isfinite(mean := float(np.mean(jax.device_get(losses)))):
                    raise K3Error(f"The loss is not finite by step {step}. Lower the learning rate.")
                # Orbax would meet a full disk in other threads, each with a traceback.
                size = sum(array.nbytes for array in jax.tree.leaves(state))
                require_space(out, size + SAVE_OVERHEAD_BYTES, "a save", "Make room, and the same call resumes.")
                with write_atomically(out / f"step-{step}.crc32") as file:
                    file.write(_checksums(state))
                saved.save(step, args=ocp.args.StandardSave(state))
                report(step, mean)
                losses = []

    (folder := out / "k3-nano").mkdir(exist_ok=True)
    export(raw_config, state["parameters"], folder)
    for name in (RANKS, "tokenizer_config.json"):
        with write_atomically(folder / name) as file:
            file.write((corpus / name).read_bytes())
    return folder


def _checksums(state: State) -> bytes:
    return json.dumps({"version": VERSION, "crc32": list(map(checksum, jax.tree.leaves(state)))}).encode()


def _claim(out: Path, settings: dict[str, Any]) -> None:
    path = out / "run.json"
    if (earlier := read_object(path)) is None:
        require_empty(out, "training run")
    elif earlier != settings:
        raise K3Error(f"{out} holds a run with another recipe or corpus. Choose a new folder.")
    with write_atomically(path) as file:
        file.write(json.dumps(settings, indent=1).encode())


def read_object(path: Path) -> dict[str, Any] | None:
    """None unless the file is there, and is a JSON object."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return None


def _batch(tokens: NDArray[np.uint16], starts: NDArray[np.intp], recipe: Recipe, step: int) -> NDArray[np.int32]:
    """Windows at random places. Half of those that begin early in a document are moved to its start, as a prompt is."""
    rng = np.random.default_rng([recipe.seed, step])
    places = rng.integers(starts[0], len(tokens) - recipe.length, recipe.batch)
    document = starts[np.searchsorted(starts, places, side="right") - 1]
    places = np.where((places - document < recipe.length) & (rng.random(recipe.batch) < 0.5), document, places)
    return tokens[places[:, None] + np.arange(recipe.length + 1)].astype(np.int32)


def _optimizer(config: Config, recipe: Recipe) -> optax.GradientTransformation:
    warmup, rate = max(1, recipe.steps // 25), recipe.learning_rate
    schedule = optax.warmup_cosine_decay_schedule(rate / warmup, rate, warmup, recipe.steps, rate / 50)
    decayed = {spec.name: spec.is_matrix for spec in jax.tree.leaves(specs(config))}
    adam = optax.adamw(schedule, b2=0.95, weight_decay=recipe.weight_decay, mask=decayed)
    return optax.chain(optax.clip_by_global_norm(1.0), adam)


@partial(jax.jit, static_argnames=("config", "recipe"))
def _step(
    config: Config, recipe: Recipe, state: State, batch: Int[Array, "batch tokens"]
) -> tuple[State, Float[Array, ""]]:
    def loss_and_routes(parameters: Parameters) -> tuple[Float[Array, ""], list[Int[Array, "batch tokens k"]]]:
        run = partial(forward, config, as_weights(config, parameters), dtype=NUMERICS[recipe.numerics])
        output = jax.vmap(run)(batch[:, :-1])
        loss = optax.softmax_cross_entropy_with_integer_labels(output.logits, batch[:, 1:]).mean()
        return loss, [routing.ids for routing in output.routings]

    (loss, routes), gradient = jax.value_and_grad(loss_and_routes, has_aux=True)(state["parameters"])
    updates, optimizer = _optimizer(config, recipe).update(gradient, state["optimizer"], state["parameters"])
    parameters: Any = optax.apply_updates(state["parameters"], updates)

    # The selection bias has no gradient. It is nudged up for the experts with too little load, and down for the rest.
    for layer, ids in zip(config.moe_layers, routes, strict=True):
        load = jnp.sum(ids.reshape(-1, 1) == jnp.arange(config.moe.experts), axis=0)
        name = specs(config).layers[layer].feed_forward.router.bias.name
        parameters[name] += recipe.bias_rate * jnp.sign(load.mean() - load)
    return {"parameters": parameters, "optimizer": optimizer}, loss


def _print_loss(start: float, step: int, loss: float) -> None:
    print(f"step {step}: loss {loss:.4f} after {time.monotonic() - start:.0f} s", flush=True)
