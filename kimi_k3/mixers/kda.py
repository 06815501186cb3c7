"""Kimi Delta Attention: a linear attention whose memory decays by channel and is corrected by the delta rule."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jax.tree_util import register_dataclass
from jaxtyping import Array, Float, Int

from kimi_k3.config import Config
from kimi_k3.kernels import PLAIN, Kernels, Matrix, matmul, matmuls
from kimi_k3.kernels.fusion import apart
from kimi_k3.mixers.interface import SCAN_CHUNK, Mixer, State, States, Workspace
from kimi_k3.ops import einsum, rms_norm, tuned, widen
from kimi_k3.segments import Segments, each_segment, stacked, unstacked
from kimi_k3.sites import Sites
from kimi_k3.stages import stage
from kimi_k3.tensor_specs import Scope

L2_EPS = 1e-6  # added to the sum of squares, not to their mean

Memory = Float[Array, "heads key value"]


class Terms(NamedTuple):
    """What each token brings to the recurrence."""

    query: Float[Array, "*tokens heads key"]
    key: Float[Array, "*tokens heads key"]
    value: Float[Array, "*tokens heads value"]
    log_decay: Float[Array, "*tokens heads key"]
    strength: Float[Array, "*tokens heads 1"]


@register_dataclass
@dataclass(frozen=True)
class KDAState(State):
    """In few arrays, since each adds to the time of a call."""

    memory: Memory
    history: Float[Array, "3 taps-1 channels"]  # the last inputs of the three convolutions
    latest: Float[Array, "1 heads terms"]  # the last row's `Terms` side by side, for `repeat_step`

    def last_step(self) -> tuple[Array, Array]:
        """A tenth of the state. The memory cannot be rewound, but from these it can be moved on without weights."""
        return self.history, self.latest

    def rewound(
        self, length: int, snapshot: Any, steps: Sequence[Any], call: Callable[..., Any], kernels: Kernels
    ) -> Self:
        state = snapshot
        for history, latest in steps:
            state = KDAState(call(repeat_step, state.memory, latest, kernels), history, latest)
        return state


class Projected(NamedTuple):
    inputs: tuple[Float[Array, "tokens channels"], ...]  # of the three convolutions
    decay: Float[Array, "tokens channels"]
    strength: Float[Array, "tokens heads"]
    gate: Float[Array, "tokens channels"]


@register_dataclass
@dataclass(frozen=True)
class KDAWeights(Mixer):
    name = "kda"
    site_names = ("kda_decay", "kda_beta", "kda_state")

    projections: tuple[Matrix, ...]  # query, key, value
    convolutions: tuple[Float[Array, "channels 1 taps"], ...]  # likewise
    decay: tuple[Matrix, ...]  # factors, applied in order
    decay_bias: Float[Array, "channels"]
    log_rate: Float[Array, "heads"]  # A_log: one for each head, not for each channel
    strength: Matrix
    gate: tuple[Matrix, ...]  # one matrix, or two factors
    norm: Float[Array, "value"]
    output: Matrix

    @jax.named_scope("kda")
    def project(self, config: Config, x: Float[Array, "tokens width"]) -> Projected:
        *inputs, decay, strength, gate = matmuls(x, *self.projections, self.decay[0], self.strength, self.gate[0])
        decay = reduce(matmul, self.decay[1:], decay)
        gate = reduce(matmul, self.gate[1:], gate)
        return Projected(tuple(inputs), decay, strength, gate)

    @jax.named_scope("kda")
    def attend(
        self, config: Config, projected: Projected, segments: Segments, states: States, sites: Sites
    ) -> tuple[Float[Array, "tokens channels"], States]:
        kernels = self.output.kernels

        def by_head(values: Float[Array, "tokens channels"]) -> Float[Array, "tokens heads size"]:
            return rearrange(widen(values), "tokens (heads size) -> tokens heads size", heads=config.kda.heads)

        inputs = list(map(widen, projected.inputs))
        histories: Any = jnp.stack([state.history for state in states], axis=1) if states else [None] * 3
        query, key, value = (
            by_head(convolve(taps, values, segments, history, kernels))
            for taps, values, history in zip(self.convolutions, inputs, histories, strict=True)
        )
        query = with_length(query, config.kda.head_size**-0.5, kernels)
        key = with_length(key, 1, kernels)
        decay = sites("kda_decay", log_decay(config, self.log_rate, by_head(projected.decay + self.decay_bias)))
        strength = sites("kda_beta", jax.nn.sigmoid(widen(projected.strength)))
        terms = Terms(query, key, value, segments.without_padding(decay), segments.without_padding(strength[..., None]))

        if sites.wants("kda_state"):
            [state] = states or []
            sites("kda_state", memories_after(state.memory, sites.apart(terms), segments, sites.hooks.queries))
        memories, read = delta_rule(states and [state.memory for state in states], terms, segments, kernels)

        gated = rms_norm(read, self.norm, config.eps, kernels) * jax.nn.sigmoid(by_head(projected.gate))
        heads = sites("attn_heads", segments.without_padding(gated)).reshape(segments.rows, -1)
        if not memories:
            return heads, None
        histories = [last_inputs(values, segments, history) for values, history in zip(inputs, histories, strict=True)]
        last_rows = (segments.starts + segments.counts - 1)[:, None]
        latest = jnp.concatenate([term[last_rows] for term in terms], axis=-1)
        small_parts = unstacked((jnp.stack(histories, axis=1), latest), kernels)
        return heads, [KDAState(memory, *parts) for memory, parts in zip(memories, small_parts, strict=True)]

    @classmethod
    def specs(cls, config: Config, scope: Scope) -> Self:
        kda, width = config.kda, config.width
        channels = kda.heads * kda.head_size

        def factors(name: str) -> tuple[Any, Any]:
            rank = kda.head_size
            return scope.matrix(f"{name}_a_proj", rank, width), scope.matrix(f"{name}_b_proj", channels, rank)

        return cls(
            projections=tuple(scope.matrix(f"{name}_proj", channels, width) for name in "qkv"),
            convolutions=tuple(scope.float32(f"{name}_conv1d.weight", channels, 1, kda.taps) for name in "qkv"),
            decay=factors("f"),
            decay_bias=scope.float32("dt_bias", channels),
            log_rate=scope.float32("A_log", kda.heads, role="log_rate"),
            strength=scope.matrix("b_proj", kda.heads, width),
            gate=(scope.matrix("g_proj", channels, width),) if kda.full_rank_gate else factors("g"),
            norm=scope.gain("o_norm", kda.head_size, float32=True),
            output=scope.matrix("o_proj", width, channels),
        )

    @staticmethod
    def init_state(config: Config, capacity: int, dtype: np.dtype[Any]) -> KDAState:
        kda = config.kda
        wide = jnp.promote_types(dtype, jnp.float32)
        return KDAState(
            memory=jnp.zeros((kda.heads, kda.head_size, kda.head_size), wide),
            history=jnp.zeros((3, kda.taps - 1, kda.heads * kda.head_size), wide),
            latest=jnp.zeros((1, kda.heads, 4 * kda.head_size + 1), wide),
        )

    @staticmethod
    def head_shape(config: Config) -> tuple[int, int]:
        return config.kda.heads, config.kda.head_size

    @staticmethod
    def site_shapes(config: Config, keys: int) -> tuple[tuple[int, ...], ...]:
        heads, size = config.kda.heads, config.kda.head_size
        return (heads, size), (heads,), (heads, size, size)

    @staticmethod
    def state_floats(config: Config, capacity: int) -> int:
        return config.kda.heads * config.kda.head_size**2 + KDAWeights.step_floats(config)

    @classmethod
    def step_floats(cls, config: Config) -> int:
        return config.kda.heads * config.kda.head_size * (3 * (config.kda.taps - 1) + 5)

    @staticmethod
    def workspace(config: Config, kernels: Kernels, rows: int, capacity: int) -> Workspace:
        size = config.kda.head_size
        channels = config.kda.heads * size
        if kernels.differentiable_delta_rule:
            return Workspace(6 * channels, 10 * rows * channels, 52 * rows * channels)
        attending = channels * (14 * rows + 3 * size + (3 * SCAN_CHUNK**2 if rows > 1 else 0))
        return Workspace(6 * channels, attending, rows * channels * (32 + 4 * SCAN_CHUNK + size // 4))


@stage(overwrites=["memory"])
def repeat_step(memory: Memory, latest: Float[Array, "1 heads terms"], kernels: Kernels) -> Memory:
    """From the memory before a token to the one after it, without the weights."""
    edges = [count * memory.shape[-1] for count in range(1, 5)]
    memories, _ = delta_rule([memory], Terms(*jnp.split(latest, edges, axis=-1)), Segments(1), kernels)
    assert memories
    return memories[0]


def convolve(
    taps: Float[Array, "channels 1 taps"],
    inputs: Float[Array, "tokens channels"],
    segments: Segments,
    histories: Float[Array, "segments taps-1 channels"] | None,
    kernels: Kernels,
) -> Float[Array, "tokens channels"]:
    """A causal convolution of each channel, whose last tap meets the current token. Padding gives zeros."""

    def definition(taps: Array, histories: Array | None, inputs: Array, segments: Segments) -> Array:
        def earlier(back: int) -> Float[Array, "tokens channels"]:
            before = 0 if histories is None else histories[segments.owners, jnp.minimum(segments.offsets - back, -1)]
            shifted = jnp.pad(inputs, ((back, 0), (0, 0)))[: len(inputs)]
            return jnp.where(segments.offsets[:, None] >= back, shifted, before) if back else inputs

        last = taps.shape[-1] - 1
        first, *others = (taps[:, 0, tap] * earlier(last - tap) for tap in range(last + 1))
        # Masked apart, or XLA could fuse either of two products with their sum, and choose by the array's shape.
        total = sum(others, segments.without_padding(first))
        return segments.without_padding(jax.nn.silu(total))

    kernel = kernels.convolve
    call = kernel and (lambda taps, histories, inputs, segments: kernel(taps, histories, inputs, segments.table))
    convolved = tuned(call, definition, taps, histories, inputs, segments)
    return apart(convolved, everywhere=not kernel)  # or its bits would depend on whether there are histories


def last_inputs(
    inputs: Float[Array, "tokens channels"], segments: Segments, histories: Float[Array, "segments taps-1 channels"]
) -> Float[Array, "segments taps-1 channels"]:
    """Each segment's new history. A short segment keeps some of its old one."""
    offsets = segments.counts[:, None] + jnp.arange(-histories.shape[1], 0)
    old = histories[jnp.arange(len(histories))[:, None], jnp.minimum(offsets, -1)]
    return jnp.where(offsets[..., None] >= 0, inputs[segments.starts[:, None] + jnp.maximum(offsets, 0)], old)


