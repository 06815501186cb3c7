"""Ending in good order when the terminal closes or a scheduler says so."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

ENDINGS = (signal.SIGHUP, signal.SIGTERM)


def exit_with_status(number: int, _: Any) -> None:
    """A closing terminal sends more than one signal, and the later ones must not cut the saving short."""
    for ending in ENDINGS:
        signal.signal(ending, signal.SIG_IGN)
    raise SystemExit(128 + number)


@contextlib.contextmanager
def on_ending(handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Handle SIGHUP and SIGTERM, which otherwise end the process at once. Under `nohup`, SIGHUP stays ignored."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    before = {ending: signal.getsignal(ending) for ending in ENDINGS if on_main_thread}
    for ending in (ending for ending, earlier in before.items() if earlier != signal.SIG_IGN):
        signal.signal(ending, handler)
    try:
        yield
    finally:
        for ending, earlier in before.items():
            signal.signal(ending, earlier)
