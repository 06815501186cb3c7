"""The tiny checkpoints, and ways to alter them and to run them under pressure."""

import base64
import ctypes
import functools
import json
import os
from dataclasses import fields, replace
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import ml_dtypes  # noqa: F401 (teaches NumPy, and so safetensors, about BF16)
import numpy as np
import pytest
from matrices import needs_triton
from safetensors.numpy import load_file, save_file

from kimi_k3.kernels.cuda import tiles
from kimi_k3.offload import load
from kimi_k3.offload.api import settings
from kimi_k3.offload.backends import PLAIN_JAX, cpu, cuda
from kimi_k3.offload.generation.budget import Budget
from kimi_k3.offload.machine.cuda import Copies
from kimi_k3.offload.machine.devices import GPU
from kimi_k3.offload.memory.fit import fit
from kimi_k3.offload.memory.plan import plan_memory, plan_one_use

DATA = Path(__file__).parents[1] / "data"
K3 = DATA / "k3-tiny"
K31 = DATA / "k31-tiny"
NAMES = ["k3-tiny", "linear-tiny"]
PROMPTS = ["prompt5", "prompt37", "prompt150"]
LAYER = "language_model.model.layers"


@functools.cache
def expected(name="k3-tiny"):
    return load_file(DATA / name / "expected.safetensors")


def ids(prompt="prompt37", name="k3-tiny"):
    return expected(name)[f"{prompt}.input_ids"].astype(np.int32)


def close(actual, desired, tolerance):
    np.testing.assert_allclose(actual, desired, rtol=0, atol=tolerance, equal_nan=False)


def by_number(expert_ids, expert_weights):
    """Each token's experts in ascending order, as the oracle has them, and their weights."""
    order = np.argsort(expert_ids, axis=-1)
    return np.take_along_axis(expert_ids, order, axis=-1), np.take_along_axis(expert_weights, order, axis=-1)


@jax.jit
def _slow_copy(values):
    delay = jax.lax.fori_loop(0, 20_000, lambda _, x: jnp.sin(x), 1.0)
    return jax.lax.cond(delay > 0, jnp.copy, jnp.zeros_like, values)


class Driver:
    """Lets the CPU stand in for a GPU. As on NVIDIA's, a copy reads its buffer some time after it was asked for."""

    is_integrated = is_numa_node = False

    def pin(self, buffer):
        pass

    get = staticmethod(jax.device_get)

    def read(self, array, target):
        target[...] = array

    def start_copies(self, copies, to_gpu):
        """They are made only when somebody waits for them."""

        def wait():
            while copies:
                array, pieces = copies.pop()
                for offset, address, size in pieces:
                    assert offset + size <= array.nbytes
                    ends = array.block_until_ready().unsafe_buffer_pointer() + offset, address
                    ctypes.memmove(*(ends if to_gpu else ends[::-1]), size)

        return Copies(wait, lambda: not copies)

    def put(self, tree):
        def copy(values):
            if not isinstance(values, np.ndarray):
                return values
            return _slow_copy(jax.device_put(values)) if values.dtype == np.uint8 else jnp.array(values.copy())

        return jax.tree.map(copy, tree)


def nvidia():
    """For `quiet`: a stand-in, unless there is a real one."""
    return None if jax.default_backend() == "gpu" else "nvidia"


def standing_in(gpu):
    """With `gpu`, the CPU stands in for an NVIDIA or an Apple GPU."""
    open_devices = settings.open_devices

    def with_gpu(*arguments):
        return open_devices(*arguments)[0], GPU(10**10, 0, Driver()) if gpu == "nvidia" else GPU()

    return mock.patch.object(settings, "open_devices", with_gpu if gpu else open_devices)


def quiet(folder=K3, gpu=None, **options):
    with standing_in(gpu):
        return load(folder, progress=False, **options)


def on_instruction_set(name, monkeypatch):
    if name == "cuda" and not tiles.CAN_LAUNCH:
        pytest.skip(needs_triton.kwargs["reason"])
    backend = {"cuda": cuda.CUDA, "jax": PLAIN_JAX}.get(name) or cpu.backend_on(name)
    monkeypatch.setattr(settings, "choose_backend", lambda _: backend)


