"""A repository at one commit: its list of files, and whole small files. All of it is `huggingface_hub`'s work."""

import hashlib
import re
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.utils import disable_progress_bars

from kimi_k3.errors import K3Error
from kimi_k3.offload.hub.retry import persist

K3 = "moonshotai/Kimi-K3"
PINNED = {K3.lower(): "c5d1dd4c428bd1ce8b88c5044f3b6ccde9e3b721"}
DIGEST = re.compile("[0-9a-f]{64}|[0-9a-f]{40}")


@dataclass(frozen=True)
class Listed:
    name: str
    size: int
    digest: str  # SHA-256, or for a file that is kept in Git itself, its blob id

    def matches(self, chunks: Iterable[bytes | memoryview]) -> bool:
        digest = hashlib.sha256() if len(self.digest) == 64 else hashlib.sha1(b"blob %d\0" % self.size)
        for chunk in chunks:
            digest.update(chunk)
        return digest.hexdigest() == self.digest


@dataclass(frozen=True)
class Repository:
    id: str
    commit: str

    @classmethod
    def at(cls, id: str, revision: str | None) -> "Repository":
        revision, api = revision or PINNED.get(id.lower()), huggingface_hub.HfApi()
        info = persist(lambda: api.model_info(id, revision=revision, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT), id)
        return cls(id, str(info.sha))

    def files(self) -> list[Listed]:
        def entries() -> list[object]:
            return list(huggingface_hub.list_repo_tree(self.id, revision=self.commit, recursive=True))

        listed = [
            Listed(entry.path, entry.size, entry.lfs.sha256 if entry.lfs else entry.blob_id)
            for entry in persist(entries, f"the list of {self.id}")
            if isinstance(entry, huggingface_hub.RepoFile)
        ]
        for file in listed:
            if type(file.size) is not int or not DIGEST.fullmatch(str(file.digest)):
                raise K3Error(f"The hub lists {file.name!r:.80} without a size or a hash.")
        return listed

    def url(self, name: str) -> str:
        return huggingface_hub.hf_hub_url(self.id, name, revision=self.commit)

    def fetch_whole(self, name: str, scratch: Path) -> Path:
        def fetch() -> str:
            timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
            with disable_progress_bars():
                return huggingface_hub.hf_hub_download(
                    self.id, name, revision=self.commit, cache_dir=scratch, etag_timeout=timeout
                )

        shutil.rmtree(scratch, ignore_errors=True)
        return Path(persist(fetch, name, attempts=3)).resolve()  # the library also retries within each

    def cached(self, name: str) -> Path | None:
        """A file of that name in the Hugging Face cache. The caller must check its hash."""
        found = (huggingface_hub.try_to_load_from_cache(self.id, name, revision=at) for at in (self.commit, "main"))
        return next((Path(path).resolve() for path in found if isinstance(path, str)), None)
