"""The commands `generate`, `logits` and `tokenize`."""

import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from absl import logging

from kimi_k3.app import flags
from kimi_k3.app.flags import Parser, add_command, flag, load_options, print_json
from kimi_k3.app.generating import add_generation_options, add_sampling, open_talk, sampling_options
from kimi_k3.arguments import user_path
from kimi_k3.captures import Capture
from kimi_k3.errors import K3Error
from kimi_k3.offload import Stats, load, load_tokenizer
from kimi_k3.offload.api.results import require_place_for_logits
from kimi_k3.offload.api.runtime import MAX_TOKENS
from kimi_k3.offload.disk.sizes import format_size
from kimi_k3.offload.generation.conversation import conversation_ids


def add_commands(commands: Any) -> None:
    parser = add_command(commands, "generate", generate)
    _add_input(parser)
    add_sampling(parser, MAX_TOKENS, 0.0, 1.0)
    flag(parser, "ignore_eos", "go on past a stop token", action="store_true")
    flag(parser, "trace", "write the routes to a Parquet file, for `routing --trace`", type=Path, metavar="FILE")
    add_generation_options(parser)
    flags.add_host_options(parser)

    parser = add_command(commands, "logits", logits)
    _add_input(parser)
    flag(parser, "out", "the safetensors file to write", type=Path, required=True, metavar="FILE")
    sites = "also write these sites' values, as in mlp_out@3-5,expert_ids; may be repeated"
    flag(parser, "capture", sites, action="append", default=[], metavar="SITES")
    flags.add_positions(parser)
    flags.add_load_options(parser, backbone="original")
    flags.add_host_options(parser)

    parser = add_command(commands, "tokenize", tokenize)
    flags.add_model(parser)
    given = parser.add_mutually_exclusive_group(required=True)
    flag(given, "prompt", "the text", metavar="TEXT")
    flag(given, "chat", "a JSON object with messages, and perhaps tools and thinking", type=Path, metavar="FILE")
    flag(parser, "special", "turn the spellings of control tokens into those tokens", action="store_true")


def _add_input(parser: Parser) -> None:
    flags.add_model(parser)
    prompt = parser.add_mutually_exclusive_group(required=True)
    flag(prompt, "prompt", "plain text; nothing is added to it", metavar="TEXT")
    flag(prompt, "ids", "token ids, in place of text", type=flags.integers, dest="prompt", metavar="1,2,3")
    flag(parser, "image", "PNG, JPEG or WebP images", action="extend", nargs="+", default=[], metavar="FILE")


def generate(args: Namespace) -> None:
    """Continue a prompt, streaming the text."""
    reuse = bool(args.save_state or args.load_state)
    options = sampling_options(args) | {"ignore_eos": args.ignore_eos, "trace": args.trace, "reuse": reuse}
    with open_talk(args) as talk:
        on_text = None if args.json else talk.model.runtime.terminal.write
        result = talk.model.generate(args.prompt, images=args.image, on_text=on_text, **options)
        if args.load_state and not result.stats.cached_tokens:
            logging.warning("Nothing in %s was used: the prompt does not begin as a saved one does.", args.load_state)
        if args.json:
            print_json(result)
        else:
            print(flush=True)
            print(_summary(result.stats), file=sys.stderr)
        talk.save(always=True)


def logits(args: Namespace) -> None:
    """Write the logits and the routes at every position of a prompt."""
    require_place_for_logits(user_path(args.out))
    if args.positions is not None and not args.capture:
        raise K3Error("--positions chooses the tokens of --capture. Give that too.")
    capture = [Capture(site, positions=args.positions) for sites in args.capture for site in sites.split(",")]
    if args.positions is not None:
        capture.append(
            Capture("embedding", positions=args.positions, reduce=lambda _, at: at.positions, name="positions")
        )
    result = load(args.model, **load_options(args)).logits(args.prompt, images=args.image, capture=capture)
    result.save(args.out)
    if args.json:
        shapes = {"shape": result.logits.shape, "captured": {key: own.shape for key, own in result.captured.items()}}
        print_json({"out": str(args.out), **shapes, "variant": result.variant, "stats": result.stats})
    else:
        captured = f", and {len(result.captured)} captured" * bool(capture)
        flags.print_text(
            f"{args.out}: logits {list(result.logits.shape)}, experts {list(result.expert_ids.shape)}{captured}"
        )
        print(_summary(result.stats), file=sys.stderr)


def tokenize(args: Namespace) -> None:
    """Print the token ids of a text or a conversation."""
    tokenizer = load_tokenizer(args.model)
    ids = conversation_ids(tokenizer, args.chat) if args.chat else tokenizer.encode(args.prompt, special=args.special)
    if args.json:
        print_json({"token_ids": ids})
    else:
        print(",".join(map(str, ids)))


def _summary(stats: Stats) -> str:
    pace = "" if stats.seconds_per_token is None else f", then {stats.seconds_per_token:.3g} s a token"
    notes = {
        f"Fetched {format_size(stats.fetched_bytes)} of them from the hub.": stats.fetched_bytes,
        f"Resumed after {stats.cached_tokens:,} tokens of the prompt.": stats.cached_tokens,
        f"Drafts: {stats.accepted_tokens} of {stats.draft_tokens} accepted; {stats.passes} passes.": stats.draft_tokens,
    }
    for drive, size in stats.drive_bytes.items():
        waited = stats.drive_wait_seconds[drive]
        notes[f"Drive {drive}: read {format_size(size)}, waited {waited:.2f} s."] = len(stats.drive_bytes) > 1
    return (
        f"Loading {stats.load_seconds:.1f} s, prompt {stats.prefill_seconds:.3g} s{pace}. "
        f"Peak memory {format_size(stats.peak_rss_bytes)}.\n"
        f"Backbone: read {format_size(stats.backbone_bytes)}, waited {stats.backbone_wait_seconds:.2f} s.\n"
        f"Experts: read {format_size(stats.expert_bytes)}, waited {stats.expert_wait_seconds:.2f} s; "
        f"{stats.expert_hits} hits, {stats.expert_demand_reads} read on demand, "
        f"{stats.expert_read_ahead} read ahead, {stats.expert_read_ahead_wasted} read in vain."
        + "".join(f"\n{note}" for note, count in notes.items() if count)
    )
