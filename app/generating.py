"""What `generate`, `chat` and `serve` share: their flags, opening the model, and saving its state."""

import contextlib
import weakref
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kimi_k3.app import signals
from kimi_k3.app.flags import Parser, add_cpu_options, add_load_options, flag, load_options, size_flag
from kimi_k3.arguments import user_path
from kimi_k3.errors import K3Error
from kimi_k3.offload import Model, load
from kimi_k3.offload.generation import saved_state
from kimi_k3.offload.generation.drafts import DRAFT_TOKENS, NGRAM
from kimi_k3.offload.memory.demand import Demand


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
    flag(group, "save_state", "keep the prefix cache, and a chat, in this folder", type=Path, metavar="FOLDER")
    flag(group, "load_state", "begin with the prefix cache that was saved there", type=Path, metavar="FOLDER")
    preload = "fill the expert cache with the experts that these traces chose most"
    flag(group, "preload", preload, action="extend", nargs="+", metavar="TRACE")
    add_load_options(parser, backbone="int8")
    add_cpu_options(parser)


class Talk:
    """An open model and its conversation, which `--load_state` begins and `--save_state` keeps."""

    def __init__(self, model: Model, messages: list[Any] | None, folder: Path | None) -> None:
        self.model, self.messages, self._folder, self.has_saved = model, messages, folder, False
        self._saved = self._contents()  # so a run that fails at once leaves the folder free

    def save(self, always: bool = False) -> None:
        if self._folder and ((contents := self._contents()) != self._saved or always):
            self.model.save_state(self._folder, self.messages)
            self._saved, self.has_saved = contents, True

    def _contents(self) -> tuple[Any, ...]:
        return self.messages, {weakref.ref(prefix) for prefix in self.model.runtime.engine.prefixes.kept}


@contextlib.contextmanager
def open_talk(args: Namespace, command_bytes: int = 0) -> Iterator[Talk]:
    """Load the model and any saved state. With `--save_state`, it is saved at the end, however that comes."""
    options = {name: getattr(args, name) for name in ("draft", "draft_tokens", "prefix_cache")}
    model = load(args.model, **options, **load_options(args))
    model.runtime.make_room_for(Demand(host_bytes=command_bytes))
    if args.preload:
        from kimi_k3.experiments import rank_experts  # which takes a tenth of k3-nano's first token to import

        model.preload(rank_experts(args.preload, model.config))
    folder = args.save_state and user_path(args.save_state)
    is_loaded = bool(folder and args.load_state and folder.resolve() == user_path(args.load_state).resolve())
    hosts = model.runtime.settings.hosts
    with contextlib.ExitStack() as stack:
        if folder:
            hosts.on_first(lambda: stack.enter_context(_owning(folder, is_loaded)))
        talk = Talk(model, model.load_state(args.load_state) if args.load_state else None, folder)
        if folder and hosts.can_recover:
            stack.enter_context(signals.on_ending(signals.exit_with_status))
            stack.callback(talk.save)
        yield talk
        if args.load_state and not is_loaded and not talk.has_saved:
            talk.save(always=True)


@contextlib.contextmanager
def _owning(folder: Path, is_loaded: bool) -> Iterator[None]:
    with saved_state.owning_folder(folder):
        if saved_state.holds_state(folder) and not is_loaded:
            raise K3Error(f"{folder} holds saved state. Go on from it with --load_state, or choose another folder.")
        yield