def with_length(x: Float[Array, "*rows size"], length: float, kernels: Kernels = PLAIN) -> Float[Array, "*rows size"]:
    """`length * x / sqrt(sum(x^2) + L2_EPS)`."""
    size = x.shape[-1]
    return rms_norm(x, jnp.full(size, length * size**-0.5, x.dtype), L2_EPS / size, kernels)


def log_decay(
    config: Config, log_rate: Float[Array, "heads"], z: Float[Array, "tokens heads key"]
) -> Float[Array, "tokens heads key"]:
    rate = jnp.exp(log_rate.astype(z.dtype))[:, None]
    if config.kda.decay_floor is None:
        return -rate * jax.nn.softplus(z)
    return config.kda.decay_floor * jax.nn.sigmoid(rate * z)


def delta_rule(
    memories: list[Memory] | None, terms: Terms, segments: Segments, kernels: Kernels
) -> tuple[list[Memory] | None, Float[Array, "tokens heads value"]]:
    """Each segment's new memory, and what each token reads from it. Without `memories`, they begin empty."""

    def definition(memories: list[Memory] | None, terms: Terms, segments: Segments) -> tuple[Any, Array]:
        form = recurrent if segments.longest == 1 else chunked
        if memories:
            after, read = each_segment(form, segments, stacked(memories), terms)
            return unstacked(after), read
        empty = jnp.zeros((*terms.key.shape[1:], terms.value.shape[-1]), terms.key.dtype)
        return each_segment(lambda _, terms: (None, form(empty, terms)[1]), segments, None, terms)

    if kernels.differentiable_delta_rule:
        return kernels.differentiable_delta_rule(memories, segments.table, *terms)
    kernel = kernels.delta_rule
    call = kernel and (lambda memories, terms, segments: kernel(memories, segments.table, *terms))
    return tuned(call, definition, memories, terms, segments)


