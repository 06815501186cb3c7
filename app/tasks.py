"""The command `eval`: the harness's own command line, or with `--out` a study of many arms."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from kimi_k3 import experiments
from kimi_k3.app import flags
from kimi_k3.app.flags import add_command, flag
from kimi_k3.app.studies import add_arms, show

STUDY_FLAGS = ("--out", "--arm", "--top_k", "--top-k")
OPTIONS = (
    "model",
    "tasks",
    "out",
    "apply_chat_template",
    "system_instruction",
    "num_fewshot",
    "limit",
    "include_path",
    "max_length",
    "seed",
)


def add_commands(commands: Any) -> None:
    parser = add_command(commands, "eval", evaluate)
    parser.epilog = (
        "Without --out, the arguments are lm-evaluation-harness's own, which `kimi-k3 eval run --help` lists."
    )
    flags.add_model(parser)
    flag(parser, "tasks", "the harness's tasks, comma-separated", required=True, action=flags.Joined, metavar="NAMES")
    flag(parser, "out", "the results' folder; the same command resumes in it", type=Path, required=True, metavar="DIR")
    add_arms(parser)
    flag(parser, "apply_chat_template", "give the prompts in K3's chat format", action="store_true")
    flag(parser, "system_instruction", "a text to put before every prompt", metavar="TEXT")
    flag(parser, "num_fewshot", "examples in each prompt (default: the task's)", type=int, metavar="N")
    flag(parser, "limit", "the first N documents of each task, or that share of them", type=float, metavar="N")
    flag(parser, "include_path", "a folder with the YAML of your own tasks", type=Path, metavar="DIR")
    flag(parser, "max_length", "a longer context loses its beginning (default: the model's)", type=int, metavar="N")
    flag(parser, "seed", "for sampled generations and the choice of examples", type=int, metavar="N")
    flags.add_load_options(parser, backbone="original", without=("top_k",))


def is_for_harness(arguments: list[str]) -> bool:
    return arguments not in ([], ["--help"], ["-h"]) and not any(
        own.partition("=")[0] in STUDY_FLAGS for own in arguments
    )


def evaluate(args: Namespace) -> None:
    """Score tasks of lm-evaluation-harness under many arms, with paired intervals."""
    options = flags.load_options(args) | {name: getattr(args, name) for name in OPTIONS}
    show(args, experiments.score_tasks(arms=args.arm, **options))


def pass_on(args: Namespace) -> None:
    from kimi_k3.experiments.harness.command import run_harness  # it needs the `eval` extra

    run_harness(args.arguments)
