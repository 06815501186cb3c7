"""A report's folder from the releases that kept no manifest."""

import base64
import itertools
import os
from collections.abc import Callable
from pathlib import Path

from absl import logging

from kimi_k3.offload.disk.writing import write_file

PAGE = "report.html"
PAGE_START = (
    b'<!doctype html><html lang="en"><meta charset="utf-8">\n<meta name="viewport" content="width=device-width">\n'
)
TABLE_START = rb"% Needs \usepackage{booktabs,graphicx}."

Read = Callable[[Path], bytes]  # gives no bytes for what is not a file


def upgrade(folder: Path, names: list[str], read: Read) -> list[str]:
    """Of these files, which a new report would replace, those that no report wrote.

    If there are none, copies of all are kept, since nothing tells whether the user has edited them.
    """
    foreign = [name for name in names if not _is_of_a_report(folder / name, read)]
    if names and not foreign:
        candidates = (folder / f"earlier-report-{number}" for number in itertools.count(1))
        kept = next(candidate for candidate in candidates if not os.path.lexists(candidate))
        for name in names:
            write_file(kept / name, read(folder / name))
        logging.warning("The files that an earlier release's report left are replaced. They are kept in %s.", kept)
    return foreign


def _is_of_a_report(path: Path, read: Read) -> bool:
    page = read(path.with_name(PAGE))
    if not (path.is_file() and page.startswith(PAGE_START)):
        return False
    if path.suffix in (".csv", ".tex"):
        return read(path.with_suffix(".tex")).startswith(TABLE_START)
    figures = (read(path.with_suffix(suffix)) for suffix in (".png", ".svg"))  # the page shows one of the two
    return path.name == PAGE or any(figure and base64.b64encode(figure) in page for figure in figures)
