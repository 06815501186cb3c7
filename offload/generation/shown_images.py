"""The images that a conversation names by their paths. Another image under the same path would rewrite its past."""

import contextlib
import hashlib
import os
from collections.abc import Mapping
from typing import Any

from kimi_k3.arguments import user_path
from kimi_k3.errors import K3Error
from kimi_k3.offload.generation.conversation import Conversation, check
from kimi_k3.offload.generation.prompts import is_url


def image_digests(messages: Any) -> dict[str, str]:
    """The SHA-256 of each such file that is there, by its path."""
    try:
        sources = [part.source for part in check(Conversation, {"messages": messages}).image_parts()]
    except K3Error:  # a user may save messages of any shape
        return {}
    digests = {}
    for path in (os.fspath(source) for source in sources if isinstance(source, str | os.PathLike)):
        with contextlib.suppress(OSError, K3Error):
            if not is_url(path) and user_path(path).is_file():
                with user_path(path).open("rb") as file:
                    digests[path] = hashlib.file_digest(file, "sha256").hexdigest()
    return digests


def require_same_images(messages: Any, earlier: Mapping[str, str]) -> dict[str, str]:
    """Returns the digests as they are now."""
    digests = image_digests(messages)
    if changed := [path for path, digest in digests.items() if earlier.get(path, digest) != digest]:
        raise K3Error(
            f"{changed[0]} has changed since the conversation showed it. "
            "Put that file back, and give the new image another name."
        )
    return digests
