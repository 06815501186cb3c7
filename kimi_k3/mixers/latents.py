"""MLA's attention over its cache: the definition, and the calls of each device's kernels.

The matrix that would expand latents into keys is applied to the query, and the one for values is applied after the
weighted sum. Where a row keeps only some keys, the definition masks the others, and the kernels never read them.
"""

import einops
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from kimi_k3.kernels import Kernels, Matrix, matmul_by_head, target
from kimi_k3.kernels.formats import dequantize
from kimi_k3.kernels.fusion import apart
from kimi_k3.mixers.cache import KEY_BLOCK, Keys, among
from kimi_k3.ops import einsum, tuned, widen
from kimi_k3.segments import Segments, each_segment
from kimi_k3.sites import Sites

GPU_KEY_BLOCK, GPU_ROW_KEY_BLOCK = 512, 8192  # on a GPU, a step of the loop costs more than 128 keys
MOST_SCORES = 1 << 26  # that a GPU's gradient holds at once, unless one head has more

Query = Float[Array, "tokens heads size"]


def attend_keys(
    expand: Matrix, gain: Array, per_head: Query, shared: Query, segments: Segments, keys: Keys
) -> Float[Array, "tokens heads value"]:
    """`gain` is that of the latents' norm, which bounds their length."""
    arguments = expand, gain, per_head, shared, segments, keys
    if expand.kernels.flash_attention:
        return tuned(_prompt_on_gpu, _by_expanding, *arguments)
    return _through_latents(*arguments)


def _through_latents(
    expand: Matrix, _: Array, per_head: Query, shared: Query, segments: Segments, keys: Keys
) -> Float[Array, "tokens heads value"]:
    query = _to_entries(expand, per_head, shared)
    return _to_values(expand, attend_latents(query, segments, keys, expand.shape[1], expand.kernels), per_head)


def attend_latents(
    query: Float[Array, "tokens heads entry"], segments: Segments, keys: Keys, latent_size: int, kernels: Kernels
) -> Float[Array, "tokens heads latent"]:
    def definition(query: Array, segments: Segments, keys: Keys) -> Array:
        def one(segment: Array, rows: tuple[Array, Array | None]) -> tuple[Array, Array]:
            query, kept = rows
            if keys.offsets is None:
                cache = keys.entries[segment]
            else:  # without the other sequences' entries, since a NaN among them would pass the mask
                is_its = jnp.arange(segments.rows)[:, None] < segments.counts[segment]
                cache = jnp.where(is_its, jnp.roll(keys.entries[0], -keys.offsets[segment], axis=0), 0)
            positions = keys.positions[segment] + jnp.arange(len(query), dtype=jnp.int32)
            # Or XLA would fuse the choice of the cache into attention, and round by the number of segments.
            query, positions, cache = apart((query, positions, cache))
            return segment, causal_attention(query, positions, cache, latent_size, kept)

        return each_segment(one, segments, jnp.arange(len(keys.positions)), (query, keys.kept))[1]

    def by_kernel(query: Array, segments: Segments, keys: Keys) -> Array:
        assert kernels.attend
        return kernels.attend(query, keys.entries, keys.kept_spans(segments), latent_size, keys.kept)

    return tuned(kernels.attend and by_kernel, definition, query, segments, keys)


def _by_expanding(
    expand: Matrix, _: Array, per_head: Query, shared: Query, segments: Segments, keys: Keys
) -> Float[Array, "tokens heads value"]:
    """The same result, from each head's keys and values. For hundreds of queries that is a third of the work.

    In `approx` the products take the tensor cores' TF32, which still has more digits than the cache.
    """
    product = einops.einsum if keys.entries.dtype == jnp.bfloat16 else einsum
    latents, shared_keys = jnp.split(widen(keys.entries).reshape(-1, keys.entries.shape[-1]), [expand.shape[1]], axis=1)
    first, count = keys.spans(segments).T[..., None]
    seen = (first <= jnp.arange(len(latents))) & (jnp.arange(len(latents)) < first + jnp.maximum(count, 1))
    if keys.kept is not None:
        seen &= among(keys.kept, len(latents), -first) | (count == 0)

    @jax.checkpoint
    def one(head: tuple[Array, ...]) -> Float[Array, "tokens value"]:
        weights, own, shared = head
        expanded = product(latents, weights, "keys latent, size latent -> keys size")
        own_keys, values = jnp.split(expanded, [own.shape[-1]], axis=1)
        pairs = jnp.concatenate([own, shared], axis=1), jnp.concatenate([own_keys, shared_keys], axis=1)
        scores = jnp.where(seen, product(*pairs, "tokens size, keys size -> tokens keys"), -jnp.inf)
        return product(jax.nn.softmax(scores), values, "tokens keys, keys value -> tokens value")

    heads = per_head.shape[1]
    weights = dequantize(expand).astype(latents.dtype).reshape(heads, -1, expand.shape[1])
    together = max(n for n in range(1, heads + 1) if heads % n == 0 and (n == 1 or n * seen.size <= MOST_SCORES))
    each = weights, per_head.swapaxes(0, 1), shared.swapaxes(0, 1)
    return jax.lax.map(one, each, batch_size=together).swapaxes(0, 1)