def recurrent(memory: Memory, terms: Terms) -> tuple[Memory, Float[Array, "tokens heads value"]]:
    """The definition, a token at a time: decay, correct what the key recalls toward the value, read."""

    def step(memory: Memory, token: Terms) -> tuple[Memory, Float[Array, "heads value"]]:
        memory = jnp.exp(token.log_decay)[..., None] * memory
        recalled = einsum(token.key, memory, "heads key, heads key value -> heads value")
        # Not factored: XLA would fuse the value's last product into the difference, and a repeated step could not.
        memory += token.key[..., None] * (token.strength * token.value - token.strength * recalled)[:, None]
        return memory, einsum(token.query, memory, "heads key, heads key value -> heads value")

    return jax.lax.scan(step, memory, terms)


def memories_after(
    memory: Memory, terms: Terms, segments: Segments, rows: Int[Array, "queries"]
) -> Float[Array, "queries heads key value"]:
    """After each of those rows, which ascend and lie in the one segment.

    No kernel holds them, so they are made again.
    """
    rows = jnp.asarray(rows)

    def step(row: Array, carried: tuple[Memory, Array]) -> tuple[Memory, Array]:
        memory, found = carried
        memory, _ = recurrent(memory, jax.tree.map(lambda term: term[row][None], terms))
        place = jnp.sum(rows < row)  # the last to write there is the row that was asked for
        return memory, found.at[place].set(memory)

    memory, terms = jax.lax.stop_gradient((memory, terms))
    empty = jnp.zeros((len(rows), *memory.shape), memory.dtype)
    _, found = jax.lax.fori_loop(segments.starts[0], rows[-1].astype(jnp.int32) + 1, step, (memory, empty))
    return found[jnp.searchsorted(rows, rows)]


