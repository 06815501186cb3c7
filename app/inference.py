"""The commands `generate`, `logits` and `tokenize`."""

import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from kimi_k3.app.flags import (
    Parser,
    add_command,
    add_load_options,
    add_model,
    flag,
    integers,
    load_options,
    print_json,
)
from kimi_k3.experiments import rank_experts
from kimi_k3.offload import Stats, load, load_tokenizer
from kimi_k3.offload.files import require_writable
from kimi_k3.offload.progress import TerminalProgress
from kimi_k3.offload.runtime import MAX_TOKENS
from kimi_k3.offload.sizes import format_size


def add_commands(commands: Any) -> None:
    parser = add_command(commands, "generate", generate)
    _add_input(parser)
    flag(parser, "max_tokens", "the most tokens to add", type=int, default=MAX_TOKENS, metavar="N")
    flag(parser, "temperature", "0 takes the best token", type=float, default=0.0, metavar="T")
    flag(
        parser,
        "top_p",
        "sample from the best tokens that hold this much probability",
        type=float,
        default=1.0,
        metavar="P",
    )
    flag(parser, "seed", "the same seed gives the same text", type=int, default=0)
    flag(parser, "ignore_eos", "go on past a stop token", action="store_true")
    flag(parser, "trace", "write the routes to a Parquet file, for `routing --trace`", type=Path, metavar="FILE")
    preload = "fill the expert cache with the experts that these traces chose most"
    flag(parser, "preload", preload, action="extend", nargs="+", metavar="TRACE")
    add_load_options(parser, backbone="int8")

    parser = add_command(commands, "logits", logits)
    _add_input(parser)
    flag(parser, "out", "the safetensors file to write", type=Path, required=True, metavar="FILE")
    add_load_options(parser, backbone="original")

    parser = add_command(commands, "tokenize", tokenize)
    add_model(parser)
    flag(parser, "prompt", "the text", required=True, metavar="TEXT")
    flag(parser, "special", "turn the spellings of control tokens into those tokens", action="store_true")


def _add_input(parser: Parser) -> None:
    add_model(parser)
    prompt = parser.add_mutually_exclusive_group(required=True)
    flag(prompt, "prompt", "plain text; nothing is added to it", metavar="TEXT")
    flag(prompt, "ids", "token ids, in place of text", type=integers, dest="prompt", metavar="1,2,3")


def generate(args: Namespace) -> None:
    """Continue a prompt, streaming the text."""
    model = load(args.model, progress=False, **load_options(args))
    if args.preload:
        model.preload(rank_experts(args.preload, model.config))
    model.scheduler.observers.append(terminal := TerminalProgress())
    options = {
        name: getattr(args, name) for name in ("max_tokens", "temperature", "top_p", "seed", "ignore_eos", "trace")
    }
    result = model.generate(args.prompt, on_text=None if args.json else terminal.write, **options)
    if args.json:
        print_json(result)
    else:
        print(flush=True)
        print(_summary(result.stats), file=sys.stderr)


def logits(args: Namespace) -> None:
    """Write the logits and the routes at every position of a prompt."""
    require_writable(args.out)
    result = load(args.model, **load_options(args)).logits(args.prompt)
    result.save(args.out)
    if args.json:
        print_json(
            {"out": str(args.out), "shape": result.logits.shape, "variant": result.variant, "stats": result.stats}
        )
    else:
        print(f"{args.out}: logits {list(result.logits.shape)}, experts {list(result.expert_ids.shape)}", flush=True)
        print(_summary(result.stats), file=sys.stderr)


def tokenize(args: Namespace) -> None:
    """Print the token ids of a text."""
    ids = load_tokenizer(args.model).encode(args.prompt, special=args.special)
    if args.json:
        print_json({"token_ids": ids})
    else:
        print(",".join(map(str, ids)))


def _summary(stats: Stats) -> str:
    pace = "" if stats.seconds_per_token is None else f", then {stats.seconds_per_token:.3g} s a token"
    return (
        f"Loading {stats.load_seconds:.1f} s, prompt {stats.prefill_seconds:.3g} s{pace}. "
        f"Peak memory {format_size(stats.peak_rss_bytes)}.\n"
        f"Backbone: read {format_size(stats.backbone_bytes)}, waited {stats.backbone_wait_seconds:.2f} s.\n"
        f"Experts: read {format_size(stats.expert_bytes)}, waited {stats.expert_wait_seconds:.2f} s; "
        f"{stats.expert_hits} hits, {stats.expert_demand_reads} read on demand, "
        f"{stats.expert_read_ahead} read ahead, {stats.expert_read_ahead_wasted} read in vain."
        + f"\nFetched {format_size(stats.fetched_bytes)} of them from the hub."
        * bool(stats.fetched_bytes)
    )
