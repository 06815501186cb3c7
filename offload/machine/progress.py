"""Messages, and progress in layers or bytes, on standard error."""

import contextlib
import datetime
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial

from rich import progress
from rich.cells import cell_len
from rich.console import Console
from rich.control import Control
from rich.progress import Progress

from kimi_k3.offload.disk.sizes import format_size
from kimi_k3.text.escapes import escaped

QUIET_SECONDS = 0.5  # a task that ends sooner shows no bar
LOG_SECONDS = 5  # between lines, where there is no terminal to draw a bar on

Advance = Callable[[int], None]


class Terminal:
    def __init__(self, quiet: bool) -> None:
        self._console = Console(stderr=True, quiet=quiet, markup=False, emoji=False, highlight=False, soft_wrap=True)
        self._bar: Progress | None = None
        self._began: float | None = None
        self._logged = time.monotonic()
        self._line = ""  # streamed text on the terminal's current line

    def say(self, message: str, style: str | None = None) -> None:
        self._console.print(escaped(message), style=style)

    @contextlib.contextmanager
    def task(self, name: str, layers: int) -> Iterator[Advance]:
        """Yield a function that takes the number of layers done. The task's end is reported however it comes."""
        try:
            yield partial(self.report, name, total=layers)
        finally:
            self.report(name, layers, layers)

    def report(self, task: str, done: int, total: int) -> None:
        if self._console.quiet:
            return
        now = time.monotonic()
        if done == total:
            self._began = None
            self._close_bar()
            return
        self._began = self._began or now
        if self._console.is_interactive or self._console.is_jupyter:
            if now - self._began > QUIET_SECONDS:
                bar = self._bar or self._open_bar(task, total)
                bar.update(bar.task_ids[0], completed=done)
        elif now - max(self._logged, self._began) > LOG_SECONDS:
            self.say(f"{task}: layer {done} of {total}")
            self._logged = now

    @contextlib.contextmanager
    def counting(self, task: str, total: int) -> Iterator[Advance]:
        """Yield a function that any thread may call with more bytes."""
        console, logged = self._console, time.monotonic()
        drawn = bool(total) and not console.quiet and (console.is_interactive or console.is_jupyter)
        columns = _columns(task, progress.DownloadColumn(), progress.TransferSpeedColumn())
        bar = Progress(*columns, console=console, transient=True, disable=not drawn, speed_estimate_period=120)
        key = bar.add_task(task, total=total)

        def advance(size: int) -> None:
            nonlocal logged
            bar.advance(key, size)
            if not drawn and time.monotonic() - logged > LOG_SECONDS:
                logged, [state] = time.monotonic(), bar.tasks
                left = f", {datetime.timedelta(seconds=state.time_remaining)} left" if state.time_remaining else ""
                self.say(f"{task}: {format_size(state.completed)} of {format_size(total)}{left}")

        with bar if drawn else contextlib.nullcontext():
            yield advance

    def write(self, text: str, aside: bool = False) -> None:
        """Stream text to standard output, or dimly to standard error. A bar can come and go on the line below.

        A file or a pipe gets the model's text as it is.
        """
        if aside or sys.stdout.isatty():
            text = escaped(text)
        if aside:
            self._console.out(text, end="", style="dim italic", highlight=False)
        else:
            print(text, end="", flush=True)
        if (sys.stderr if aside else sys.stdout).isatty():
            self._line = (self._line + text).rpartition("\n")[2]

    def _open_bar(self, task: str, total: int) -> Progress:
        if self._line:
            self._console.line()
        columns, console = _columns(task, progress.MofNCompleteColumn(), progress.TextColumn("layers")), self._console
        self._bar = Progress(*columns, console=console, transient=True, redirect_stdout=False, refresh_per_second=4)
        self._bar.add_task(task, total=total)
        self._bar.start()
        return self._bar

    def _close_bar(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None
            if self._line:
                column = cell_len(self._line.expandtabs()) % self._console.width
                self._console.control(Control.move_to_column(column, y=-1 if column else 0))


def _columns(task: str, *counts: progress.ProgressColumn) -> list[progress.ProgressColumn]:
    return [progress.TextColumn(task), progress.BarColumn(), *counts, progress.TimeRemainingColumn()]
