"""From what a user gives to a checked prompt: token ids, in which each image has its tokens."""

import hashlib
import itertools
import math
import operator
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kimi_k3.arguments import user_path
from kimi_k3.config import VisionConfig
from kimi_k3.errors import K3Error, TooLong
from kimi_k3.images import MAX_BYTES, Image, PlacedImage
from kimi_k3.offload.checkpoint.folder import RANKS, Checkpoint
from kimi_k3.text import chat
from kimi_k3.text.tokenizer import Tokenizer
from kimi_k3.token_ids import require_any, require_in_vocabulary

ImageSource = str | os.PathLike[str] | bytes
Images = ImageSource | Iterable[ImageSource]


@dataclass(frozen=True, eq=False)
class Prompt:
    ids: NDArray[np.int32]  # an image's tokens all have the placeholder's id
    images: tuple[PlacedImage, ...] = ()
    landmarks: tuple[int, ...] = ()  # the message boundaries at which state is worth keeping
    salt: str = ""  # prompts with different salts share nothing in the prefix cache

    def part(self, start: int, stop: int) -> "Prompt":
        """An image that the cut goes through keeps its place, so it may start before position 0."""
        inside = (placed for placed in self.images if placed.start < stop and placed.stop > start)
        moved = (placed._replace(start=placed.start - start, stop=min(placed.stop, stop) - start) for placed in inside)
        return Prompt(self.ids[start:stop], tuple(moved))

    def key(self, following: Sequence[int] = ()) -> NDArray[np.int64]:
        """The prefix cache's key: the ids, with each image's tokens replaced by a hash of the image.

        The salt is hashed into the first, so keys with different salts differ from their start, in saved state too.
        """
        key = np.concatenate([self.ids, np.array(following, np.int64)])
        for placed in self.images:
            key[max(0, placed.start) : placed.stop] = _hashed_id(f"{placed.image.digest}{placed.vision}")
        if self.salt:
            key[0] = _hashed_id(f"{key[0]} {self.salt}")
        return key


def _hashed_id(text: str) -> int:
    """It is negative, and so is no token's."""
    return -1 - int.from_bytes(hashlib.sha256(text.encode()).digest()[:7], "little")


PromptLike = str | Iterable[int] | Prompt


def open_image(source: ImageSource, name: str = "The image") -> Image:
    """Open an image from a path, a data URL or a file's bytes."""
    if isinstance(source, bytes):
        return Image.from_bytes(source, name)
    if not isinstance(source, str | os.PathLike):
        raise K3Error(f"{name} must be a path, a data URL or a file's bytes, not {type(source).__name__}.")
    if isinstance(source, str) and is_url(source):
        return Image.from_url(source, name)
    try:
        with user_path(source).open("rb") as file:
            return Image.from_bytes(file.read(MAX_BYTES + 1), os.fspath(source))
    except (OSError, ValueError) as error:
        raise K3Error(f"{os.fspath(source):.200} could not be read: {getattr(error, 'strerror', error)}.") from error


def is_url(source: str) -> bool:
    return source[:8].lower().startswith(("data:", "http://", "https://"))


def open_images(model: Checkpoint, sources: Images | None) -> list[Image]:
    sources = [sources] if isinstance(sources, str | os.PathLike | bytes) else list(sources or ())
    return [open_image(source) for source in sources] if sources and model.vision else []


def make_prompt(
    model: Checkpoint, prompt: PromptLike, images: Sequence[Image] = (), most_tokens: float = math.inf
) -> Prompt:
    """Check and tokenize a prompt. In a text, images go at their placeholders, or before it if it has none."""
    if isinstance(prompt, Prompt):
        return prompt
    if isinstance(prompt, bytes):
        raise K3Error("A prompt is a string or a list of token ids, not bytes. Decode them first.")
    if isinstance(prompt, str):
        segments = _segments(prompt, images) if prompt or images else []
        prompt = itertools.chain.from_iterable(require_tokenizer(model).tokens(*segment) for segment in segments)
    try:
        ids = take(map(operator.index, prompt), most_tokens)
    except TypeError as error:
        raise K3Error("A prompt is a string or a flat list of integer token ids.") from error
    require_any(len(ids))
    require_in_vocabulary(ids, model.config.vocabulary)
    return _expand(np.array(ids, np.int32), images, model.vision) if images else Prompt(np.array(ids, np.int32))


def take(tokens: Iterable[int], most: float, besides: int = 0) -> list[int]:
    """List the tokens, and give up as soon as they are too many, with `besides` others."""
    ids = list(itertools.islice(tokens, None if most == math.inf else max(0, int(most) - besides) + 1))
    if besides + len(ids) > most:
        raise TooLong(f"The prompt has more tokens than the limit of {most:,}.")
    return ids


def require_tokenizer(model: Checkpoint) -> Tokenizer:
    if model.tokenizer is None:
        raise K3Error(f"{model.folder} has no tokenizer ({RANKS}). Give token ids in place of text.")
    return model.tokenizer


def _segments(text: str, images: Sequence[Image]) -> list[chat.Segment]:
    first, *rest = text.split(chat.IMAGE_PLACEHOLDER) if images else [text]
    if not rest:
        first, *rest = [*[""] * len(images), text]
    if len(rest) != len(images):
        raise K3Error(f"The text has {len(rest)} places for images, and {len(images)} were given.")
    shown = (chat.image_segment(*image.size) for image in images)
    return [chat.Segment(first), *(s for pair in zip(shown, map(chat.Segment, rest), strict=True) for s in pair)]


def _expand(ids: NDArray[np.int32], images: Sequence[Image], vision: VisionConfig) -> Prompt:
    places, repeats = np.flatnonzero(ids == vision.placeholder), np.ones(len(ids), int)
    if len(places) != len(images):
        raise K3Error(
            f"Each image takes the place of one token {vision.placeholder}. "
            f"The prompt has {len(places)}, and the images number {len(images)}."
        )
    repeats[places] = [image.tokens(vision) for image in images]
    stops = np.cumsum(repeats)[places].tolist()
    placed = (PlacedImage(p, vision, stop - p.tokens(vision), stop) for p, stop in zip(images, stops, strict=True))
    return Prompt(np.repeat(ids, repeats), tuple(placed))
