"""The flags that commands share, and how results are printed."""

import argparse
import dataclasses
import difflib
import json
import re
import sys
from typing import Any, NoReturn

from absl.flags import CantOpenFlagFileError, argparse_flags

from kimi_k3.errors import K3Error
from kimi_k3.offload.api.settings import CPU_OPTIONS, KERNELS, READ_AHEAD
from kimi_k3.offload.checkpoint.places import NANO
from kimi_k3.offload.disk.sizes import parse_size
from kimi_k3.offload.machine.cpu_share import SPLITS
from kimi_k3.offload.machine.devices import DEVICES
from kimi_k3.offload.runner.spec import BACKBONES, NUMERICS
from kimi_k3.terms import GRAMMAR
from kimi_k3.text.escapes import escaped

HOST_OPTIONS = ("devices", "coordinator", "num_processes", "process_id")
VARIANT_OPTIONS = ("numerics", "backbone", "top_k", "policy", "adapter")
LOAD_OPTIONS = (*VARIANT_OPTIONS, "memory", "expert_cache", "kernels", "device", "device_memory", "threads")


class Parser(argparse_flags.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        try:
            known, unknown = super().parse_known_args(args, namespace)
        except (CantOpenFlagFileError, UnicodeDecodeError) as error:
            self.error(f"--flagfile could not be read: {str(error).rpartition('flagfile: ')[2]}")
        if unknown and self.get_default("command"):  # or the message would point to the help that lists the commands
            near = difflib.get_close_matches(unknown[0].partition("=")[0], self._option_string_actions, 1, 0.8)
            self.error(f"unrecognized arguments: {' '.join(unknown)}" + "".join(f" (is it {own}?)" for own in near))
        return known, unknown

    def error(self, message: str) -> NoReturn:
        if message == "argument --positions: expected one argument":
            message += " (after a space, -2: looks like a flag; write --positions=-2:)"
        self.exit(2, f"{self.prog}: {escaped(message)}. See `{self.prog} --help`.\n")


class Once(argparse.Action):
    """For a flag that a user may expect to add up, where the last would silently win."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        if getattr(namespace, self.dest, None) not in (None, values):
            parser.error(f"{option_string} is given twice. Give one")
        setattr(namespace, self.dest, values)


class Joined(argparse.Action):
    """A repeated flag adds to a comma-separated list."""

    def __call__(self, parser: Any, namespace: Any, value: Any, option: str | None = None) -> None:
        earlier = getattr(namespace, self.dest)
        setattr(namespace, self.dest, value if earlier is None else f"{earlier},{value}")


class JoinedWords(Joined):
    """So do its several words."""

    def __call__(self, parser: Any, namespace: Any, value: Any, option: str | None = None) -> None:
        super().__call__(parser, namespace, ",".join(value), option)


def add_command(commands: Any, name: str, run: Any) -> Parser:
    """A command that `run(args)` carries out, and whose docstring describes."""
    parser = commands.add_parser(name, help=run.__doc__, description=run.__doc__, inherited_absl_flags=None)
    parser.set_defaults(command=run)
    flag(parser, "json", "print one JSON object", action="store_true")
    return parser


def flag(parser: Any, name: str, help: str, **options: Any) -> None:
    """Add `--some_name`, which may be written `--some-name` too."""
    shown = options.get("default") not in (None, [])
    action = parser.add_argument(f"--{name}", help=f"{help} (default: %(default)s)" if shown else help, **options)
    if "_" in name:
        options |= {"dest": action.dest, "default": argparse.SUPPRESS}
        parser.add_argument(f"--{name.replace('_', '-')}", help=argparse.SUPPRESS, **options)


def size_flag(parser: Any, name: str, help: str, **options: Any) -> None:
    flag(parser, name, help, type=size, metavar="SIZE", **options)


def add_model(parser: Parser) -> None:
    flag(parser, "model", "a checkpoint's folder, an installed hub id, or the bundled model", default=NANO)


def add_load_options(parser: Parser, backbone: str, without: tuple[str, ...] = ()) -> None:
    """`without` names the axes of the variant that the command varies itself, or has no use for."""
    variant = parser.add_argument_group("the variant")
    if "numerics" not in without:
        flag(variant, "numerics", "float32 or bf16 activations", choices=list(NUMERICS), default="exact")
    if "backbone" not in without:
        flag(variant, "backbone", "the released bytes, or rounded to 8 or 4 bits", choices=BACKBONES, default=backbone)
    if "top_k" not in without:
        flag(variant, "top_k", "experts for each token (default: the model's own)", type=int, metavar="K")
    flag(
        variant,
        "policy",
        f"how experts are chosen, in comma-separated terms: {GRAMMAR}",
        metavar="TERMS",
        action=Joined,
    )
    if "adapter" not in without:
        flag(variant, "adapter", "a LoRA in PEFT's layout, such as `train` writes", action=Once, metavar="DIR")
    machine = parser.add_argument_group("the machine")
    size_flag(machine, "memory", "the process's peak, such as 16GB (default: 80%% of what is free)")
    size_flag(machine, "expert_cache", "a cap on the expert cache, and on the GPU's")
    flag(machine, "kernels", "the tuned kernels, or plain JAX", choices=KERNELS, default="auto")
    flag(machine, "device", "auto is an NVIDIA GPU if there is one, or the CPU", choices=DEVICES, default="auto")
    size_flag(machine, "device_memory", "the peak on an NVIDIA GPU (default: nearly all that is free)")
    flag(machine, "threads", "the most cores to compute on (default: all)", type=int, metavar="N")
    likely = "read the experts that the next layer is likely to want"
    flag(machine, "read_ahead", likely, choices=("on", "off"), default="on" if READ_AHEAD else "off")


def add_cpu_options(parser: Parser) -> None:
    group = parser.add_argument_group("decoding with the CPU beside an NVIDIA GPU; `kimi-k3 doctor` suggests how")
    routed = "the share of each token's routed experts that the CPU multiplies, from 0 to 1"
    flag(group, "cpu_experts", routed, type=float, default=0.0, metavar="SHARE")
    which = "its experts are the end of each route, for a few sequences; or the same for all, for a large batch"
    flag(group, "cpu_split", which, choices=SPLITS, default=SPLITS[0])
    flag(group, "cpu_shared_experts", "the CPU multiplies the shared experts", action="store_true")


def add_host_options(parser: Parser) -> None:
    group = parser.add_argument_group("several devices and hosts, each with a share of the experts")
    flag(group, "devices", "how many this process uses", type=int, default=1, metavar="N")
    flag(group, "coordinator", "where process 0 listens, or auto under Slurm or MPI", metavar="HOST:PORT")
    add_place(group)


def add_place(parser: Any) -> None:
    flag(parser, "num_processes", "how many processes share the experts", type=int, metavar="N")
    flag(parser, "process_id", "which of them this is, from 0", type=int, metavar="I")


def load_options(args: argparse.Namespace, *but: str) -> dict[str, Any]:
    names = LOAD_OPTIONS + CPU_OPTIONS + HOST_OPTIONS
    options = {name: getattr(args, name) for name in names if name in args and name not in but}
    return options | {"read_ahead": args.read_ahead == "on"}


def size(text: str) -> int:
    try:
        return parse_size(text)
    except K3Error as error:
        raise argparse.ArgumentTypeError(str(error).rstrip(".")) from error


def integers(text: str) -> list[int]:
    items = re.findall(r"[^\s,]+", text.strip().strip("[]"))
    for item in items:
        if not re.fullmatch(r"-?\d{1,18}", item):
            raise argparse.ArgumentTypeError(f"{item!r:.40} is not an integer; write a list as 1,2,3")
    return [int(item) for item in items]


def numbers(text: str) -> list[float]:
    try:
        return [float(item) for item in text.split(",")]
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r:.40} is not a list of numbers, such as 0.3,0.4") from error


def positions(text: str) -> list[int] | slice:
    """`1,2,-1`, or `START:STOP` without its end."""
    if not (ends := re.fullmatch(r"\s*(-?\d{1,9})?:(-?\d{1,9})?\s*", text)):
        return integers(text)
    return slice(*(end and int(end) for end in ends.groups()))


def add_positions(parser: Parser) -> None:
    some = "capture only these tokens: 0,5,-1 or START:STOP; write --positions=-8: (default: all)"
    flag(parser, "positions", some, type=positions, metavar="LIST")


def print_text(text: object, end: str = "\n") -> None:
    """Print a result, which may hold a user's text or paths."""
    print(escaped(str(text)), end=end, flush=True)


def print_note(text: str) -> None:
    """Likewise, on standard error."""
    print(escaped(text), file=sys.stderr)


def print_json(result: Any) -> None:
    print(json.dumps(result, default=_fields))


def _fields(result: Any) -> dict[str, Any]:
    """A command captures nothing in a generation."""
    left_out = "captured", "_captured_in_part"
    return {name: value for name, value in dataclasses.asdict(result).items() if name not in left_out}


def print_rows(rows: dict[str, Any]) -> None:
    """Print a name and a value on each line, leaving out the empty values."""
    print_text("".join(f"{name:<13}{value}\n" for name, value in rows.items() if value), end="")
