"""The commands `ablate`, `verify` and `routing`."""

import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from kimi_k3 import experiments
from kimi_k3.app import flags
from kimi_k3.app.flags import Parser, add_command, flag
from kimi_k3.experiments.routes.study import DISK_RATE, MASK_SHARE
from kimi_k3.experiments.sweep.arms import GRAMMAR
from kimi_k3.experiments.sweep.study import SEQ_LEN, Result
from kimi_k3.experiments.verification.study import ARMS, SAMPLE_TOKENS
from kimi_k3.offload.paging.forms import TENSOR_CLASSES

THRESHOLD_MISSED = 1


def add_commands(commands: Any) -> None:
    parser = _add_study(commands, "ablate", ablate, "all")
    each_k = "an arm for each k (default: the model's, halved down to 1)"
    flag(parser, "top_k", each_k, type=flags.integers, action="extend", default=[], metavar="1,2,4")
    terms = f"another arm, of comma-separated terms: {GRAMMAR}; may be repeated"
    flag(parser, "arm", terms, action="append", default=[], metavar="TERMS")
    flag(parser, "generate", "also decode N tokens of a few prompts under every arm", type=int, default=0, metavar="N")
    flags.add_load_options(parser, backbone="original", without=("top_k",))

    parser = _add_study(commands, "verify", verify, f"all, or {SAMPLE_TOKENS} of the bundled sample")
    choices = f"{', '.join(ARMS)} (the default), int8:CLASS for a class of {', '.join(TENSOR_CLASSES)}, or int8:each"
    flag(parser, "arms", f"comma-separated: {choices}", metavar="LIST")
    flag(
        parser,
        "against",
        "compare with another engine's logits, in a safetensors, .npy or .npz file",
        type=Path,
        metavar="FILE",
    )
    flag(parser, "max_kl", "exit with status 1 if an arm's mean KL is above this", type=float, metavar="NATS")
    flag(parser, "min_top1", "exit with status 1 if an arm's top-1 agreement is lower", type=float, metavar="SHARE")
    flags.add_load_options(parser, backbone="original", without=("numerics", "backbone"))

    parser = _add_study(commands, "routing", routing, "all")
    flag(parser, "trace", "analyse this trace, and run no model", type=Path, metavar="FILE")
    least = "the least salient share of experts, for mask.json"
    flag(parser, "mask_share", least, type=float, default=MASK_SHARE, metavar="SHARE")
    flags.size_flag(parser, "disk_rate", "bytes a second, for the projected times", default=DISK_RATE)
    flags.add_load_options(parser, backbone="original")


def _add_study(commands: Any, name: str, run: Any, tokens: str) -> Parser:
    parser = add_command(commands, name, run)
    flags.add_model(parser)
    corpus = "a text file, a folder, JSON Lines or Parquet (default: k3-nano's held-out sample)"
    flag(parser, "corpus", corpus, metavar="PATH", action=flags.Once)
    flag(parser, "out", "the results' folder; the same command resumes in it", type=Path, required=True, metavar="DIR")
    flag(parser, "seq_len", "longer documents are cut into pieces of N tokens", type=int, default=SEQ_LEN, metavar="N")
    flag(parser, "max_tokens", f"draw N tokens, evenly from the domains (default: {tokens})", type=int, metavar="N")
    flags.add_host_options(parser)
    return parser


def ablate(args: Namespace) -> None:
    """Measure what fewer experts, or other routing, cost in quality."""
    _show(args, experiments.ablate(arms=args.arm, **_options(args, "generate")))


def verify(args: Namespace) -> int:
    """Measure how far the kernels, approx and int8 are from the reference."""
    result = experiments.verify(**_options(args, "arms", "against", "max_kl", "min_top1"))
    _show(args, result)
    for failure in result.summary["failures"]:
        print(f"kimi-k3: {failure}", file=sys.stderr)
    return THRESHOLD_MISSED if result.summary["failures"] else 0


def routing(args: Namespace) -> None:
    """Record and analyse which experts the tokens choose."""
    _show(args, experiments.routing(**_options(args, "trace", "mask_share", "disk_rate")))


def _options(args: Namespace, *names: str) -> dict[str, Any]:
    return flags.load_options(args) | {
        name: getattr(args, name) for name in ("model", "corpus", "out", "seq_len", "max_tokens", *names)
    }


def _show(args: Namespace, result: Result) -> None:
    if args.json:
        flags.print_json(result.summary)
    else:
        print(result, flush=True)
    print(f"Report: {result.out / 'report.html'}" if result.tables else "Process 0 has the report.", file=sys.stderr)
