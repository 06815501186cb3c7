"""lm-evaluation-harness's own command line, with this model registered."""

import argparse
import json
import sys

import lm_eval.models  # noqa: F401 (it registers the harness's own models)
from lm_eval.__main__ import cli_evaluate
from lm_eval.api.registry import model_registry

from kimi_k3.errors import K3Error
from kimi_k3.experiments.harness.model import NAME

OTHER_COMMANDS = ("ls", "validate")


def run_harness(arguments: list[str]) -> None:
    """`--model` may be left out, or name a checkpoint as it does for the other commands. So does `--policy`."""
    if not arguments or arguments[0] not in OTHER_COMMANDS:
        arguments = ["run", *_with_model(arguments[arguments[:1] == ["run"] :] or ["--help"])]
    before, sys.argv = sys.argv, ["kimi-k3 eval", *arguments]
    try:
        cli_evaluate()
    except (ValueError, FileNotFoundError) as error:  # as it reports an unknown task or a missing file
        raise K3Error(f"lm-evaluation-harness: {error}") from error
    finally:
        sys.argv = before


def _with_model(arguments: list[str]) -> list[str]:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, prog="kimi-k3 eval")
    parser.add_argument("--model", "-M", default=NAME)
    parser.add_argument("--policy")
    given, rest = parser.parse_known_args(arguments)
    if given.policy is not None:
        rest += ["--model_args", json.dumps({"policy": given.policy})]
    if given.model != NAME and given.model in model_registry:
        return ["--model", given.model, *rest]
    if (seed := _sampling_seed(arguments)) is not None:  # first, so that one among the user's own overrides it
        rest = ["--model_args", json.dumps({"seed": seed}), *rest]
    if given.model != NAME:
        rest += ["--model_args", json.dumps({"pretrained": given.model})]
    return ["--model", NAME, *rest]


def _sampling_seed(arguments: list[str]) -> int | None:
    """`--seed` is one number, or a list in which the third is the one that the harness's own models sample by."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, prog="kimi-k3 eval")
    parser.add_argument("--seed", default="")
    seeds = parser.parse_known_args(arguments)[0].seed.split(",")
    seed = seeds[2 if seeds[2:] else 0].strip()
    return int(seed) if seed.isdecimal() else None
