"""The commands `chat` and `serve`."""

import contextlib
import ipaddress
import os
import re
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from absl import logging

from kimi_k3.app.flags import add_command, add_model, flag, print_json, print_text
from kimi_k3.app.generating import Talk, add_generation_options, add_sampling, open_talk, sampling_options
from kimi_k3.arguments import user_path
from kimi_k3.errors import K3Error
from kimi_k3.offload import Model, Reply
from kimi_k3.offload.api.model import CHAT_TEMPERATURE, CHAT_TOP_P
from kimi_k3.offload.api.service import MAX_BATCH, MAX_QUEUE, Service
from kimi_k3.offload.generation.conversation import Conversation, chat_stop_ids
from kimi_k3.offload.generation.prompts import is_url, open_images
from kimi_k3.offload.generation.shown_images import image_digests, require_same_images
from kimi_k3.text.chat import EFFORTS

HELP = "End a line with \\ to go on. /image FILE adds an image, /reset starts again, /exit or Ctrl-D ends."
SERVER_BYTES = 200_000_000  # for bodies, their tokens and responses


def add_commands(commands: Any) -> None:
    parser = add_command(commands, "chat", chat)
    add_model(parser)
    flag(parser, "system", "a system message", metavar="TEXT")
    flag(
        parser,
        "reasoning_effort",
        "none turns thinking off; medium is taken as high",
        choices=("none", "medium", *EFFORTS),
        default="max",
    )
    flag(parser, "image", "images for the first message", action="extend", nargs="+", default=[], metavar="FILE")
    add_sampling(parser, None, CHAT_TEMPERATURE, CHAT_TOP_P)
    add_generation_options(parser)

    parser = add_command(commands, "serve", serve)
    add_model(parser)
    flag(parser, "host", "the address to listen on", default="127.0.0.1")
    flag(parser, "port", "0 takes a free one", type=int, default=8000)
    flag(parser, "api_key", "what clients must send (default: $KIMI_K3_API_KEY, or none)", metavar="KEY")
    origins = "let pages from these origins call it, such as http://localhost:3000; * is any"
    flag(parser, "cors", origins, action="extend", nargs="+", default=[], metavar="ORIGIN")
    names = "more names that clients may call it by, such as a proxy's; * is any"
    flag(parser, "allowed_hosts", names, action="extend", nargs="+", default=[], metavar="NAME")
    flag(parser, "max_batch", "the most requests that share a pass", type=int, default=MAX_BATCH, metavar="N")
    flag(parser, "max_queue", "how many more may wait", type=int, default=MAX_QUEUE, metavar="N")
    flag(parser, "max_context", "tokens of prompt and reply (default: what --memory holds)", type=int, metavar="N")
    add_generation_options(parser)


def chat(args: Namespace) -> None:
    """Talk to the model. Its answers go to standard output, and its thinking to standard error."""
    with open_talk(args) as talk:
        model, terminal = talk.model, talk.model.runtime.terminal
        chat_stop_ids(model.runtime.checkpoint)  # refuses a model that has no chat format
        opening = [{"role": "system", "content": args.system}] if args.system else []
        if saved := talk.messages:
            if opening and saved[0] != opening[0]:
                raise K3Error(f"The conversation in {args.load_state} has another system message. Leave out --system.")
            _require_images(saved, args.load_state)
            terminal.say(f"Going on with a conversation of {len(saved)} messages.")
        if sys.stdin.isatty():
            import readline  # noqa: F401 (it gives `input` line editing)

            terminal.say(HELP, style="dim")
        replies = _converse(talk, opening, args)
    if args.json:
        print_json({"messages": talk.messages or opening, "replies": replies})


def _converse(talk: Talk, opening: list[Any], args: Namespace) -> list[Reply]:
    """The state is saved after each reply, so that not even a kill loses one."""
    model, terminal = talk.model, talk.model.runtime.terminal
    images, replies = _image_parts(model, args.image), list[Reply]()
    shown = image_digests(talk.messages)
    while True:
        failure = "That message is left out."
        try:
            if (line := _read_message()) is None or line in ("/exit", "/quit"):
                return replies
            if line == "/reset":
                talk.messages, images = talk.messages and opening, []
                shown = {}
            elif line.startswith("/image "):
                images += _image_parts(model, [line.removeprefix("/image ").strip().strip("'\"")])
            elif re.fullmatch(r"/[a-z]+", line):
                terminal.say(HELP, style="dim")
            elif line:
                content = [*images, {"type": "text", "text": line}] if images else line
                asked = [*(talk.messages or opening), {"role": "user", "content": content}]
                digests = require_same_images(asked, shown)
                replies.append(reply := _answer(model, asked, args))
                talk.messages, images, failure = [*asked, reply.message], [], "It is saved after the next reply."
                shown = digests
                _conclude(model, reply, args)
                talk.save()
        except (K3Error, KeyboardInterrupt) as error:
            if not sys.stdin.isatty():
                raise
            terminal.say(f"\n{str(error) or 'Interrupted.'} {failure}", style="red")


