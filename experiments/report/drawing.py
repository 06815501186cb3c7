"""Matplotlib's style, users' text in a figure, and a figure as a file."""

import contextlib
import functools
import io
import math
import re
import unicodedata
from collections.abc import Iterator
from typing import Any

from kimi_k3.experiments.report.cells import visible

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
    "figure.constrained_layout.wspace": 0.05,
    "svg.fonttype": "none",  # text stays text, in the viewer's fonts
    "svg.hashsalt": "kimi-k3",
    "pdf.fonttype": 42,  # which publishers ask for
}
WIDE_FONTS = re.compile(r"(NotoSans(CJK\w*|SC)|SourceHanSans\w*)-Regular|wqy-|Hiragino Sans GB|msyh\.")  # by file
LEGEND_COLUMNS = 3
UNDRAWN = re.compile("⟨([0-9a-f]{4,6})⟩")
METADATA: dict[str, Any] = {"png": {"Software": None}, "svg": {"Date": None}, "pdf": {"CreationDate": None}}


@contextlib.contextmanager
def styled() -> Iterator[None]:
    import matplotlib  # slow to import

    with matplotlib.rc_context(PLOT_STYLE | {"font.family": [*_fonts(), "sans-serif"]}):
        yield


def render(figure: Any, kind: str) -> bytes:
    """In SVG, the characters that no font here has are themselves again."""
    with styled():
        figure.savefig(file := io.BytesIO(), format=kind, dpi=160, metadata=METADATA[kind])
    if kind != "svg":
        return file.getvalue()
    return UNDRAWN.sub(lambda found: f"&#x{found[1]};", file.getvalue().decode()).encode()


def label(text: str, width: int = 32, lines: int = 1) -> str:
    """A name that fits beside an axis. A character that no font here has is shown by its number, and not as a box."""
    signs = [c if ord(c) in _drawable() else f"⟨{ord(c):04x}⟩" for c in visible(text)]
    sizes = [max(len(sign), 1 + (unicodedata.east_asian_width(sign[0]) == "W")) for sign in signs]
    drawn, used = [" " * text.startswith("_")], 0  # an underscore would hide it from a legend
    for sign, size in zip(signs, sizes, strict=True):
        if used + size > width:
            if len(drawn) == lines:
                return "\n".join(drawn) + "…"
            drawn, used = [*drawn, ""], 0
        drawn[-1] += sign
        used += size
    return "\n".join(drawn)


@functools.cache
def _fonts() -> list[str]:
    """Matplotlib's own list lacks any font that was installed after its first run."""
    from matplotlib import font_manager

    for path in sorted(filter(WIDE_FONTS.search, font_manager.findSystemFonts()))[:1]:
        font_manager.fontManager.addfont(path)
        return ["DejaVu Sans", font_manager.get_font(path).family_name]
    return ["DejaVu Sans"]


@functools.cache
def _drawable() -> frozenset[int]:
    from matplotlib import font_manager

    maps = (font_manager.get_font(font_manager.findfont(name)).get_charmap() for name in _fonts())
    return frozenset[int]().union(*maps) - {ord("⟨")}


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


def legend_below(axes: Any) -> None:
    """For the whole figure, from one panel's labels."""
    axes.figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=LEGEND_COLUMNS)


def legend_rows(labels: int) -> int:
    """The rows that `legend_below` takes."""
    return math.ceil(labels / LEGEND_COLUMNS)
