"""Text that a terminal shows, and does not obey. It may come from a file's name, a file or a model."""

import re

# Control characters but for the tab and the newline; and surrogates, which stand for a name's bytes that are not UTF-8.
UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def escaped(text: str) -> str:
    """Those characters are spelled as Python spells them."""
    return UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)
