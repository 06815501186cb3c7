"""A repository at one commit: its list of files, and whole small files. All of it is `huggingface_hub`'s work."""

import hashlib
import re
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.utils import build_hf_headers, disable_progress_bars, paginate

from kimi_k3.errors import K3Error
from kimi_k3.offload.hub import cache
from kimi_k3.offload.hub.retry import persist

K3 = "moonshotai/Kimi-K3"
K31 = "moonshotai/Kimi-K3.1-Pro"
PINNED = {
    K3.lower(): "c5d1dd4c428bd1ce8b88c5044f3b6ccde9e3b721",
    K31.lower(): "d9e99b0792a5e93b78ea9bea62a68167e36ddd9e",  # later ones encode a chat's text parts otherwise than K3
}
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
        def entries() -> list[Any]:
            """`list_repo_tree` has no timeout, and would wait for ever on a dead connection."""
            url = f"{constants.ENDPOINT}/api/models/{self.id}/tree/{self.commit}"
            return list(paginate(url, {"recursive": True}, build_hf_headers(), constants.HF_HUB_DOWNLOAD_TIMEOUT))

        found = persist(entries, f"the list of {self.id}")
        files = [huggingface_hub.RepoFile(**entry) for entry in found if entry["type"] == "file"]
        listed = [Listed(file.path, file.size, file.lfs.sha256 if file.lfs else file.blob_id) for file in files]
        for file in listed:
            if type(file.size) is not int or not DIGEST.fullmatch(str(file.digest)):
                raise K3Error(f"The hub lists {file.name!r:.80} without a size or a hash.")
        return listed

    def url(self, name: str) -> str:
        return huggingface_hub.hf_hub_url(self.id, name, revision=self.commit)

    def fetch_whole(self, name: str, scratch: Path, patience: float) -> Path:
        def fetch() -> str:
            timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
            with disable_progress_bars():
                return huggingface_hub.hf_hub_download(
                    self.id, name, revision=self.commit, cache_dir=scratch, etag_timeout=timeout
                )

        shutil.rmtree(scratch, ignore_errors=True)
        return Path(persist(fetch, name, patience)).resolve()

    def cached(self, file: Listed) -> Path | None:
        """A likely copy in the Hugging Face cache. The caller must check its hash."""
        return cache.find(self.id, self.commit, file.name, file.size, file.digest)
