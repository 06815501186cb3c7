"""Openly licensed text, from Debian's packages."""

import re
import subprocess
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import lxml.html
import rdata

from kimi_k3.errors import K3Error
from kimi_k3.offload.disk.writing import require_empty

Texts = Iterator[tuple[str, str]]  # a name that translations share, and the text


@dataclass(frozen=True)
class Source:
    domain: str
    package: str
    licence: str
    read: Callable[[Path], Texts]
    limit_bytes: int = 20_000_000
    sampled: bool = True  # whether its held-out part may ship in the sample


def unpack(package: str, folder: Path) -> tuple[Path, str]:
    """Download and unpack a package, without installing it. Returns its root and its version."""
    root = folder / package
    try:
        if not list(folder.glob(f"{package}_*.deb")):
            require_empty(root, "package that was unpacked there")
            subprocess.run(["apt-get", "download", "-qq", package], cwd=folder, check=True)
        archive = max(folder.glob(f"{package}_*.deb"))
        subprocess.run(["dpkg-deb", "--extract", archive, root], check=True)
        return root, subprocess.check_output(["dpkg-deb", "--field", archive, "Version"], text=True).strip()
    except (OSError, subprocess.CalledProcessError) as error:
        raise K3Error(
            f"Cannot fetch {package} ({error}). The corpus is built on Debian 12, after `apt-get update`."
        ) from error


def _novels(root: Path) -> Texts:
    """Chapters of Jane Austen. R keeps each book as a length and then a compressed list of lines."""
    data = next(root.rglob("Rdata.rdb")).read_bytes()
    while data:
        stream = zlib.decompressobj()
        parsed = rdata.parser.parse_data(stream.decompress(data[4:]), extension=".rds")
        lines, data = rdata.conversion.convert(parsed, default_encoding="utf-8"), stream.unused_data
        book = "\n".join(line or "" for line in lines)
        for number, chapter in enumerate(re.split(r"(?im)^chapter [\divxlc]+\s*$", book)[1:], 1):
            paragraphs = (" ".join(paragraph.split()) for paragraph in chapter.split("\n\n"))
            yield f"{lines[0].title()}, {number}", "\n\n".join(filter(None, paragraphs))


def _pages(pattern: str, root: Path) -> Texts:
    for path in sorted(root.glob(pattern)):
        page = lxml.html.fromstring(path.read_bytes(), parser=lxml.html.HTMLParser(encoding="utf-8"))
        nodes = page.xpath("//p | //div[@class='para'][not(.//div[@class='para'] or .//pre)]")
        paragraphs = (" ".join(node.text_content().split()) for node in nodes)
        yield path.name.split(".html")[0], "\n\n".join(text for text in paragraphs if len(text.encode()) > 40)


def _code(pattern: str, root: Path) -> Texts:
    """Source files that people wrote: no tests, tables or generated code."""
    for path in sorted(root.glob(pattern)):
        name = path.relative_to(root).as_posix()
        if (
            path.is_symlink()
            or not path.is_file()
            or re.search(r"test|vendor|encodings|syscall|tables|_data|/z\w+\.go", name)
        ):
            continue
        text = path.read_text(encoding="utf-8", errors="replace")
        if "DO NOT EDIT" not in text and len(text) < 120_000:
            yield name, text


def _handbook(domain: str, language: str) -> Source:
    pages = partial(_pages, f"usr/share/doc/debian-handbook/html/{language}/*.html")
    return Source(domain, "debian-handbook", "CC-BY-SA-3.0", pages)


def _office_help(domain: str, language: str) -> Source:
    return Source(domain, f"libreoffice-help-{language}", "MPL-2.0", partial(_pages, "**/text/**/*.html"))


# English comes first, so that untranslated paragraphs are dropped from the other languages as repeats.
SOURCES = (
    Source("prose", "r-cran-janeaustenr", "public domain", _novels),
    _handbook("prose", "en-US"),
    _office_help("prose", "en-us"),
    Source("prose", "python3.11-doc", "PSF-2.0", partial(_pages, "**/html/**/*.html"), sampled=False),
    Source("code", "libpython3.11-stdlib", "PSF-2.0", partial(_code, "**/*.py")),
    Source("code", "golang-1.19-src", "BSD-3-Clause", partial(_code, "**/src/**/*.go"), limit_bytes=10_000_000),
    _handbook("chinese", "zh-CN"),
    _office_help("chinese", "zh-cn"),
    _handbook("spanish", "es-ES"),
    _office_help("spanish", "es"),
    _handbook("portuguese", "pt-BR"),
    _office_help("portuguese", "pt-br"),
)
