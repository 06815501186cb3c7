"""From an image's bytes to the patches that the tower takes, as Moonshot's processor does it."""

import base64
import hashlib
import io
import math
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import PIL.ExifTags
import PIL.Image
import PIL.ImageOps
from einops import rearrange
from numpy.typing import NDArray

from kimi_k3.config import VisionConfig
from kimi_k3.errors import K3Error

FORMATS = ("PNG", "JPEG", "WEBP")
MAX_PIXELS = 64_000_000
MAX_BYTES = 50_000_000


@dataclass(frozen=True)
class Image:
    """An image, held as its file's bytes, which are far smaller than its patches."""

    data: bytes = field(repr=False)
    size: tuple[int, int]  # width and height, once it is upright
    digest: str

    @classmethod
    def from_bytes(cls, data: bytes, name: str = "The image") -> Self:
        if len(data) > MAX_BYTES:
            raise K3Error(f"{name} has more than the limit of {MAX_BYTES:,} bytes.")
        return cls(data, _decode(data, name).size, hashlib.sha256(data).hexdigest())

    @classmethod
    def from_url(cls, url: str, name: str = "The image") -> Self:
        if not (header := re.match(r"data:[^,]{0,200};base64,", url, re.IGNORECASE)):
            raise K3Error(f"{name} must be a data URL, such as data:image/png;base64,... Nothing is fetched.")
        try:
            return cls.from_bytes(base64.b64decode("".join(url[header.end() :].split()), validate=True), name)
        except ValueError as error:
            raise K3Error(f"{name} is not valid base64.") from error

    def scaled_size(self, config: VisionConfig) -> tuple[int, int]:
        (width, height), patch, longest = self.size, config.patch, config.max_side * config.patch
        patches = max(1, width // patch) * max(1, height // patch)
        factor = min(1.0, math.sqrt(config.max_patches / patches), longest / width, longest / height)
        return min(longest, max(1, int(width * factor))), min(longest, max(1, int(height * factor)))

    def grid(self, config: VisionConfig) -> tuple[int, int]:
        """Rows and columns of patches."""
        columns, rows = (math.ceil(side / (config.patch * config.merge)) for side in self.scaled_size(config))
        return rows * config.merge, columns * config.merge

    def tokens(self, config: VisionConfig) -> int:
        return math.prod(self.grid(config)) // config.merge**2

    def patches(self, config: VisionConfig) -> NDArray[np.float32]:
        """The normalised pixels as [patches, 3 x patch x patch], with the patches row by row."""
        image = _decode(self.data, "The image")
        if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip
            image = PIL.Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        blended = image.has_transparency_data and config.chessboard
        image = image.convert("RGBA" if blended else "RGB")
        image = image.resize(self.scaled_size(config), PIL.Image.Resampling.BICUBIC)
        pixels = np.asarray(image)
        if blended and config.chessboard:
            pixels = _blend(pixels, *config.chessboard)
        padded = np.zeros((*(config.patch * count for count in self.grid(config)), 3), np.uint8)
        padded[: image.height, : image.width] = pixels
        mean, deviation = np.array(config.mean, np.float32), np.array(config.deviation, np.float32)
        values: NDArray[Any] = (padded / np.float32(255) - mean) / deviation
        return rearrange(values, "(h y) (w x) channel -> (h w) (channel y x)", y=config.patch, x=config.patch)


class PlacedImage(NamedTuple):
    """An image whose tokens are those from `start` to `stop` of a prompt."""

    image: Image
    vision: VisionConfig
    start: int
    stop: int

    def vectors(self, by_digest: Mapping[str, NDArray[np.float32]]) -> NDArray[np.float32]:
        """Its own, from the vision tower's output for several images."""
        return by_digest[self.image.digest][: self.stop - self.start]


def _decode(data: bytes, name: str) -> PIL.Image.Image:
    """Decode an image and turn it upright. Its size is checked in the header, before any pixel is decoded."""
    too_large = K3Error(f"{name} has more than the limit of {MAX_PIXELS:,} pixels. Scale it down.")
    try:
        with warnings.catch_warnings(action="ignore"):
            image = PIL.Image.open(io.BytesIO(data), formats=FORMATS)
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            image.load()
            _turn_upright(image, name)
    except PIL.Image.DecompressionBombError as error:
        raise too_large from error
    except PIL.Image.UnidentifiedImageError as error:
        raise K3Error(f"{name} is not a PNG, JPEG or WebP file.") from error
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise K3Error(f"{name} is damaged: {error}.") from error
    return image


def _turn_upright(image: PIL.Image.Image, name: str) -> None:
    """Pillow would write the other tags out again, and fail on one that a camera or an editor has left malformed."""
    try:
        exif = image.getexif()
        for tag in set(exif) - {PIL.ExifTags.Base.Orientation}:
            del exif[tag]
        PIL.ImageOps.exif_transpose(image, in_place=True)
    except Exception as error:  # its parser raises whatever the bad bytes lead to
        raise K3Error(f"{name} has damaged EXIF data, so which way is up is unknown. Save it without any.") from error


def _blend(pixels: NDArray[np.uint8], square: int, first: int, second: int) -> NDArray[np.uint8]:
    """Blend transparent pixels onto a chessboard whose top left square has the value `first`."""
    rows, columns = np.ogrid[: pixels.shape[0], : pixels.shape[1]]
    board = np.where((rows // square + columns // square) % 2, np.float32(second), np.float32(first))[..., None]
    alpha = pixels[..., 3:] / np.float32(255)
    return (alpha * pixels[..., :3] + (1 - alpha) * board).astype(np.uint8)
