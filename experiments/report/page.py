"""A report: sections, tables and figures, as one HTML page and as tables for the terminal.

Names and tokens come from users' files. They are escaped in the page, never parsed as mathematics in
a figure, and stripped of control characters in the terminal.
"""

import base64
import contextlib
import io
from collections.abc import Iterator
from html import escape
from importlib import resources
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from kimi_k3.experiments.report import first_document
from kimi_k3.experiments.report.cells import Bounded, Columns, cell, is_text, visible
from kimi_k3.experiments.report.drawing import UNDRAWN, render, styled

VARIANT = ("top_k", "numerics", "backbone", "kernels", "quantized", "edits", "on_cpu")


class Report:
    def __init__(self, title: str, introduction: str) -> None:
        self.title, self.body = title, list[str]()
        self.figures: dict[str, bytes] = {}  # as PNG
        self.drawn: dict[str, Any] = {}  # as Matplotlib's
        self.tables: dict[str, tuple[str, Columns]] = {}  # each with its caption
        self._main: list[tuple[str, Columns]] = []
        self.paragraph(introduction)

    def heading(self, text: str) -> None:
        self.body.append(f"<h2>{escape(text)}</h2>")

    def paragraph(self, text: str) -> None:
        self.body.append(f"<p>{escape(text)}</p>")

    def table(self, caption: str, columns: Columns, main: bool = False, titled: bool = False, name: str = "") -> None:
        """A `main` table is shown in the terminal too: with its caption, if it is `titled` or not the first."""

        def td(value: Any) -> str:
            if isinstance(value, Bounded):
                return f"<td>{value.value}<small>{value.bounds}</small></td>"
            if isinstance(value, str):
                return f"<td class=text>{escape(cell(value)).replace(',', ',<wbr>')}</td>"
            return f"<td>{escape(cell(value))}</td>"

        self.tables[name or f"table-{len(self.tables) + 1}"] = caption, columns
        self._main += [(caption if titled or self._main else "", columns)] if main else []
        head = "".join(
            f"<th{' class=text' * is_text(own)}>{escape(visible(title))}</th>" for title, own in columns.items()
        )
        rows = "\n".join(f"<tr>{''.join(map(td, row))}</tr>" for row in zip(*columns.values(), strict=True))
        self.body.append(
            f"<figure><figcaption><b>Table {len(self.tables)}.</b> {escape(visible(caption))}</figcaption>"
            f"<table><thead><tr>{head}</tr></thead><tbody>\n{rows}\n</tbody></table></figure>"
        )

    @contextlib.contextmanager
    def figure(self, name: str, caption: str, panels: int = 1, height: float = 3.0) -> Iterator[Any]:
        """Yield a row of axes to draw on. If no font here has some of its text, the page leaves that to the browser."""
        from matplotlib.figure import Figure
        from matplotlib.text import Text as Label

        with styled():
            self.drawn[name] = figure = Figure(figsize=(9, height), layout="constrained")
            yield figure.subplots(1, panels, squeeze=False)[0]
        self.figures[name] = render(figure, "png")
        is_undrawn = any(UNDRAWN.search(text.get_text()) for text in figure.findobj(Label))
        kind, data = ("svg+xml", render(figure, "svg")) if is_undrawn else ("png", self.figures[name])
        self.body.append(
            f'<figure><img alt="{escape(caption)}" src="data:image/{kind};base64,{base64.b64encode(data).decode()}">'
            f"<figcaption><b>Figure {len(self.figures)}.</b> {escape(caption)}</figcaption></figure>"
        )

    def text(self) -> str:
        """An interval stands under its value."""

        def shown(value: Any) -> Text:
            return Text(f"{value.value}\n{value.bounds}".strip() if isinstance(value, Bounded) else cell(value))

        console = Console(file=(buffer := io.StringIO()), width=200, color_system=None)
        for caption, columns in self._main:
            if caption:
                console.print(Text(visible(caption)), width=100)
            table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 0, 0, 1))
            for name, values in columns.items():
                table.add_column(Text(visible(name)), justify="left" if is_text(values) else "right", overflow="fold")
            for row in zip(*columns.values(), strict=True):
                table.add_row(*map(shown, row))
            console.print(table, "")
        return "\n".join(line.rstrip() for line in buffer.getvalue().rstrip().split("\n"))


def page(reports: list[tuple[Report, dict[str, Any]]]) -> str:
    """Each report, and from its summary how it was run."""
    style, title = (resources.files(__package__) / "page.css").read_text(), escape(reports[0][0].title)
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width">',
    ]
    parts.append(f"<title>{title}</title><style>{style}</style><body>")
    for report, summary in reports:
        facts = "\n".join(
            f"<dt>{escape(visible(k))}</dt><dd>{escape(visible(v))}</dd>" for k, v in _facts(summary).items()
        )
        parts += [
            f"<h1>{escape(report.title)}</h1>",
            *report.body,
            first_document.as_html(shown) if (shown := summary.get("corpus", {}).get("first_document")) else "",
            facts and f"<h2>How it was run</h2><dl>{facts}</dl>",
        ]
    return "\n".join([*parts, "</body></html>"])


def _facts(summary: dict[str, Any]) -> dict[str, str]:
    def plain(value: Any) -> str:
        if not isinstance(value, dict):
            return str(value)
        given = {key: item for key, item in value.items() if item not in (None, {}, []) and key != "first_document"}
        return ", ".join(f"{k}: ({plain(v)})" if isinstance(v, dict) else f"{k}: {v}" for k, v in given.items())[:3000]

    facts: dict[str, str] = {
        k: plain(summary[k]) for k in ("model", "corpus", "trace", "versions", "hardware", "disk_bytes") if k in summary
    }
    for arm in summary.get("arms", []):
        differs = " (differs from the released model)" * (not arm["as_released"])
        facts[f"arm {arm['name']}"] = plain({key: arm.get(key) for key in VARIANT}) + differs
    return facts
