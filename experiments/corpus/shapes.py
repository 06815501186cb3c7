"""The shapes of a row of text or of ids. Each is a strict model of its columns, and gives what the model reads."""

import itertools
from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field

from kimi_k3.errors import K3Error
from kimi_k3.experiments.corpus.conversations import Chat
from kimi_k3.experiments.corpus.strict import Flag, OrJSON

MASKS = ("loss_mask", "completion_mask", "assistant_masks")
IGNORED_LABEL = -100

Integers = Annotated[list[int], OrJSON, Field(description="a list of integers")]
Text = Annotated[str, Field(description="a string")]
Mask = Annotated[list[Flag] | None, OrJSON, Field(description="a list with a 0 or a 1 for each token")]


class Content(NamedTuple):
    """One sequence for the model."""

    value: str | NDArray[np.int32] | Chat
    scored: NDArray[np.bool_] | None = None
    prompt: str = ""  # the start of the text, which is not scored


class Shape(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    def contents(self) -> list[Content]:
        raise NotImplementedError


class Masked(Shape):
    loss_mask: Mask = None
    completion_mask: Mask = None
    assistant_masks: Mask = None

    def masks(self) -> dict[str, NDArray[np.bool_]]:
        return {name: np.array(flags, bool) for name in MASKS if (flags := getattr(self, name)) is not None}


class TextRow(Masked):
    """A mask's length is checked once the text is encoded."""

    content: Text

    def contents(self) -> list[Content]:
        masks = self.masks()
        return [Content(self.content, _all_of(masks, len(next(iter(masks.values())))) if masks else None)]


class IdsRow(Masked):
    """It may be padded, and may be several sequences that are packed into one row."""

    content: Integers
    labels: Annotated[Integers | None, Field(description="a list of integers")] = None
    attention_mask: Mask = None
    position_ids: Annotated[Integers | None, Field(description="a list of integers")] = None
    seq_lengths: Annotated[Integers | None, Field(description="a list of integers")] = None

    def contents(self) -> list[Content]:
        ids = as_ids(self.content)
        masks = self.masks()
        if self.labels is not None:
            masks["labels"] = self._labelled(self.labels)
        scored = _all_of(masks, len(ids)) if masks else None
        real = np.arange(len(ids))
        if self.attention_mask is not None:
            real = real[_all_of({"attention_mask": np.array(self.attention_mask, bool)}, len(ids))]
            if len(real) and real[-1] + 1 - real[0] != len(real):
                raise K3Error("`attention_mask` must mark one unbroken run of tokens. Use `loss_mask` to score some.")
        sequences = np.split(real, self._starts(real))
        return [Content(ids[places], None if scored is None else scored[places]) for places in sequences]

    def _labelled(self, labels: list[int]) -> NDArray[np.bool_]:
        pairs = itertools.zip_longest(labels, self.content)
        if len(labels) != len(self.content) or any(label not in (IGNORED_LABEL, token) for label, token in pairs):
            raise K3Error(f"`labels` must be the ids, not shifted, with {IGNORED_LABEL} for those that are not scored.")
        return np.array(labels) != IGNORED_LABEL

    def _starts(self, real: NDArray[np.intp]) -> list[int]:
        """Of the sequences after the first, among the tokens that are not padding."""
        found = []
        if (lengths := self.seq_lengths) is not None:
            if sum(lengths) != len(real) or min(lengths, default=0) < 0:
                raise K3Error(f"`seq_lengths` must add up to the row's {len(real):,} tokens.")
            found.append(sorted(set(itertools.accumulate(lengths)) - {0, len(real)}))
        if self.position_ids is not None:
            if len(self.position_ids) != len(self.content):
                raise K3Error("`position_ids` must have a number for each token.")
            positions = as_ids(self.position_ids)[real]
            starts = np.flatnonzero(np.diff(positions) != 1) + 1
            if positions[starts].any():
                raise K3Error("`position_ids` must count up by one, and begin each packed sequence at 0.")
            found.append(starts.tolist())
        if found[1:] and found[0] != found[1]:
            raise K3Error("`seq_lengths` and `position_ids` divide the row differently.")
        return found[0] if found else []


class CompletedText(Shape):
    """A prompt and its completion, as TRL has them. Nothing is put between the two."""

    prompt: Text
    content: Text

    def contents(self) -> list[Content]:
        return [Content(self.prompt + self.content, prompt=self.prompt)]


class RepeatedPrompt(CompletedText):
    """A preference's answer, which may begin with its prompt."""

    def contents(self) -> list[Content]:
        return [Content(self.prompt + self.content.removeprefix(self.prompt), prompt=self.prompt)]


class CompletedIds(Shape):
    prompt: Integers
    content: Integers

    def contents(self) -> list[Content]:
        ids = as_ids(self.prompt + self.content)
        return [Content(ids, np.arange(len(ids)) >= len(self.prompt))]


def as_ids(numbers: list[int]) -> NDArray[np.int32]:
    """A number past int32 stays out of any model's range."""
    try:
        return np.array(numbers, np.int32)
    except OverflowError:
        return np.full(len(numbers), -1, np.int32)


def _all_of(masks: dict[str, NDArray[np.bool_]], tokens: int) -> NDArray[np.bool_]:
    for name, mask in masks.items():
        if len(mask) != tokens:
            raise K3Error(f"`{name}` must have a 0 or a 1 for each token: it has {len(mask):,}, for {tokens:,}.")
    return np.all(list(masks.values()), axis=0)
