"""The estimates of the workspace, held above what XLA itself asks for at full width."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest

from kimi_k3 import attnres, init_state
from kimi_k3.attention import after_attention, attend, before_attention
from kimi_k3.experiments.bench.synthetic import K3, K31, Pool
from kimi_k3.kernels import PLAIN, library
from kimi_k3.moe import dense, prepare
from kimi_k3.offload.backends.cpu import backend_on
from kimi_k3.offload.checkpoint.index import WeightIndex
from kimi_k3.offload.disk.buffers import allocate
from kimi_k3.offload.machine.compiling import program_of
from kimi_k3.offload.machine.settings import CHUNK_ROWS
from kimi_k3.offload.memory import footprint
from kimi_k3.offload.runner.reverse.attention import attend_to
from kimi_k3.offload.runner.reverse.pullbacks import floats_of, pullback_of
from kimi_k3.segments import Segments

CPU = backend_on(library.instruction_sets()[0])
pytestmark = pytest.mark.parametrize(
    "config", [pytest.param(K3, id="k3"), pytest.param(K31, id="k31", marks=pytest.mark.slow)]
)


def outlines(config, backbone, kernels, rows, chunk_rows, capacity, dtype):
    """The first layers' blocks, some rows and their stream; and the arguments of `attend` for each mixer."""
    short = replace(config, layers=4, moe_layers=(1,), moe=replace(config.moe, experts=16))
    index = WeightIndex(short, Pool(short, backbone).source)
    blocks = [block.bind(allocate(block.capacity), kernels) for block in index.backbone]
    blocks = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), blocks)
    x = jax.ShapeDtypeStruct((rows, config.width), dtype)
    stream, states = jax.eval_shape(
        lambda x: (attnres.begin(config, x, kernels), init_state(config, capacity, dtype)), x
    )
    segments = Segments(rows, jax.ShapeDtypeStruct((1, 2), jnp.int32), is_decoding=chunk_rows == 1)
    mixers = []
    for layer in 0, 3:
        weights = blocks[2 * layer]
        _, projected = program_of(before_attention).jitted.eval_shape(config, weights, stream)
        heads = jax.ShapeDtypeStruct((rows, weights.mixer.output.shape[1]), jnp.float32)
        mixers.append((weights, projected, segments, [states[layer]], heads))
    return blocks, x, stream, mixers


def stage_bytes(config, backbone, kernels, rows, chunk_rows, dtype=jnp.float32):
    """What XLA holds in each stage, beside the stream and the state."""
    blocks, x, stream, mixers = outlines(config, backbone, kernels, rows, chunk_rows, 4096, dtype)

    def temporary(stage, *arguments):
        return program_of(stage).jitted.lower(config, *arguments).compile().memory_analysis().temp_size_in_bytes

    for weights, projected, segments, states, heads in mixers:
        held = sum(array.size * array.dtype.itemsize for array in jax.tree.leaves((projected, heads)))
        yield held + temporary(before_attention, weights, stream)
        yield held + temporary(attend, weights.mixer, projected, segments, states, heads)
        yield held + temporary(after_attention, weights, stream, heads)
    yield temporary(dense, blocks[1], stream, x)
    yield temporary(prepare, blocks[3], x)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, CHUNK_ROWS])
def test_the_workspace_covers_plain_jax(config, rows):
    assert max(stage_bytes(config, "original", PLAIN, rows, rows)) < footprint.workspace_bytes(config, rows)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize(("rows", "chunk_rows"), [(CPU.decoding_stacks[-1], 1), (CPU.prompt_stacks[-1], CHUNK_ROWS)])
def test_the_workspace_covers_the_largest_group(config, rows, chunk_rows, dtype):
    asked = max(stage_bytes(config, "int8", CPU.kernels, rows, chunk_rows, dtype))
    packed = 6 * rows * config.dense_inner_size  # three bf16 for each input of the widest product
    assert asked + packed < CPU.stacked_workspace_bytes(config, rows, config.moe.top_k)


@pytest.mark.slow
@pytest.mark.parametrize("kernels", [PLAIN, CPU.kernels], ids=repr)
def test_the_workspace_covers_the_reverse_pass(config, kernels):
    blocks, x, stream, mixers = outlines(config, "int8", kernels, CHUNK_ROWS, CHUNK_ROWS, 4096, jnp.float32)
    of_stream, asked = floats_of(stream), []

    def measure(stage, *arguments):
        found = pullback_of(stage).jitted.lower((config,), *arguments).compile().memory_analysis()
        asked.append(found.temp_size_in_bytes + found.output_size_in_bytes)

    for weights, projected, segments, states, heads in mixers:
        measure(attend_to, (weights.mixer, segments), (projected, states), (heads, floats_of(states)))
        measure(before_attention, (weights,), (stream,), (of_stream, projected))
    measure(dense, (blocks[1],), (stream, x), of_stream)
    assert max(asked) < footprint.reverse_workspace_bytes(config, CHUNK_ROWS, 4096, kernels)
