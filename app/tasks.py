"""The command `eval`."""

from argparse import Namespace
from typing import Any


def add_commands(commands: Any) -> None:
    """For the list of commands alone: its arguments never reach this parser."""
    commands.add_parser("eval", help=evaluate.__doc__, inherited_absl_flags=None)


def evaluate(args: Namespace) -> None:
    """Score tasks with lm-evaluation-harness, whose arguments it takes."""
    from kimi_k3.experiments.harness.command import run_harness  # it needs the `eval` extra

    run_harness(args.arguments)
