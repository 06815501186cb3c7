"""Showing a corpus's first document with its scored tokens marked, in a page and in a terminal."""

from html import escape
from typing import Any

from kimi_k3.experiments.report.cells import counted, visible

OPEN, CLOSE = "⟦", "⟧"


def as_text(preview: dict[str, Any]) -> str:
    spans = (f"{OPEN}{span['text']}{CLOSE}" if span["scored"] else span["text"] for span in preview["spans"])
    lines = "".join(spans).split("\n")
    return "\n".join([_caption(preview, f"between {OPEN} and {CLOSE}"), *(f"  {visible(line)}" for line in lines)])


def as_html(preview: dict[str, Any]) -> str:
    def shown(span: dict[str, Any]) -> str:
        text = escape("\n".join(map(visible, span["text"].split("\n"))))
        return f"<mark>{text}</mark>" if span["scored"] else text

    caption = escape(_caption(preview, "highlighted"))
    return f"<h2>The first document</h2><p>{caption}</p><pre>\n{''.join(map(shown, preview['spans']))}</pre>"


def _caption(preview: dict[str, Any], marking: str) -> str:
    return (
        f"The first document ({visible(preview['source'])}) as the model gets it. "
        f"Of its {counted(preview['tokens'], 'token')}, the {preview['scored']:,} that are scored are {marking}:"
    )
