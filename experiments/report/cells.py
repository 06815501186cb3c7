"""Numbers and users' text as the cells of a table: in a page, a terminal, CSV and LaTeX."""

import csv
import io
import math
import re
from typing import Any, NamedTuple

from kimi_k3.text.tokenizer import Tokenizer

Columns = dict[str, list[Any]]
LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "‖": r"$\|$"}
LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "`": r"\textasciigrave{}"}
LATEX |= {sign: "\\" + sign for sign in "#$%&_{}"} | {sign: f"{{{sign}}}" for sign in "[]*'-"}
LATEX_NEEDS = "% Needs \\usepackage{booktabs,graphicx}. For text outside Latin scripts, use XeLaTeX or LuaLaTeX."
LATEX_FIT = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}"


class Bounded(NamedTuple):
    number: float | None
    ends: list[float] | None

    @property
    def value(self) -> str:
        return cell(self.number)

    @property
    def bounds(self) -> str:
        return f"[{cell(self.ends[0])}, {cell(self.ends[1])}]" if self.ends and self.ends[0] != self.ends[1] else ""


def cell(value: Any) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return "n/a"
    if isinstance(value, float):
        return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}" if abs(value) >= 1 else f"{value:.3g}"
    return f"{value:,}" if isinstance(value, int) else visible(str(value))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + "s" * (count != 1)


def spell(tokenizer: Tokenizer | None, *ids: Any) -> str:
    """The tokens' text, with escapes for part of a character. Without a tokenizer, their ids."""
    if not tokenizer:
        return ",".join(map(str, ids))
    return tokenizer.to_bytes(map(int, ids)).decode(errors="backslashreplace")


def visible(text: str) -> str:
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def is_text(values: list[Any]) -> bool:
    return bool(values) and isinstance(values[0], str)


def as_csv(columns: Columns) -> str:
    """Numbers in full, and an interval's ends in columns of their own. No text is taken for a formula."""
    flat: Columns = {}
    for name, values in columns.items():
        if values and isinstance(values[0], Bounded):
            flat[name] = [own.number for own in values]
            flat |= {
                f"{name} {end}": [own.ends and own.ends[n] for own in values] for n, end in enumerate(("low", "high"))
            }
        else:
            flat[name] = values
    rows = [list(flat), *zip(*flat.values(), strict=True)]
    safe = (
        [f"'{own}" if isinstance(own, str) and re.match(r"\s*[-=+@]|[\t\r]", own) else own for own in row]
        for row in rows
    )
    csv.writer(text := io.StringIO()).writerows(safe)
    return text.getvalue()


def as_latex(caption: str, columns: Columns) -> str:
    def shown(value: Any) -> str:
        if isinstance(value, Bounded):
            return shown(value.number) + (
                value.bounds and rf" {{\scriptsize [{', '.join(map(shown, value.ends or []))}]}}"
            )
        return _latex(cell(value)) if isinstance(value, str) else cell(value).replace("-", "$-$")

    head, *rows = (
        " & ".join(map(shown, row)) + r" \\" for row in [list(columns), *zip(*columns.values(), strict=True)]
    )
    alignment = "".join("l" if is_text(values) else "r" for values in columns.values())
    opening = [LATEX_NEEDS, r"\begin{table}", r"\centering\small", rf"\caption{{{_latex(visible(caption))}}}"]
    table = [
        rf"\begin{{tabular}}{{{alignment}}}",
        r"\toprule",
        head,
        r"\midrule",
        *rows,
        r"\bottomrule",
        r"\end{tabular}%",
    ]
    return "\n".join([*opening, LATEX_FIT + "{%", *table, "}", r"\end{table}", ""])


def _latex(text: str) -> str:
    return "".join(LATEX.get(character, character) for character in text)
