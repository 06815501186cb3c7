"""Ranking experts by how often traces chose them, and fetching the best that a streaming install lacks."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from absl import logging

from kimi_k3.arguments import checked, user_path
from kimi_k3.config import Config
from kimi_k3.errors import K3Error
from kimi_k3.experiments.routes.traces import open_trace
from kimi_k3.offload.checkpoint.places import PRIVATE, ModelName
from kimi_k3.offload.disk.locks import exclusive
from kimi_k3.offload.disk.sizes import parse_size
from kimi_k3.offload.disk.writing import require_space
from kimi_k3.offload.hub import retry
from kimi_k3.offload.installer.install import Install, writing
from kimi_k3.offload.installer.ledger import EVICTABLE
from kimi_k3.offload.installer.opening import installed_layers, open_checkpoint
from kimi_k3.offload.installer.parts import Part, State
from kimi_k3.offload.installer.transfer import Transfer
from kimi_k3.offload.machine.progress import Terminal

Key = tuple[int, int]  # layer, expert
Traces = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
SHOWN_SHARES = (0.1, 0.25, 0.5, 1)  # of the missing experts that the traces chose


@dataclass(frozen=True)
class Option:
    """What would be on the disk after fetching so many of the best missing experts."""

    experts: int
    fetch_bytes: int
    trace_hit_rate: float
    expected_hit_rate: float  # on more text of the kind: no choice counts toward fetching its own expert


@dataclass(frozen=True)
class Warming:
    choices: int  # in the traces
    plan: list[Option]  # from fetching nothing to fetching the most
    fetched_bytes: int
    experts_past_disk_cache: int  # chosen in the traces, and left out of the plan for want of room


def count_choices(traces: Traces, config: Config) -> Counter[Key]:
    counts: Counter[Key] = Counter()
    for path in [traces] if isinstance(traces, str | os.PathLike) else traces:
        trace = open_trace(user_path(path))
        for layer in trace.layers:
            ours = config.moe.experts_in(layer) if layer in config.moe_layers else 0
            if (theirs := trace.experts_in(layer)) != ours:
                raise K3Error(f"{path} is a trace of another model: layer {layer} has {theirs} experts, not {ours}.")
            totals = sum(np.bincount(batch.ids.ravel(), minlength=trace.experts) for batch in trace.batches(layer))
            counts.update({(layer, expert): count for expert, count in enumerate(np.ravel(totals).tolist()) if count})
    if not counts:
        raise K3Error("Give at least one trace. `generate --trace` and `routing` write them.")
    return counts


@checked
def rank_experts(traces: Traces, config: Config) -> dict[int, list[int]]:
    """For each layer, the experts that the traces chose, the most often chosen first. `Model.preload` takes it."""
    ranking = defaultdict(list)
    for (layer, expert), _ in count_choices(traces, config).most_common():
        ranking[layer].append(expert)
    return dict(sorted(ranking.items()))


@checked
def warm(model: ModelName, traces: Traces, *, fetch: str | int | None = None, progress: bool = True) -> Warming:
    """Plan which experts a streaming install should fetch ahead of need, and fetch up to `fetch` bytes of them."""
    budget = None if fetch is None else parse_size(fetch)
    checkpoint = open_checkpoint(model, installed_layers(model) or None)
    in_traces, install = count_choices(traces, checkpoint.config), Install.find(checkpoint.folder)
    counts = Counter({key: count for key, count in in_traces.items() if key[0] < checkpoint.index.layers})
    if not counts:
        raise K3Error(f"The traces have no experts in the {checkpoint.index.layers} layer(s) that are installed.")
    if len(counts) < len(in_traces):
        logging.warning("The counts and hit rates are for the first %d layers alone.", checkpoint.index.layers)
    parts: dict[Key, list[Part]] = defaultdict(list)
    for part in install.ledger.parts(EVICTABLE) if install else []:
        parts[part.layer or 0, part.expert or 0].append(part)
    ranked = [key for key, _ in counts.most_common() if key in parts]
    kept = _within(ranked, parts, install.ledger.setting("disk_cache") if install else None)
    lacking = {key: own for key in kept if (own := [part for part in parts[key] if part.state != State.PRESENT])}
    missing = _within(list(lacking), lacking, budget)

    total = counts.total()
    held = total - sum(counts[key] for key in ranked) + sum(counts[key] for key in kept if key not in lacking)

    def option(count: int) -> Option:
        chosen = [counts[key] for key in missing[:count]]
        size = sum(part.nbytes for key in missing[:count] for part in lacking[key])
        rival = counts[list(lacking)[count]] if count < len(lacking) else 0  # the best of those left out
        sure = sum(choices for choices in chosen if choices - 1 > rival)
        return Option(count, size, (held + sum(chosen)) / total, (held + sure) / total)

    plan = [option(count) for count in sorted({0, *(round(share * len(missing)) for share in SHOWN_SHARES)})]
    if install is None or budget is None:
        return Warming(total, plan, 0, len(ranked) - len(kept))
    best_last = [part for key in reversed(kept) for part in parts[key]]
    _fetch(install, [part for key in missing for part in lacking[key]], best_last, Terminal(quiet=not progress))
    return Warming(total, plan, plan[-1].fetch_bytes, len(ranked) - len(kept))


def _within(keys: list[Key], parts: dict[Key, list[Part]], limit: int | None) -> list[Key]:
    sizes = np.cumsum([sum(part.nbytes for part in parts[key]) for key in keys])
    return keys if limit is None else keys[: int(np.searchsorted(sizes, limit, side="right"))]


def _fetch(install: Install, wanted: list[Part], best_last: list[Part], terminal: Terminal) -> None:
    size, limit = sum(part.nbytes for part in wanted), install.ledger.setting("disk_cache")
    install.default_patience = retry.DOWNLOAD_SECONDS
    with writing(install.folder), exclusive(install.folder / PRIVATE / "download.lock", "downloading"):
        if not install.folders[1:]:
            growth = size if limit is None else min(size, limit - install.ledger.evictable_bytes())
            require_space(install.folder, growth, "warming", "Give a smaller --fetch.")
        install.ledger.touch(best_last)  # so that what makes room is what the traces have no use for
        with Transfer(install) as transfer, terminal.counting("Fetching experts", size) as advance:
            transfer.wait(transfer.fetch([[part] for part in wanted], advance))
        install.ledger.touch(best_last)
        install.ledger.store_touches()