def _prompt_on_gpu(
    expand: Matrix, gain: Array, per_head: Query, shared: Query, segments: Segments, keys: Keys
) -> Float[Array, "tokens heads value"]:
    """A row that keeps all its keys takes the dense kernel, whatever the other rows keep."""
    flash_attention, sparse_attention = expand.kernels.flash_attention, expand.kernels.sparse_attention
    assert flash_attention and sparse_attention
    longest = len(gain) ** 0.5 * jnp.abs(widen(gain)).max()

    def dense(keys: Keys, counts: Int[Array, "segments"]) -> Array:
        table = jnp.stack([segments.starts, counts, keys.firsts, keys.positions], axis=1)
        return flash_attention(per_head, shared, keys.entries, table, expand, longest)

    if keys.kept is None:
        return dense(keys, segments.counts)
    most = keys.kept.shape[1]
    early = keys if keys.offsets is not None else keys._replace(entries=keys.entries[:, : most + -most % KEY_BLOCK])
    early_counts = jnp.clip(most - keys.positions, 0, segments.counts)
    spans = keys.kept_spans(segments)
    drops = spans[:, 1] < keys.spans(segments)[:, 1]

    def with_sparse(values: Array) -> Array:
        dropping = spans.at[:, 1].multiply(drops)
        found = sparse_attention(per_head, shared, keys.entries, dropping, keys.kept, expand, longest)
        return jnp.where(drops[:, None, None], found, values)

    return jax.lax.cond(drops.any(), with_sparse, lambda values: values, dense(early, early_counts))


def _to_entries(expand: Matrix, per_head: Query, shared: Query) -> Float[Array, "tokens heads entry"]:
    return jnp.concatenate(
        [matmul_by_head(per_head, expand, range(per_head.shape[-1]), transposed=True), shared], axis=-1
    )


def _to_values(
    expand: Matrix, latents: Float[Array, "tokens heads latent"], per_head: Query
) -> Float[Array, "tokens heads value"]:
    return matmul_by_head(latents, expand, range(per_head.shape[-1], expand.shape[0] // per_head.shape[1]))


def show_pattern(
    sites: Sites,
    expand: Matrix,
    per_head: Query,
    shared: Query,
    segments: Segments,
    keys: Keys,
    values: Float[Array, "tokens heads value"],
) -> Float[Array, "tokens heads value"]:
    """Attention never holds all its weights, so they are computed again for the rows that were asked for.

    There must be one segment, with a state.
    """
    rows, [cache] = sites.hooks.queries, widen(keys.entries)
    seen = jnp.arange(len(cache)) <= (keys.positions + segments.offsets)[rows, None, None]
    if keys.kept is not None:
        seen &= among(keys.kept[rows], len(cache))[:, None]
    query = jax.lax.stop_gradient(_to_entries(expand, per_head[rows], shared[rows]))
    scores = einsum(query, cache, "rows heads entry, keys entry -> rows heads keys")
    pattern = jax.lax.stop_gradient(jax.nn.softmax(scores, where=seen))
    probed = sites("mla_pattern", pattern)
    if not sites.changes("mla_pattern"):
        return values
    change, latents = seen * (probed - pattern), cache[:, : expand.shape[1]]  # zeros, which carry its gradient
    moved = einsum(change, latents, "rows heads keys, keys latent -> rows heads latent")
    return values.at[rows].add(_to_values(expand, moved, per_head))


def causal_attention(
    query: Float[Array, "tokens heads entry"],
    positions: Int[Array, "tokens"],
    cache: Float[Array, "capacity entry"],
    latent_size: int,
    kept: Int[Array, "tokens k"] | None = None,
) -> Float[Array, "tokens heads latent"]:
    """A running softmax over blocks of the cache, so that neither memory nor rounding depends on its capacity."""
    Running = tuple[Float[Array, "tokens heads 1"], Float[Array, "tokens heads 1"], Float[Array, "tokens heads latent"]]
    keys = KEY_BLOCK if target.platform() != "gpu" else GPU_KEY_BLOCK if len(query) > 1 else GPU_ROW_KEY_BLOCK
    run = min(keys, GPU_KEY_BLOCK)  # one long sum for a few rows would leave most of a GPU idle
    cache = jnp.pad(cache, ((0, -len(cache) % keys), (0, 0)))

    def include(running: Running, start: Int[Array, ""]) -> Running:
        peak, mass, weighted = running
        block = widen(jax.lax.dynamic_slice_in_dim(cache, start, keys))
        scores = einsum(query, block, "tokens heads entry, keys entry -> tokens heads keys")
        seen = start + jnp.arange(keys) <= positions[:, None]
        if kept is not None:
            seen &= among(kept, keys, start) | (kept[:, :1] < 0)  # padding keeps none, and must not divide by 0
        scores = jnp.where(seen[:, None], scores, -jnp.inf)
        new_peak = jnp.maximum(peak, jax.lax.stop_gradient(scores).max(axis=-1, keepdims=True))
        shares, rescale = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        runs = shares.reshape(*peak.shape[:2], -1, run), block[:, :latent_size].reshape(-1, run, latent_size)
        added = einsum(*runs, "tokens heads run keys, run keys latent -> run tokens heads latent").sum(axis=0)
        return new_peak, rescale * mass + shares.sum(axis=-1, keepdims=True), rescale * weighted + added

    def step(running: Running, start: Int[Array, ""]) -> tuple[Running, None]:
        return jax.lax.cond(start <= positions[-1], include, lambda running, _: running, running, start), None

    zeros = jnp.zeros_like(query[..., :latent_size])
    lowest = jnp.finfo(query.dtype).min  # and not -inf, since a row may keep nothing of the first blocks
    empty = (zeros[..., :1] + lowest, zeros[..., :1], zeros)
    if len(cache) == keys and target.platform() == "gpu":  # where the host would wait for each `cond`
        _, mass, weighted = include(empty, jnp.int32(0))
    else:
        (_, mass, weighted), _ = jax.lax.scan(step, empty, jnp.arange(0, len(cache), keys, dtype=jnp.int32))
    return weighted / mass