def _read_message() -> str | None:
    lines: list[str] = []
    with contextlib.suppress(EOFError):
        while not lines or lines[-1].endswith("\\"):
            line = input(("... " if lines else "> ") * (sys.stdin.isatty() and sys.stdout.isatty()))
            lines.append(line.removeprefix("\ufeff").rstrip("\r"))
    return "\n".join(line.removesuffix("\\") for line in lines).strip() if lines else None


def _image_parts(model: Model, paths: list[str]) -> list[dict[str, Any]]:
    open_images(model.runtime.checkpoint, paths)
    return [{"type": "image", "image": str(user_path(path).resolve())} for path in paths]


def _require_images(messages: list[Any], folder: Path) -> None:
    for part in Conversation(messages=messages).image_parts():
        if not is_url(source := str(part.source)) and not user_path(source).is_file():
            raise K3Error(f"The conversation in {folder} shows the image {source}. Put that file back.")


def _answer(model: Model, messages: list[Any], args: Namespace) -> Reply:
    thinking, terminal = False, model.runtime.terminal

    def show(text: str, is_thought: bool) -> None:
        nonlocal thinking
        if is_thought != thinking:
            terminal.write("Thinking: " if is_thought else "\n", aside=True)
        thinking = is_thought
        terminal.write(text, aside=is_thought)

    reply = model.chat(
        messages,
        thinking=args.reasoning_effort != "none",
        thinking_effort=args.reasoning_effort,
        on_text=None if args.json else lambda text: show(text, False),
        on_reasoning=None if args.json else lambda text: show(text, True),
        **sampling_options(args),
    )
    if thinking:
        terminal.write("\n", aside=True)
    return reply


def _conclude(model: Model, reply: Reply, args: Namespace) -> None:
    terminal = model.runtime.terminal
    if not args.json:
        terminal.write("\n")
    if reply.finish_reason == "length":
        limit = "--max_tokens" if len(reply.token_ids) == args.max_tokens else "the context that --memory holds"
        terminal.say(f"The reply was cut off by {limit}.", style="dim")


def serve(args: Namespace) -> None:
    """Serve the model over HTTP, with OpenAI's API."""
    try:
        from kimi_k3.app.server import host_names, routes, running
    except ModuleNotFoundError as error:
        raise K3Error(f"The server needs {error.name}. Install the extra: pip install 'kimi-k3-jax[serve]'.") from error
    if (api_key := os.environ.get("KIMI_K3_API_KEY") or None if args.api_key is None else args.api_key) == "":
        raise K3Error("--api_key is empty.")
    for origin in args.cors:
        if not re.fullmatch(r"\*|null|[\w+.-]+://[^/\s*]+/?", origin):
            raise K3Error(f"--cors takes a scheme and a host, such as http://localhost:3000, not {origin!r:.80}.")
    with running.bind(args.host, args.port) as listener, open_talk(args, SERVER_BYTES) as talk:
        host, port = listener.getsockname()[:2]
        names = host_names.HostNames(args.host, host, args.allowed_hosts)
        if not api_key and not ipaddress.ip_address(host).is_loopback:
            logging.warning("Anyone who can reach %s can use this server. Give --api_key.", host)
        model = talk.model
        service = Service(model, args.max_batch, args.max_queue, args.max_context)
        name = Path(args.model).resolve().name if Path(args.model).is_dir() else args.model
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"

        def stop() -> None:
            service.close()
            talk.save(always=True)

        if args.json:
            print_json({"url": url, "model": name, "max_context": service.max_context, "variant": model.variant})
        else:
            print_text(f"Serving {name} at {url}, with a context of {service.max_context:,} tokens.")
        sys.stdout.flush()
        running.run(routes.make_app(service, name, api_key, args.cors, names), listener, stop)
