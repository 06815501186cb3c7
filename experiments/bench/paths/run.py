"""One run of `bench --paths`: choose the model and the paths, make the weights, and time each path."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from kimi_k3.errors import K3Error
from kimi_k3.experiments.bench.paths.path import TimedPath
from kimi_k3.experiments.bench.paths.server import Serve
from kimi_k3.experiments.bench.paths.sizes import SIZES
from kimi_k3.experiments.bench.paths.subject import choose_model, open_subject
from kimi_k3.experiments.bench.paths.table import all_paths, choose_paths, is_installed
from kimi_k3.experiments.bench.paths.timing import PathTime, Timer
from kimi_k3.offload.api.settings import make_settings
from kimi_k3.offload.checkpoint.places import ModelName
from kimi_k3.offload.machine.hardware import hardware


@dataclass(frozen=True)
class PathsBenchmark:
    hardware: dict[str, Any]
    model: str
    synthetic: bool
    numerics: str
    backbone: str  # of the open model; the studies have the original one
    kernels: str
    sizes: str
    bytes_per_second: dict[str, float]  # of the memory; and of the link and the disk, where they play a part
    paths: dict[str, PathTime]  # the worst first
    skipped: dict[str, str]  # the paths whose extra is not installed, with its name


def bench_paths(
    model: ModelName | None,
    patterns: Sequence[str],
    serve: Serve,
    *,
    layers: int | None = None,
    from_memory: bool = False,
    is_slice: bool = False,
    sizes: str | None = None,
    repeats: int | None = None,
    profile: bool = False,
    on_path: Callable[[PathTime], object] = lambda _: None,
    say: Callable[[str], object] = lambda _: None,
    numerics: str = "exact",
    backbone: str = "int8",
    **machine: Any,
) -> PathsBenchmark:
    """`on_path` gets each path's figures as soon as they are known. `machine` has the other options of `load`."""
    if repeats is not None and repeats < 0:
        raise K3Error(f"repeats must be 0 or more, not {repeats}.")
    chosen = choose_model(model, layers, from_memory, is_slice)
    settings = make_settings(**machine)
    sizes = sizes or ("full" if settings.gpu else "small")
    wanted = choose_paths(all_paths(SIZES[sizes], chosen.config, backbone, serve), patterns)
    skipped = {path.name: path.extra for path in wanted if path.extra and not is_installed(path.extra)}
    paths = [path for path in wanted if path.name not in skipped]
    backbones = sorted({path.backbone for path in paths if path.backbone})
    options = machine | {"numerics": numerics, "backbone": backbone, "progress": False}
    results = []
    with open_subject(chosen, backbones, settings, options) as subject:
        subject.rates.probe()
        timer = Timer(subject, repeats, say)
        for path in paths:
            results.append(_try_path(timer, path, profile))
            on_path(results[-1])
        subject.release()
        subject.rates.probe()  # the first probe may have met a slow spell, which would flatter every path
        for result in results:
            result.set_floor(subject.rates)
    return PathsBenchmark(
        hardware=hardware(settings.device),
        model=chosen.title,
        synthetic=chosen.checkpoint is None,
        numerics=numerics,
        backbone=backbone,
        kernels=settings.backend.name,
        sizes=sizes,
        bytes_per_second=subject.rates.measured,
        paths={result.name: result for result in sorted(results, key=_badness, reverse=True)},
        skipped=skipped,
    )


def _try_path(timer: Timer, path: TimedPath, profile: bool) -> PathTime:
    """One that does not fit the memory, say, leaves the others to be timed."""
    try:
        result = timer.time(path)
        result.profile = timer.profile(path) if profile else None
    except (K3Error, jax.errors.JaxRuntimeError) as error:
        return PathTime(path.name, path.title, problem=str(error))
    return result


def _badness(result: PathTime) -> tuple[bool, float, float]:
    """The plain call decides, since work that is bound by arithmetic lies far above a floor of bytes."""
    return result.problem is not None, result.over_plain or 0, result.over_floor or 0
