"""lm-evaluation-harness's own command line, with this model registered."""

import argparse
import json
import sys
from typing import Any

import lm_eval.models  # noqa: F401 (it registers the harness's own models)
from lm_eval.__main__ import cli_evaluate
from lm_eval.api.registry import model_registry
from lm_eval.config.evaluate_config import EvaluatorConfig

from kimi_k3.errors import K3Error
from kimi_k3.experiments.harness.model import NAME

OTHER_COMMANDS = ("ls", "validate")


def run_harness(arguments: list[str]) -> None:
    """`--model` may be left out, or name a checkpoint as it does for the other commands. So does `--policy`."""
    before = sys.argv
    try:
        if not arguments or arguments[0] not in OTHER_COMMANDS:
            arguments = ["run", *_with_model(arguments[arguments[:1] == ["run"] :] or ["--help"])]
        sys.argv = ["kimi-k3 eval", *arguments]
        cli_evaluate()
    except (ValueError, FileNotFoundError) as error:  # as it reports an unknown task or a missing file
        raise K3Error(f"lm-evaluation-harness: {error}") from error
    finally:
        sys.argv = before


def _with_model(arguments: list[str]) -> list[str]:
    parser = _parser()
    parser.add_argument("--model", "-M", default=NAME)
    parser.add_argument("--policy")
    given, rest = parser.parse_known_args(arguments)
    if given.policy is not None:
        rest += _model_args({"policy": given.policy})
    if given.model != NAME and given.model in model_registry:
        return ["--model", given.model, *rest]
    if given.model != NAME:
        rest += _model_args({"pretrained": given.model})
    return ["--model", NAME, *_implied_model_args(arguments), *rest]


def _implied_model_args(arguments: list[str]) -> list[str]:
    """Those that the harness's other flags imply. They go first, so that any on the command line override them."""
    parser = _parser()
    parser.add_argument("--seed", default="")
    parser.add_argument("--config", "-C")
    parser.add_argument("--model_args", "-a", nargs="*")
    given, _ = parser.parse_known_args(arguments)
    seeds = given.seed.split(",")
    seed = seeds[2 if seeds[2:] else 0].strip()  # of a list, the harness's own models sample by the third
    implied = _model_args({"seed": int(seed)}) if seed.isdecimal() else []
    if given.config and not given.model_args:  # or those that we add would take the place of the file's
        implied += _model_args(EvaluatorConfig.load_yaml_config(given.config).get("model_args"))
    return implied


def _model_args(values: dict[str, Any] | str | None) -> list[str]:
    return ["--model_args", values if isinstance(values, str) else json.dumps(values)] if values else []


def _parser() -> argparse.ArgumentParser:
    return argparse.ArgumentParser(add_help=False, allow_abbrev=False, prog="kimi-k3 eval")
