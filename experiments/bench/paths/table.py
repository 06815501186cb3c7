"""All the paths, and choosing some by name."""

import importlib.util
from collections.abc import Sequence
from fnmatch import fnmatchcase

from kimi_k3.config import Config
from kimi_k3.errors import K3Error
from kimi_k3.experiments.bench.paths.model_calls import model_paths
from kimi_k3.experiments.bench.paths.path import TimedPath
from kimi_k3.experiments.bench.paths.server import Serve, server_paths
from kimi_k3.experiments.bench.paths.sizes import Sizes
from kimi_k3.experiments.bench.paths.starting import starting_paths
from kimi_k3.experiments.bench.paths.studies import study_paths
from kimi_k3.experiments.bench.paths.tasks import task_paths

EXTRAS = {"eval": ("lm_eval",), "serve": ("fastapi", "uvicorn")}


def all_paths(sizes: Sizes, config: Config, backbone: str, serve: Serve) -> list[TimedPath]:
    """Those that share the open model come first, so that its weights are loaded once."""
    return [
        *model_paths(sizes, backbone),
        *server_paths(sizes, backbone, serve),
        *study_paths(sizes, config),
        *task_paths(sizes),
        *starting_paths(),
    ]


def choose_paths(paths: list[TimedPath], patterns: Sequence[str]) -> list[TimedPath]:
    """Those that match a pattern, and their plain calls, in the table's order."""
    wanted: set[str | None] = set()
    for pattern in patterns:
        matching = [path for path in paths if fnmatchcase(path.name, pattern)]
        if not matching:
            names = ", ".join(path.name for path in paths)
            raise K3Error(f"{pattern!r:.40} names no path. Give patterns such as 'step*', or choose from {names}.")
        wanted |= {name for path in matching for name in (path.name, path.plain)}
    return [path for path in paths if path.name in wanted]


def is_installed(extra: str) -> bool:
    return all(map(importlib.util.find_spec, EXTRAS[extra]))
