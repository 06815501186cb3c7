"""The command `eval`: the harness's own command line, or with `--out` a study of many arms."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from kimi_k3 import experiments
from kimi_k3.app import flags
from kimi_k3.app.flags import add_command, flag
from kimi_k3.app.studies import PLAN_FLAGS, add_arms, add_plan, show
from kimi_k3.experiments.tasks.study import EXPECTED_TOKENS

STUDY_FLAGS = ("--out", "--arm", "--top_k", "--top-k", "--plan", "--thinking", "--temperature", "--top_p", "--repeats")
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
    "thinking",
    "thinking_effort",
    "max_gen_toks",
    "temperature",
    "top_p",
    "repeats",
    "gen_kwargs",
    "confirm_run_unsafe_code",
    "expected_tokens",
    *PLAN_FLAGS,
)


def add_commands(commands: Any) -> None:
    parser = add_command(commands, "eval", evaluate)
    parser.epilog = (
        "Without --out or --plan, the arguments are lm-evaluation-harness's own, which `kimi-k3 eval run --help` lists."
    )
    flags.add_model(parser)
    flag(parser, "tasks", "the harness's tasks, comma-separated", required=True, action=flags.Joined, metavar="NAMES")
    flag(parser, "out", "the results' folder; the same command resumes in it", type=Path, metavar="DIR")
    add_arms(parser)
    flag(parser, "apply_chat_template", "give the prompts in K3's chat format", action="store_true")
    flag(parser, "system_instruction", "a text to put before every prompt", metavar="TEXT")
    flag(parser, "num_fewshot", "examples in each prompt (default: the task's)", type=int, metavar="N")
    flag(parser, "limit", "the first N documents of each task, or that share of them", type=float, metavar="N")
    flag(parser, "include_path", "a folder with the YAML of your own tasks", type=Path, metavar="DIR")
    flag(
        parser,
        "max_length",
        "a longer context loses its beginning; with thinking, its sample ends there (default: the model's)",
        type=int,
        metavar="N",
    )
    flag(parser, "seed", "for sampled generations and the choice of examples", type=int, metavar="N")
    unsafe = "allow tasks that run the code which the model writes"
    flag(parser, "confirm_run_unsafe_code", unsafe, action="store_true")
    _add_decoding(parser.add_argument_group("generated answers; what is not given is the task's to say"))
    group = add_plan(parser, "the batch, the steps, the bytes and the time")
    expected = "the length of a sample, with its thought"
    flag(group, "expected_tokens", expected, type=int, default=EXPECTED_TOKENS, metavar="N")
    flags.add_load_options(parser, backbone="original", without=("top_k",))
    flags.add_cpu_options(parser)


def _add_decoding(group: Any) -> None:
    flag(group, "thinking", "think before each answer, in K3's chat format", action="store_true")
    flag(group, "thinking_effort", "low, high or max (default: max)", metavar="EFFORT")
    most = "the most tokens of a sample, with its thought (default: the task's; else 256, or 32,768 with thinking)"
    flag(group, "max_gen_toks", most, type=int, metavar="N")
    flag(group, "temperature", "0 is greedy; Moonshot's results use 1", type=float, metavar="T")
    flag(group, "top_p", "sample from the fewest tokens with this mass; Moonshot's use 0.95", type=float, metavar="P")
    flag(group, "repeats", "samples of each question, whose scores are averaged", type=int, default=1, metavar="N")
    theirs = "the harness's flag of this name: KEY=VALUE,... or JSON"
    flag(group, "gen_kwargs", theirs, nargs="+", action=flags.JoinedWords, metavar="OPTIONS")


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
