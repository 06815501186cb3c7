"""`kimi-k3`: parse the flags, run a command, and turn a user's mistake into one message."""

import faulthandler
import importlib
import logging as std_logging
import os
import signal
import sys
import time
import traceback
from argparse import Namespace
from collections.abc import Callable

from absl import app, flags, logging

from kimi_k3.app.flags import Parser, print_note
from kimi_k3.errors import K3Error
from kimi_k3.text.escapes import escaped

MODULES = ("inference", "talking", "studies", "tasks", "weights", "bench", "doctor")  # that add the commands
CRASH, BAD_INPUT = 1, 2
PARTING_SECONDS = 2  # for the other processes to say why they stop, before the coordinator goes


class LogFormatter(std_logging.Formatter):
    def format(self, record: std_logging.LogRecord) -> str:
        return escaped(super().format(record))


def make_parser(command: str = "") -> Parser:
    """Given a command, it imports no module after the one that has it."""
    parser = Parser(prog="kimi-k3", description="Run and study Kimi K3 from disk, in JAX.")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in MODULES:
        if command not in commands.choices:
            importlib.import_module(f"kimi_k3.app.{name}").add_commands(commands)
    return parser


def parse_arguments(arguments: list[str]) -> Namespace:
    """What follows `eval` is the harness's, unless it asks for a study."""
    command = arguments[0] if arguments else ""
    if command == "eval" and (tasks := importlib.import_module("kimi_k3.app.tasks")).is_for_harness(arguments[1:]):
        flags.FLAGS.mark_as_parsed()
        return Namespace(command=tasks.pass_on, arguments=arguments[1:])
    return make_parser(command).parse_args(arguments)


def main(args: Namespace, on_ready: Callable[[], object] = lambda: None) -> int:
    """Run the command, and return the exit status."""
    try:
        on_ready()
        status = args.command(args) or 0
        sys.stdout.flush()
    except K3Error as error:
        print_note(f"kimi-k3: {error}")
        return BAD_INPUT
    except KeyboardInterrupt:
        print_note("\nkimi-k3: interrupted")
        return 128 + signal.SIGINT
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python's last flush would fail again
        if isinstance(error, BrokenPipeError):
            return 128 + signal.SIGPIPE
        print_note(f"kimi-k3: {error}")
        return BAD_INPUT
    return status


def run(on_ready: Callable[[], object] = lambda: None) -> None:
    def parse(argv: list[str]) -> Namespace:
        logging.set_verbosity(logging.WARNING)
        logging.get_absl_handler().setFormatter(LogFormatter("kimi-k3: %(levelname)s: %(message)s"))
        return parse_arguments(argv[1:])

    def carry_out(args: Namespace) -> int:
        if not getattr(args, "coordinator", None):
            return main(args, on_ready)
        faulthandler.disable()  # JAX aborts when the coordinator is lost, and its reason should stand last
        try:
            status = main(args, on_ready)
        except Exception:
            traceback.print_exc()
            status = CRASH
        if status:
            time.sleep(0 if args.process_id else PARTING_SECONDS)
            os._exit(status)  # JAX's exit handler would wait for the others, while they wait for this one
        return status

    app.run(carry_out, flags_parser=parse)
