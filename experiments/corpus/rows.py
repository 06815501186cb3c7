"""From a record to checked rows: each a text, token ids or a conversation, and which of its tokens are scored."""

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kimi_k3.errors import K3Error
from kimi_k3.experiments.corpus.account import Account
from kimi_k3.experiments.corpus.columns import IMAGES, Record
from kimi_k3.experiments.corpus.conversations import Chat, place_images
from kimi_k3.experiments.corpus.documents import printable
from kimi_k3.experiments.corpus.options import Options, key_of
from kimi_k3.experiments.corpus.shapes import Content
from kimi_k3.images import Image
from kimi_k3.offload.checkpoint.folder import Checkpoint
from kimi_k3.offload.generation.prompts import is_url, open_images
from kimi_k3.token_ids import require_in_vocabulary

# K3's messages anywhere in a text; and at its start, other models' messages or a tokenizer's own first token.
K3_CHAT = re.compile(r"(<\|open\|>)message")
OTHER_CHAT = re.compile(
    r"\s*(?:<s>\s*)?(<\|im_(?:start|system|user)\|>|<\|begin_of_text\|>|<\|start_header_id\|>|<\|(?:system|user)\|>"
    r"|(?:<bos>)?<start_of_turn>|\[INST\]|\[BOS\])"
)


@dataclass(frozen=True)
class Row:
    content: str | NDArray[np.int32] | Chat
    domain: str
    source: str
    images: tuple[Image, ...] = ()
    scored: NDArray[np.bool_] | None = None
    prompt: str = ""  # the start of the text, which is not scored
    group: str | None = None
    goes_on: bool = False  # it is a slice of a long text, and not the first
    has_more: bool = False  # likewise, and not the last

    @property
    def size(self) -> int:
        """Roughly, in bytes."""
        length = self.content.characters if isinstance(self.content, Chat) else len(self.content)
        return length + sum(len(image.data) for image in self.images)

    @property
    def is_blank(self) -> bool:
        if self.images or self.goes_on or self.has_more or isinstance(self.content, Chat):
            return False
        return not self.content.strip() if isinstance(self.content, str) else not len(self.content)


@dataclass
class RowMaker:
    """For the records of one file. An image's path is from `folder`."""

    name: str
    domain: str
    folder: Path
    model: Checkpoint
    options: Options
    account: Account
    _pairing: str = ""  # of the first row that paired two texts

    def rows(self, value: Any, source: str) -> list[Row]:
        try:
            record = Record(value, self.options)
            rows = list(self._rows(record, printable(source)))
        except K3Error as error:
            raise K3Error(f"{source}: {error}") from error
        is_blank = all(row.is_blank for row in rows)
        self.account.count(self.name, "nothing" if is_blank else f"`{record.column or 'image'}`")
        self.account.add_columns(self.name, record.filled.keys(), record.used)
        return rows

    def _rows(self, record: Record, source: str) -> Iterator[Row]:
        sources = _listed(record.take(IMAGES))
        domain = printable(_name("domain", record.take(["domain"])) or self.domain)
        contents = record.contents() or [Content("")] * bool(sources)
        self._require_one_pairing(record)
        group = self._group(record) if record.filled else None
        if contents[1:]:
            self.account.note("Packed rows are divided into their sequences", source)
            if sources:
                raise K3Error("a packed row cannot have images.")
        for number, (value, scored, prompt) in enumerate(contents, 1):
            if isinstance(value, Chat):
                sources = place_images(value, sources)
                if not value.form["thinking"]:
                    self.account.note("Thinking is off where a conversation says so or has no reasoning", source)
            elif isinstance(value, str):
                require_plain_text(value, self.options)
            else:
                self._require_ids(value, scored)
            place = f"{source}, sequence {number}" if contents[1:] else source
            yield Row(value, domain, place, self._open(sources), scored, prompt, group)

    def _require_one_pairing(self, record: Record) -> None:
        self._pairing = self._pairing or record.pairing
        if record.pairing not in ("", self._pairing):
            raise K3Error(
                f"its question and answer make {record.pairing}, and those of earlier rows make {self._pairing}, "
                'since only some rows have a `system` or a `history`. Give every row one, such as `"system": ""`, '
                "or --ignore that column."
            )

    def _group(self, record: Record) -> str | None:
        if (column := self.options.group_by) is None:
            return None
        group = _name(column, record.take([key_of(column)]))
        if not group and record.column in record.filled:
            raise K3Error(f"it has no value of {column!r:.60} to group by. Its columns are {record.listed()}.")
        return printable(group) or None

    def _require_ids(self, ids: NDArray[np.int32], scored: NDArray[np.bool_] | None) -> None:
        require_in_vocabulary(ids, self.model.config.vocabulary)
        tokenizer = self.model.tokenizer
        is_padding = ids == (tokenizer.control.get("[PAD]", -1) if tokenizer else -1)
        is_read = is_padding if scored is None or self.options.score == "all" else is_padding & scored
        if len(ids) > 1 and (is_padding[:2].all() or is_read[-2:].all()):
            raise K3Error("its ids are padded with [PAD]. Add an `attention_mask` that is 0 there.")

    def _open(self, sources: list[Any]) -> tuple[Image, ...]:
        if not sources:
            return ()
        located = [_located(source, self.folder) for source in sources]
        images = open_images(self.model, located)
        for source, image in zip(located, images, strict=True):
            if isinstance(source, Path):
                self.account.image_files[image.digest] = source
        return tuple(images)


def require_plain_text(text: str, options: Options) -> None:
    """A text is never read as control tokens, so a chat whose markers are spelled out would score as nonsense."""
    found = K3_CHAT.search(text) or OTHER_CHAT.match(text)
    if found and key_of(found[1]) not in options.ignored:
        raise K3Error(
            f"the text spells the control token {found[1]}, as a chat that was saved as text does. Give it as "
            "`messages` (with --column, if the row has both), or as `ids` from `kimi-k3 tokenize --special`. "
            f"Or give --ignore '{found[1]}' to score it as ordinary text."
        )


def _name(column: str, value: Any) -> str:
    if isinstance(value, list | dict):
        raise K3Error(f"`{column}` must be a name.")
    return "" if value is None else str(value).strip()


def _listed(given: Any) -> list[Any]:
    return given if isinstance(given, list) else [] if given is None else [given]


def _located(source: Any, folder: Path) -> Any:
    """`datasets` stores an image as a record of its bytes and its path, and in Python gives it as Pillow's."""
    if hasattr(source, "save"):
        source.save(png := io.BytesIO(), "PNG")
        return png.getvalue()
    if isinstance(source, dict):
        source = source.get("bytes") or source.get("path") or source.get("url")
    return folder / source if isinstance(source, str) and not is_url(source) else source
