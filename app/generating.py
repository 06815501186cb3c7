"""What `generate`, `chat` and `serve` share: their flags, and opening the model."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from kimi_k3.app.flags import Parser, add_load_options, flag, load_options, size_flag
from kimi_k3.errors import K3Error
from kimi_k3.experiments import rank_experts
from kimi_k3.offload import Model, load
from kimi_k3.offload.generation import saved_state
from kimi_k3.offload.generation.drafts import DRAFT_TOKENS, NGRAM


def add_sampling(parser: Parser, max_tokens: int | None, temperature: float, top_p: float) -> None:
    flag(parser, "max_tokens", "the most tokens to add", type=int, default=max_tokens, metavar="N")
    flag(parser, "temperature", "0 takes the best token", type=float, default=temperature, metavar="T")
    nucleus = "sample from the best tokens that hold this much probability"
    flag(parser, "top_p", nucleus, type=float, default=top_p, metavar="P")
    flag(parser, "seed", "the same seed gives the same text", type=int, default=0)


def sampling_options(args: Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in ("max_tokens", "temperature", "top_p", "seed")}


def add_generation_options(parser: Parser) -> None:
    group = parser.add_argument_group("drafts and caches")
    flag(group, "draft", "take draft tokens from the context, or from a smaller model", metavar=f"{NGRAM}|FOLDER")
    flag(group, "draft_tokens", "the most draft tokens in a pass", type=int, default=DRAFT_TOKENS, metavar="N")
    kept = "the most memory for the prefix cache (default: half of what is spare)"
    size_flag(group, "prefix_cache", kept)
    flag(group, "save_state", "write the prefix cache to a folder at the end", type=Path, metavar="FOLDER")
    flag(group, "load_state", "begin with the prefix cache that was saved there", type=Path, metavar="FOLDER")
    preload = "fill the expert cache with the experts that these traces chose most"
    flag(group, "preload", preload, action="extend", nargs="+", metavar="TRACE")
    add_load_options(parser, backbone="int8")


def open_model(args: Namespace, reserved_bytes: int = 0) -> tuple[Model, list[Any] | None]:
    """Load the model. Also returns the conversation that was saved with `--load_state`, if there is one."""
    options = {name: getattr(args, name) for name in ("draft", "draft_tokens", "prefix_cache")}
    model = load(args.model, **options, **load_options(args))
    model.runtime.planner.reserved["the command"] = reserved_bytes
    if args.preload:
        model.preload(rank_experts(args.preload, model.config))
    messages = model.load_state(args.load_state) if args.load_state else None
    if args.save_state and model.runtime.settings.hosts.index == 0:
        saved_state.claim(folder := args.save_state.expanduser())
        if saved_state.holds_state(folder) and not (args.load_state and folder.samefile(args.load_state.expanduser())):
            raise K3Error(f"{folder} holds saved state. Go on from it with --load_state, or save to another folder.")
    return model, messages
