"""The rows of CSV and TSV, each with the line on which it begins."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from kimi_k3.errors import K3Error
from kimi_k3.experiments.corpus.files import DataFile, read_lines

MAX_FIELD = 1 << 24  # characters
SEPARATORS = (",", ";", "\t", "|")
NO_SEPARATOR = "\x1f"  # for a single column, in which a comma or a semicolon is text

Cells = Iterator[tuple[int, list[str]]]


class Malformed(K3Error):
    """The quotes of a row are not CSV's."""


def read_rows(file: DataFile) -> Iterator[tuple[int, dict[str, str]]]:
    """The header shows which separator the file has."""
    csv.field_size_limit(max(MAX_FIELD, csv.field_size_limit()))
    lines, ahead = itertools.tee(read_lines(file, 2 * MAX_FIELD))
    first = next((line for line in ahead if line.strip()), "")
    del ahead  # or it would hold every line
    separator = max([NO_SEPARATOR, *SEPARATORS], key=lambda mark: len(next(csv.reader([first], delimiter=mark), [])))
    is_quoted = file.kind != ".tsv" or separator not in ("\t", NO_SEPARATOR) or _has_quoting(file)
    is_spaced = 0 < first.count(separator) == first.count(f"{separator} ")  # as in `id, text`
    rows = _cells(file, lines, separator, is_quoted, is_spaced)
    _, names = next(rows, (0, []))
    for name, count in Counter(name.strip() for name in names).items():
        if name and count > 1:
            raise K3Error(f"{file.path} has {count} columns named {name!r:.60}. Rename all but one.")
    for line, cells in rows:
        if len(cells) != len(names):
            raise K3Error(
                f"{file.path}, line {line}: the row has {len(cells)} values, and the header has {len(names)} "
                f"({', '.join(map(repr, names)):.120}). The header must come first, and a value with a separator "
                "or a line end in it must be quoted."
            )
        yield line, dict(zip(names, cells, strict=True))


def _cells(file: DataFile, lines: Iterable[str], separator: str, is_quoted: bool, is_spaced: bool = False) -> Cells:
    """Without the empty rows. In a single column, `""` is an empty text."""
    quoting: Any = csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
    reader = csv.reader(lines, delimiter=separator, quoting=quoting, skipinitialspace=is_spaced, strict=True)
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells) or (cells == [""] and separator == NO_SEPARATOR):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise Malformed(
            f"{file.path}, line {line}: a quote is left open, or text follows the quote that ends a value ({error}). "
            'Put such a value in quotes, and write each quote inside it as "".'
        ) from error


def _has_quoting(file: DataFile) -> bool:
    """Whether a TSV quotes its values, as pandas and spreadsheets do. Many data sets do not, and keep their quotes."""

    def cells(is_quoted: bool) -> Cells:
        return _cells(file, read_lines(file, 2 * MAX_FIELD), "\t", is_quoted)

    try:
        spanning = [line for line, row in cells(True) if any("\t" in cell and "\n" in cell for cell in row)]
    except Malformed:
        return False
    if spanning and len({len(row) for _, row in cells(False)}) == 1:
        raise _unclear(file, spanning[0], "a value that begins with a quote runs on into what may be the next rows")
    with_comma, are_text = [], False
    for number, (line, row) in enumerate(cells(False)):
        for cell in row:
            if not cell.startswith('"'):
                are_text |= "," in cell
            elif number == 0 or cell == '""' or not re.fullmatch(r'"[^"]*"', cell):
                return True  # a quoted name, or a value that needs its quotes
            elif "," in cell:
                with_comma.append(line)
            else:
                are_text = True
    if with_comma and not are_text:  # a spreadsheet quotes just the values with a comma
        raise _unclear(file, with_comma[0], "the quotes around a value may or may not be part of its text")
    return False


def _unclear(file: DataFile, line: int, doubt: str) -> K3Error:
    return K3Error(
        f"{file.path}, line {line}: {doubt}. If its values are quoted, name it .csv. If not, use JSON Lines."
    )
