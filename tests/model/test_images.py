import contextlib
import io
import itertools
import json
import struct
import zlib

import numpy as np
import PIL.Image
import pytest
from einops import rearrange
from tiny import K3, expected

from kimi_k3 import K3Error
from kimi_k3.config import VisionConfig
from kimi_k3.images import Image

RAW = json.loads((K3 / "config.json").read_text())
VISION = VisionConfig.from_dict(RAW, json.loads((K3 / "preprocessor_config.json").read_text()))
NOISE = PIL.Image.fromarray(np.random.default_rng(0).integers(256, size=(28, 56, 3), dtype=np.uint8))


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def pixels(data):
    image = Image.from_bytes(data)
    values = rearrange(image.patches(VISION), "(h w) (c y x) -> (h y) (w x) c", h=image.grid(VISION)[0], c=3, y=14)
    return np.round((values + 1) * 127.5)


def test_the_oracle():
    image = Image.from_bytes((K3 / "image.png").read_bytes())
    assert [[1, *image.grid(VISION)]] == expected()["image.grid_thws"].tolist()
    np.testing.assert_allclose(image.patches(VISION), expected()["image.pixel_values"].reshape(24, -1), atol=1e-6)
    assert VisionConfig.from_dict(RAW, {}) == VISION


@pytest.mark.parametrize(
    ("size", "tokens"),
    [
        ((448, 448), 256),
        ((611, 437), 352),
        ((1920, 1080), 2691),
        ((4032, 3024), 15552),
        ((1, 1), 1),
        ((20_000, 1), 256),
    ],
)
def test_the_number_of_tokens(size, tokens):
    assert Image(b"", size, "").tokens(VISION) == tokens


def test_formats_modes_and_rotation():
    np.testing.assert_array_equal(pixels(saved(NOISE, "WEBP", lossless=True)), NOISE)
    grey = NOISE.convert("L")
    for image in (grey, grey.convert("P"), grey.convert("LA"), PIL.Image.fromarray(np.asarray(grey) * np.uint16(257))):
        np.testing.assert_array_equal(pixels(saved(image)), grey.convert("RGB"))
    (exif := PIL.Image.Exif())[0x0112] = 6
    for format in ("JPEG", "PNG", "WEBP"):
        turned = np.rot90(pixels(saved(NOISE, format)), -1)
        np.testing.assert_array_equal(pixels(saved(NOISE, format, exif=exif)), turned)


def test_transparency_shows_a_chessboard():
    values = pixels(saved(PIL.Image.new("RGBA", (20, 20), (255, 0, 0, 102))))
    assert [values[place].tolist() for place in ((0, 0), (8, 0), (8, 8), (20, 0))] == [
        [255, 153, 153],
        [210, 108, 108],
        [255, 153, 153],
        [0, 0, 0],
    ]
    assert pixels(saved(PIL.Image.new("P", (9, 1)), transparency=0))[0, 7:9, 0].tolist() == [255, 180]


@pytest.mark.parametrize("side", [8_001, 100_000])
def test_an_oversized_image_is_refused_by_its_header(side):
    data, header = saved(NOISE), b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    with pytest.raises(K3Error, match="64,000,000 pixels"):
        Image.from_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])


@pytest.mark.parametrize(
    ("data", "message"),
    [(b"", "not a PNG"), (saved(NOISE, "GIF"), "not a PNG"), (saved(NOISE)[:999], "damaged")],
    ids=["empty", "gif", "truncated"],
)
def test_other_files(data, message):
    with pytest.raises(K3Error, match=message):
        Image.from_bytes(data)


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP"])
def test_bad_exif_data(form):
    """A malformed tag beside the orientation is passed over, and no other damage gives a traceback."""

    def with_exif(data):
        PIL.Image.new("RGB", (8, 4)).save(file := io.BytesIO(), form, exif=b"Exif\0\0" + data)
        return Image.from_bytes(file.getvalue())

    turned, text_as_resolution = struct.pack("<HHII", 0x112, 3, 1, 6), struct.pack("<HHI4s", 0x11A, 2, 4, b"abc")
    sound = b"II*\0" + struct.pack("<IH", 8, 2) + turned + text_as_resolution + bytes(4)
    assert with_exif(sound).size == (4, 8)
    for place, byte in itertools.product(range(len(sound)), (0, 2, 5, 255)):
        with contextlib.suppress(K3Error):
            with_exif(sound[:place] + bytes([byte]) + sound[place + 1 :])
