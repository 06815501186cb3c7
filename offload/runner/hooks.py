"""Running a stage with the captures and edits that its chunks have at its sites. Without any, it is the plain stage."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from kimi_k3.attnres import Stream
from kimi_k3.kernels import is_native
from kimi_k3.model import LayerState
from kimi_k3.offload.runner import stages
from kimi_k3.offload.runner.captures import HELD
from kimi_k3.offload.runner.groups import Group, Member
from kimi_k3.sites import READ_ONLY, Hooks, Seen, require_sound
from kimi_k3.traced import takes_lengths

STAGE_SITES = {
    "embedded": ("embedding",),
    "before_attention": ("attn_mix", "attn_in"),
    "attend": ("kda_decay", "kda_beta", "mla_pattern", "attn_heads"),
    "add_attention": ("attn_out",),
    "mlp_input": ("mlp_mix", "mlp_in"),
    "after_attention": ("attn_out", "mlp_mix", "mlp_in"),
    "choose": ("router_affinity", "expert_ids", "expert_weights"),
    "latent_input": ("latent_in",),
    "prepare": ("latent_in", "shared_out"),
    "visit_shared": ("shared_out",),
    "visit_experts": ("expert_out",),
    "combine": ("latent_out", "mlp_out", "block_sum"),
    "around_experts": ("latent_in", "shared_out", "latent_out", "mlp_out", "block_sum"),
    "dense": ("mlp_out", "block_sum"),
    "lens": ("lens",),
    "final": ("final",),
}


def at_sites(stage: Any, layer: int, group: Group, member: Member | None = None) -> Callable[..., Any]:
    """The stage with its hooks. What it captures goes to the `member` that it takes, or else to the group."""
    hooks = hooks_for(stage.__name__, layer, group, member, HELD) if group.has_hooks else None
    run = _run if is_native(group.kernels) else _run_beside
    return stage if hooks is None else partial(run, stage, hooks, layer, member or group)


def hooks_for(stage: str, layer: int, group: Group, member: Member | None, skipped: Any = ()) -> Hooks | None:
    """None if there is nothing to do. A chunk that has edits is a group by itself."""
    chunks, sites = [own.chunk for own in ([member] if member else group.members)], STAGE_SITES[stage]
    capture = frozenset(s for s in sites if s not in skipped and any(chunk.wants(s, layer) for chunk in chunks))
    edits = {site: own for site, own in group.edits(layer).items() if site in sites}
    if not (capture or edits):
        return None
    chunk, queries = chunks[0], None
    if member and READ_ONLY in capture:
        queries = np.arange(member.rows) if chunk.queries is None else chunk.queries
    if not edits:
        return Hooks(capture, queries=queries)
    lengths = chunk.sequence.lengths if any(map(takes_lengths, edits.values())) else None
    return Hooks(capture, edits, chunk.at(np.int32(layer)), np.int32(len(chunk.ids)), queries, lengths)


def note(seen: Seen, layer: int, owner: Group | Member) -> None:
    require_sound(jax.device_get(seen.sound), layer)
    owner.seen |= seen.values


def _run(stage: Any, hooks: Hooks, layer: int, owner: Group | Member, *arguments: Any) -> Any:
    result, seen = stage(*arguments, sites=hooks)
    note(seen, layer, owner)
    return result


def _run_beside(stage: Any, hooks: Hooks, layer: int, owner: Group | Member, *arguments: Any) -> Any:
    """XLA fuses a stage otherwise once it has hooks, and on a GPU its sums then round otherwise.

    So it runs on copies of what it overwrites, and unless an edit changed a value, the plain stage gives the result.
    """
    copies = (stages.copy(own) if isinstance(own, Stream | LayerState | jax.Array) else own for own in arguments)
    result, seen = stage(*copies, sites=hooks)
    note(seen, layer, owner)
    return result if any(jax.device_get(seen.changed).values()) else stage(*arguments)
