"""`bench --paths`: its flags, and its rows and table."""

import contextlib
from argparse import Namespace

from kimi_k3.app.flags import Parser, flag, load_options, print_json, print_note, print_rows, print_text
from kimi_k3.errors import K3Error
from kimi_k3.experiments.bench.paths.run import PathsBenchmark, bench_paths
from kimi_k3.experiments.bench.paths.server import Address
from kimi_k3.experiments.bench.paths.sizes import SIZES
from kimi_k3.experiments.bench.paths.timing import PathTime
from kimi_k3.experiments.report.cells import counted
from kimi_k3.offload import Model
from kimi_k3.offload.disk.sizes import format_size
from kimi_k3.offload.machine.hardware import describe

OPTIONS = ("slice", "sizes", "repeats", "profile")
HEADINGS = (
    "Path",
    "First, s",
    "Median, s",
    "Over plain",
    "Plain call",
    "Its time, s",
    "Over floor",
    "Floor",
    "Plan, s",
    "Work",
)
FIGURE_COLUMNS = (1, 2, 3, 5, 6, 8)
LEAST_SHARE = 0.005  # of a profile, for a program to be shown


def add_flags(parser: Parser) -> None:
    group = parser.add_argument_group("each feature beside the plain call")
    names = "time the calls that users make: all, or some by comma-separated names and patterns such as 'step*'"
    flag(group, "paths", names, nargs="?", const="*", metavar="NAMES")
    flag(group, "slice", "with --from_memory: the slice, not nine full-size layers", action="store_true", default=None)
    flag(group, "sizes", "how much work a path gets (default: full on a GPU, small on a CPU)", choices=list(SIZES))
    flag(group, "repeats", "timed calls after the first (default: 2 s of them)", type=int, metavar="N")
    flag(group, "profile", "make each call once more, and show its time by program", action="store_true", default=None)


def time_paths(args: Namespace) -> int:
    """Returns the exit status, which is 1 if a path failed."""
    if args.top_k is not None or args.policy is not None:
        raise K3Error("Each path chooses its own routing. Leave out --top_k and --policy.")
    result = bench_paths(
        args.model,
        [pattern.strip().lower() for pattern in args.paths.split(",")],
        _serve,
        layers=args.layers,
        from_memory=args.from_memory,
        is_slice=bool(args.slice),
        sizes=args.sizes,
        repeats=args.repeats,
        profile=bool(args.profile),
        on_path=lambda path: print_note(_sentence(path)),
        say=print_note,
        **load_options(args, "top_k", "policy"),
    )
    for name, extra in result.skipped.items():
        print_note(f"{name}: skipped. It needs the extra: pip install 'kimi-k3-jax[{extra}]'.")
    print_json(result) if args.json else _print_report(result)
    return int(any(path.problem for path in result.paths.values()))


def _serve(model: Model, api_key: str) -> contextlib.AbstractContextManager[Address]:
    from kimi_k3.app.server import loopback  # which needs the `serve` extra

    return loopback.serving(model, api_key)


def _sentence(path: PathTime) -> str:
    if path.problem:
        return f"{path.name}: FAILED. {path.problem}"
    parts = [f"{_figure(path.seconds)} s", f"first {_figure(path.first_seconds)} s"]
    if path.programs:
        parts[-1] += f", compiling {counted(path.programs, 'program')}"
    if path.over_plain:
        parts.append(f"{_figure(path.over_plain)} times {path.plain} ({_figure(path.plain_seconds)} s)")
    if path.over_floor:
        parts.append(f"{_figure(path.over_floor)} times the {path.floor}'s floor")
    if path.planned_seconds:
        parts.append(f"planned {_figure(path.planned_seconds)} s")
    return "\n".join([f"{path.name}: {'; '.join(parts)}; {_work(path)}", *_profile_lines(path)])


def _print_report(result: PathsBenchmark) -> None:
    rates = (f"{name} {format_size(rate)}/s" for name, rate in result.bytes_per_second.items())
    variant = f"{result.numerics}, {result.backbone} backbone (original in studies), {result.kernels} kernels"
    machine = describe(result.hardware)
    print_rows({"Model": result.model, "Variant": variant, "Machine": machine, "Best rates": ", ".join(rates)})
    rows = [HEADINGS, *map(_cells, result.paths.values())]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print_text("")
    for row in rows:
        cells = (cell.rjust(widths[n]) if n in FIGURE_COLUMNS else cell.ljust(widths[n]) for n, cell in enumerate(row))
        print_text("  ".join(cells).rstrip())
    for path in result.paths.values():
        if path.profile:
            print_text("\n".join(["", f"{path.name}, by program:", *_profile_lines(path)]))


def _cells(path: PathTime) -> tuple[str, ...]:
    return (
        path.name,
        _figure(path.first_seconds),
        _figure(path.seconds),
        _figure(path.over_plain),
        path.plain or "",
        _figure(path.plain_seconds),
        _figure(path.over_floor),
        path.floor or "",
        _figure(path.planned_seconds),
        f"FAILED. {path.problem}" if path.problem else _work(path),
    )


def _work(path: PathTime) -> str:
    notes = [f"{name}: {count:,}" for name, count in path.counts.items()]
    if path.later_programs:
        notes.append(f"the repeats compiled {counted(path.later_programs, 'program')}")
    if not path.repeats:
        notes.append("not repeated")
    return f"{path.title} ({', '.join(notes)})" if notes else path.title


def _profile_lines(path: PathTime) -> list[str]:
    stages = path.profile or {}
    total = sum(stage.seconds for stage in stages.values())
    return [
        f"  {stage.seconds / total:6.1%} {_figure(stage.seconds):>9} s {stage.calls or '':>7}  {name}"
        for name, stage in stages.items()
        if stage.seconds >= LEAST_SHARE * total
    ]


def _figure(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"