def fitted_by(model, plan_of):
    """The model generates under the plans that `plan_of(budget, work)` gives. `budget` is the real one."""

    def as_kind(kind, budget):
        return kind(*(getattr(budget, field.name) for field in fields(budget)))

    class Altered(Budget):
        def fit(self, work):
            return plan_of(as_kind(Budget, self), work)

        def require_fit(self, work, refuse=None):
            plan = self.fit(work)
            assert plan, f"{work} was to run, and does not fit."
            return plan

    model.runtime.engine.budget = as_kind(Altered, model.runtime.engine.budget)
    return model


def squeezed(spare_bytes, folder=K3, gpu_spare_bytes=None, **options):
    """A model whose budgets are always so many bytes above the least that the work at hand needs."""

    def spend(needs, _, cache_limit):
        spare = gpu_spare_bytes if needs.on_gpu and gpu_spare_bytes is not None else spare_bytes
        return plan_memory(needs, needs.minimum_bytes + spare, cache_limit)

    def plan_of(budget, work):
        return fit(replace(budget.demand(work), wants_spare_slot=False, wants_embedding=False), budget.machine, spend)

    return fitted_by(quiet(folder, **options), plan_of)


def replanned(model, **changes):
    return fitted_by(model, lambda budget, work: replace(budget.require_fit(work), **changes))


def one_item_a_wave():
    """While this is entered, no two documents, prompts or paths fit in a pass together."""
    return mock.patch("kimi_k3.offload.memory.waves.fit", lambda *_: None)


def with_room_for(rows):
    """In place of `plan_one_use`: a budget that holds so many rows in a pass."""

    def spend(needs, budget_bytes, cache_limit):
        if needs.least_rows > rows:
            return None
        return plan_one_use(replace(needs, rows=min(rows, needs.rows)), budget_bytes, cache_limit)

    return spend


def shard(folder, layer):
    return next(folder.glob(f"model-{layer + 1:05}-*"))


def all_tensors(folder):
    return {
        name: array for path in sorted(folder.glob("model*.safetensors")) for name, array in load_file(path).items()
    }


def single_file(folder, tensors, config_from=K3):
    folder.mkdir()
    (folder / "config.json").write_bytes((config_from / "config.json").read_bytes())
    save_file({name: np.ascontiguousarray(array) for name, array in tensors.items()}, folder / "model.safetensors")
    return folder


def edit_tensor(folder, layer, name, change):
    tensors = load_file(shard(folder, layer))
    tensors[f"{LAYER}.{layer}.{name}"] = change(tensors[f"{LAYER}.{layer}.{name}"])
    save_file(tensors, shard(folder, layer))


def flip(path, place, mask=0x01):
    """Change one byte, and leave the file's size and modification time as they were."""
    status = path.stat()
    with path.open("r+b") as file:
        file.seek(place)
        byte = file.read(1)[0]
        file.seek(place)
        file.write(bytes([byte ^ mask]))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def edit_json(path, change):
    contents = json.loads(path.read_text())
    change(contents)
    path.write_text(json.dumps(contents))


def add_tokenizer(folder):
    """256 bytes, two merges, and control tokens at the ids that k3-tiny's config names."""
    tokens = [bytes([byte]) for byte in range(256)] + [b"he", b"ll"]
    (folder / "tiktoken.model").write_text(
        "".join(f"{base64.b64encode(t).decode()} {n}\n" for n, t in enumerate(tokens))
    )
    markers = ["open", "close", "sep", "media_begin", "media_content", "media_end"]
    control = {281: "[EOS]", 282: "<|end_of_msg|>", 285: "<|media_pad|>", 287: "[PAD]"}
    control |= {token: f"<|{marker}|>" for token, marker in enumerate(markers, 270)}
    added = {str(token): {"content": spelling} for token, spelling in control.items()}
    (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added, "eos_token": "[EOS]"}))
    return folder


def decode_mxfp4(codes, scales):
    """The format's definition, independent of the code under test."""
    magnitudes = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    values = np.concatenate([magnitudes, -magnitudes])[np.stack([codes & 15, codes >> 4], -1).reshape(len(codes), -1)]
    return (values * np.repeat(2.0 ** (scales.astype(int) - 127), 32, axis=1)).astype(np.float32)
