"""The memory plan and progress by layer, on standard error."""

import sys
import time

from rich.cells import cell_len
from rich.console import Console
from rich.control import Control
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from kimi_k3.offload.memory.plan import Plan
from kimi_k3.offload.runner.observer import Observer
from kimi_k3.offload.runner.spec import Variant

QUIET_SECONDS = 0.5  # a task that ends sooner shows no bar
LOG_SECONDS = 5  # between lines, where there is no terminal to draw a bar on


class TerminalProgress(Observer):
    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        self._bar: Progress | None = None
        self._began: float | None = None
        self._logged = time.monotonic()
        self._announced = False
        self._line = ""  # streamed text on the terminal's current line

    def on_start(self, variant: Variant, plan: Plan) -> None:
        if not self._announced:
            self._console.print(f"Variant: {variant}\n{plan}")
        self._announced = True

    def on_progress(self, task: str, done: int, total: int) -> None:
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
            self._console.print(f"{task}: layer {done} of {total}")
            self._logged = now

    def write(self, text: str, aside: bool = False) -> None:
        """Stream text to standard output, or dimly to standard error. A bar can come and go on the line below."""
        if aside:
            self._console.out(text, end="", style="dim italic", highlight=False)
        else:
            print(text, end="", flush=True)
        if (sys.stderr if aside else sys.stdout).isatty():
            self._line = (self._line + text).rpartition("\n")[2]

    def _open_bar(self, task: str, total: int) -> Progress:
        if self._line:
            self._console.line()
        columns = TextColumn(task), BarColumn(), MofNCompleteColumn(), TextColumn("layers"), TimeRemainingColumn()
        self._bar = Progress(
            *columns, console=self._console, transient=True, redirect_stdout=False, refresh_per_second=4
        )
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
