"""A report: sections, tables and figures, as one HTML page and as a table for the terminal.

Names and tokens come from users' files. They are escaped in the page, never parsed as mathematics in
a figure, and stripped of control characters in the terminal.
"""

import base64
import contextlib
import io
import math
import warnings
from collections.abc import Iterator
from html import escape
from importlib import resources
from typing import Any, NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

COLORS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#882255", "#999933", "#777777"]
PLOT_STYLE: dict[Any, Any] = {
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.prop_cycle": f"cycler(color={COLORS})",
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
    "lines.markersize": 4,
}


class Bounded(NamedTuple):
    value: str
    bounds: str


def interval(value: float | None, bounds: list[float] | None) -> Bounded:
    shown = bounds is not None and bounds[0] != bounds[1]
    return Bounded(cell(value), f"[{cell(bounds[0])}, {cell(bounds[1])}]" if bounds and shown else "")


def cell(value: Any) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return "n/a"
    if isinstance(value, float):
        return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}" if abs(value) >= 1 else f"{value:.3g}"
    return f"{value:,}" if isinstance(value, int) else visible(str(value))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + "s" * (count != 1)


def visible(text: str) -> str:
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def label(text: str) -> str:
    """A name that fits beside an axis. A leading underscore would hide it from a legend."""
    return (" " if text.startswith("_") else "") + visible(text if len(text) <= 28 else text[:27] + "…")


def log_scale(axes: Any, which: str, base: int = 10) -> None:
    """Matplotlib's own labels for a logarithmic axis are mathematics, which is turned off."""
    from matplotlib import ticker

    getattr(axes, f"set_{which}scale")("log", base=base)
    axis = getattr(axes, f"{which}axis")
    low, high = sorted(axis.get_view_interval())
    if base == 10 and high < 100 * low:
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)) if high > 5 * low else ticker.MaxNLocator(5))
    axis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    axis.set_minor_formatter(ticker.NullFormatter())


class Report:
    def __init__(self, title: str, introduction: str) -> None:
        self.figures: dict[str, bytes] = {}
        self._title, self._tables = title, 0
        self._body: list[str] = []
        self._main: list[tuple[str, dict[str, list[Any]]]] = []
        self.paragraph(introduction)

    def heading(self, text: str) -> None:
        self._body.append(f"<h2>{escape(text)}</h2>")

    def paragraph(self, text: str) -> None:
        self._body.append(f"<p>{escape(text)}</p>")

    def table(self, caption: str, columns: dict[str, list[Any]], main: bool = False) -> None:
        """A `main` table is shown in the terminal too."""

        def td(value: Any) -> str:
            if isinstance(value, Bounded):
                return f"<td>{value.value}<small>{value.bounds}</small></td>"
            return f"<td{' class=text' if isinstance(value, str) else ''}>{escape(cell(value))}</td>"

        self._tables += 1
        self._main += [(caption, columns)] if main else []
        kinds = [" class=text" if values and isinstance(values[0], str) else "" for values in columns.values()]
        head = "".join(f"<th{kind}>{escape(name)}</th>" for kind, name in zip(kinds, columns, strict=True))
        rows = "\n".join(f"<tr>{''.join(map(td, row))}</tr>" for row in zip(*columns.values(), strict=True))
        self._body.append(
            f"<figure><figcaption><b>Table {self._tables}.</b> {escape(visible(caption))}</figcaption>"
            f"<table><thead><tr>{head}</tr></thead><tbody>\n{rows}\n</tbody></table></figure>"
        )

    @contextlib.contextmanager
    def figure(self, name: str, caption: str, panels: int = 1, height: float = 3.0) -> Iterator[Any]:
        """Yield a row of axes to draw on."""
        import matplotlib  # slow to import
        from matplotlib.figure import Figure

        with matplotlib.rc_context(PLOT_STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # the tables have the same names in full
            figure = Figure(figsize=(9, height), layout="constrained")
            yield figure.subplots(1, panels, squeeze=False)[0]
            figure.savefig(png := io.BytesIO(), format="png", dpi=160, metadata={"Software": None})
        self.figures[name] = png.getvalue()
        source = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
        self._body.append(
            f'<figure><img alt="{escape(caption)}" src="{source}">'
            f"<figcaption><b>Figure {len(self.figures)}.</b> {escape(caption)}</figcaption></figure>"
        )

    def html(self, summary: dict[str, Any]) -> str:
        def plain(value: Any) -> str:
            if not isinstance(value, dict):
                return str(value)
            given = {key: item for key, item in value.items() if item is not None}
            return ", ".join(f"{k}: ({plain(v)})" if isinstance(v, dict) else f"{k}: {v}" for k, v in given.items())

        keys = ("model", "corpus", "trace", "versions", "hardware", "disk_bytes")
        facts = {key: plain(summary[key]) for key in keys if key in summary}
        for arm in summary.get("arms", []):
            variant = {key: arm[key] for key in ("top_k", "numerics", "backbone", "kernels")}
            facts[f"arm {arm['name']}"] = plain(variant) + (
                "" if arm["as_released"] else " (differs from the released model)"
            )
        items = "\n".join(
            f"<dt>{escape(visible(key))}</dt><dd>{escape(visible(text))}</dd>" for key, text in facts.items()
        )
        style, title = (resources.files(__package__) / "page.css").read_text(), escape(self._title)
        head = '<!doctype html><html lang="en"><meta charset="utf-8">\n'
        head += '<meta name="viewport" content="width=device-width">\n'
        head += f"<title>{title}</title><style>{style}</style><body><h1>{title}</h1>"
        return "\n".join([head, *self._body, f"<h2>How it was run</h2><dl>{items}</dl></body></html>"])

    def text(self) -> str:
        console = Console(file=(buffer := io.StringIO()), width=200, color_system=None)
        for number, (caption, columns) in enumerate(self._main):
            if number:  # the first speaks for itself
                console.print(Text(visible(caption)), width=100)
            table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 0, 0, 1))
            for name, values in columns.items():
                table.add_column(Text(name), justify="left" if values and isinstance(values[0], str) else "right")
            for row in zip(*columns.values(), strict=True):
                table.add_row(*(Text(value.value if isinstance(value, Bounded) else cell(value)) for value in row))
            console.print(table, "")
        return "\n".join(line.rstrip() for line in buffer.getvalue().rstrip().split("\n"))
