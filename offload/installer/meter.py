"""Progress in bytes, with the time left, on standard error."""

import contextlib
import datetime
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn, TransferSpeedColumn

from kimi_k3.offload.disk.sizes import format_size

LOG_SECONDS = 10  # between lines, where there is no terminal to draw a bar on

Advance = Callable[[int], None]


class Meter:
    def __init__(self, shown: bool) -> None:
        self._console = Console(stderr=True, quiet=not shown, markup=False, highlight=False, soft_wrap=True)

    def say(self, message: str) -> None:
        self._console.print(message)

    @contextlib.contextmanager
    def counting(self, task: str, total: int) -> Iterator[Advance]:
        """Yield a function that any thread may call with more bytes."""
        console, logged = self._console, time.monotonic()
        drawn = bool(total) and not console.quiet and (console.is_interactive or console.is_jupyter)
        columns = TextColumn(task), BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn()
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
