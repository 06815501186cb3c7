"""Gradients of a metric of the logits at the model's sites."""

from collections.abc import Sequence

from kimi_k3.captures import CaptureLike, Wanted, resolve
from kimi_k3.config import Config
from kimi_k3.errors import K3Error
from kimi_k3.metrics import Metric
from kimi_k3.offload.api.results import Gradients
from kimi_k3.offload.api.reversal import Item, Reversal, require_differentiable
from kimi_k3.offload.api.runtime import Runtime
from kimi_k3.offload.generation.prompts import Prompt
from kimi_k3.offload.generation.recorders import CaptureRecorder
from kimi_k3.offload.generation.stats import Timing
from kimi_k3.offload.memory.demand import Demand
from kimi_k3.offload.runner.reverse.tape import BY_CHOICE
from kimi_k3.offload.runner.selection import selections_for
from kimi_k3.offload.runner.spec import RunSpec


def differentiate(
    runtime: Runtime, specs: list[RunSpec], prompts: list[Prompt], metrics: Sequence[Metric], wrt: CaptureLike
) -> list[Gradients]:
    """There is a spec and a metric for each prompt."""
    config, wanted = runtime.config, _wanted(runtime.config, wrt)
    lengths = [len(prompt.ids) for prompt in prompts]
    selections = selections_for(config, specs, wanted, lengths, runtime.settings.chunk_rows)
    values, gradients = (list(map(CaptureRecorder, selections, lengths, lengths)) for _ in range(2))
    items = list(map(Item, prompts, specs, metrics, values))
    require_differentiable(runtime, items)
    results = Demand(host_bytes=2 * sum(recorder.nbytes for recorder in values))
    by_choice = [site for site, _ in {(one.site, one.layer) for one in wanted if one.site in BY_CHOICE}]
    with runtime.turn():
        runtime.agree(specs, prompts, wrt=[one.key for one in wanted])
        reversal = Reversal(runtime, items, results, by_choice)
        reversal.get_ready()
        runtime.runner.traffic.reset()
        found_values, timing = list[float](), Timing()
        for wave in reversal.waves:
            with timing.loading():
                reversal.arrange(wave)
            with timing.reading():
                of_wave, layers = reversal.run(wave.items, min(one.layer for one in wanted))
                for layer, number, chunk, found in layers:
                    values[number].add_layer(layer, chunk, found.values)
                    gradients[number].add_layer(layer, chunk, found.gradients)
            found_values += of_wave
        stats = timing.stats(runtime.runner.traffic)
    return [
        Gradients(prompt.ids, value, back.results(length), forth.results(length), variant, stats)
        for prompt, length, value, back, forth, variant in zip(
            prompts, lengths, found_values, gradients, values, runtime.variants(specs), strict=True
        )
    ]


def _wanted(config: Config, wrt: CaptureLike) -> list[Wanted]:
    wanted = resolve(config, wrt)
    sites = [one.site for one in wanted]
    if not wanted:
        raise K3Error("wrt names no site. Give a list such as ['embedding', 'expert_weights'].")
    if "expert_ids" in sites:
        raise K3Error("expert_ids are integers, and have no gradient. Ask for expert_weights.")
    if "kda_state" in sites:
        raise K3Error("kda_state can be captured, and has no gradient. Ask for kda_decay or kda_beta.")
    if choosing := [site for site in sites if site in ("index_scores", "index_ids")]:
        raise K3Error(f"{choosing[0]} has no gradient, since the choice of keys is held fixed. Ask for mla_pattern.")
    if any(one.capture.reduce for one in wanted):
        raise K3Error("A site in wrt may have `positions`, but no `reduce`.")
    return wanted
