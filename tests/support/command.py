"""Running `kimi-k3`, in this process for speed or in another for real."""

import contextlib
import io
import sys
from pathlib import Path
from types import SimpleNamespace

from kimi_k3.app.main import main, parse_arguments

EXECUTABLE = Path(sys.executable).with_name("kimi-k3")


def kimi(*args):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        try:
            status = main(parse_arguments([str(arg) for arg in args]))
        except SystemExit as stop:
            status = stop.code
    return SimpleNamespace(status=status, out=out.getvalue(), err=err.getvalue())
