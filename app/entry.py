"""The start of `kimi-k3`. It imports nothing slow until it has taken charge of Ctrl-C."""

import gc
import os
import signal
from typing import Any


def run() -> None:
    """A KeyboardInterrupt in the middle of an import can come out as any error, or be swallowed."""

    def leave(number: int, _: Any) -> None:
        os.write(2, b"\nkimi-k3: interrupted\n")
        os._exit(128 + number)

    if (usual := signal.getsignal(signal.SIGINT)) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, leave)

    def on_ready() -> None:
        gc.freeze()
        gc.enable()
        signal.signal(signal.SIGINT, usual)

    gc.disable()  # what imports make is kept, so looking through it for garbage only takes time
    from kimi_k3.app import main

    main.run(on_ready)