def chunked(memory: Memory, terms: Terms) -> tuple[Memory, Float[Array, "tokens heads value"]]:
    """The same result as `recurrent`, with the memory touched once for each SCAN_CHUNK tokens."""
    tokens = len(terms.key)

    def cut(term: Float[Array, "tokens heads size"]) -> Float[Array, "chunks heads t size"]:
        padded = jnp.pad(term, ((0, -tokens % SCAN_CHUNK), (0, 0), (0, 0)))
        return rearrange(padded, "(chunks t) heads size -> chunks heads t size", t=SCAN_CHUNK)

    chunks = jax.vmap(jax.vmap(_within_chunk))(jax.tree.map(cut, terms))
    memory, read = jax.lax.scan(jax.vmap(_across_chunk), memory, chunks)
    return memory, rearrange(read, "chunks heads t value -> (chunks t) heads value")[:tokens]


class ScanChunk(NamedTuple):
    """What one head's chunk does, whatever memory it meets. Token `t` sees the correction of each `s` up to itself."""

    terms: Terms
    since_start: Float[Array, "t key"]  # the summed log-decay
    solver: Float[Array, "t s"]  # from each token's error against the incoming memory to its correction
    query_overlap: Float[Array, "t s"]


def _within_chunk(terms: Terms) -> ScanChunk:
    order = jnp.arange(SCAN_CHUNK)
    since_start = jnp.cumsum(terms.log_decay, axis=0)
    # Differences are masked before exp: exp(G[t]) * exp(-G[s]) would overflow within a chunk.
    between = jnp.where((order[:, None] >= order)[..., None], since_start[:, None] - since_start, -jnp.inf)
    faded_keys = terms.key * jnp.exp(between)  # [t, s, key]: key s as it stands at time t
    key_overlap, query_overlap = (jnp.sum(x[:, None] * faded_keys, axis=-1) for x in (terms.key, terms.query))
    return ScanChunk(terms, since_start, _invert_unit_lower(terms.strength * jnp.tril(key_overlap, -1)), query_overlap)


def _across_chunk(
    memory: Float[Array, "key value"], chunk: ScanChunk
) -> tuple[Float[Array, "key value"], Float[Array, "t value"]]:
    (query, key, value, _, strength), since_start = chunk.terms, chunk.since_start
    fade = jnp.exp(since_start)
    errors = strength * (value - einsum(key * fade, memory, "t key, key value -> t value"))
    corrections = einsum(chunk.solver, errors, "t s, s value -> t value")
    read = einsum(query * fade, memory, "t key, key value -> t value")
    read += einsum(chunk.query_overlap, corrections, "t s, s value -> t value")
    written = einsum(key * jnp.exp(since_start[-1] - since_start), corrections, "s key, s value -> key value")
    return fade[-1][:, None] * memory + written, read


def _invert_unit_lower(lower: Float[Array, "t t"]) -> Float[Array, "t t"]:
    """`(I + lower)^-1` by forward substitution. Repeated squaring loses all accuracy on nearly parallel keys."""

    def eliminate(s: Array, inverse: Float[Array, "t t"]) -> Float[Array, "t t"]:
        return inverse - lower[:, s, None] * inverse[s]

    return jax.lax.fori_loop(0, len(lower) - 1, eliminate, jnp.eye(len(lower), dtype=lower.dtype))
