"""Ranges of a shard, from the signed address that the hub gives for it."""

import math
import threading
import time
from typing import Any, NamedTuple

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.utils import build_hf_headers, httpx

from kimi_k3.errors import K3Error
from kimi_k3.offload.disk.buffers import Buffer, allocate
from kimi_k3.offload.hub.repository import Listed
from kimi_k3.offload.hub.retry import BadReply, persist

LIFE_SHARE = 0.9  # of an address's life, after which it is renewed
SHOWN_BYTES = 200  # of a refusal's body


class Address(NamedTuple):
    url: str
    headers: dict[str, str]
    renew_at: float


class Remote:
    """A shard on the hub. All threads share its signed address: the hub allows a few thousand look-ups in 5 minutes."""

    def __init__(self, url: str, file: Listed, patience: float) -> None:
        self._url, self._file, self._patience = url, file, patience
        self._address: Address | None = None
        self._lock = threading.Lock()

    def fetch(self, start: int, stop: int, cancelled: threading.Event | None = None) -> Buffer:
        """Bytes [start, stop). After a broken connection only the rest is asked for."""
        buffer, done = allocate(stop - start), 0

        def attempt() -> None:
            nonlocal done
            if done == len(buffer):  # the connection broke after the last byte
                return
            address, span, before = self._look_up(), f"{start + done}-{stop - 1}", done
            headers = address.headers | {"Range": f"bytes={span}", "Accept-Encoding": "identity"}
            session, timeout = huggingface_hub.get_session(), constants.HF_HUB_DOWNLOAD_TIMEOUT
            with session.stream("GET", address.url, headers=headers, timeout=timeout) as response:
                self._check(response, address, f"bytes {span}/{self._file.size}", len(buffer) - done)
                for chunk in response.iter_raw():
                    if done + len(chunk) > len(buffer) or (cancelled and cancelled.is_set()):
                        done = before
                        raise BadReply("the reply is longer than its range")
                    buffer.data[done : done + len(chunk)] = chunk
                    done += len(chunk)
            if done < len(buffer):
                done = before
                raise BadReply("the reply is shorter than its range")

        persist(attempt, f"a part of {self._file.name}", self._patience, cancelled)
        return buffer

    def _check(self, response: Any, address: Address, content_range: str, length: int) -> None:
        status, headers = response.status_code, response.headers
        if status in (401, 403, 404, 410):
            with self._lock:
                self._address = None if self._address is address else self._address
            body = b"" if address.headers else next(response.iter_bytes(SHOWN_BYTES), b"")
            raise BadReply(f"the address was refused ({status}, {body.decode(errors='replace')!r})")
        if status != 206:  # the body of a 200 is the whole shard, and is left unread
            raise BadReply(f"the server answered {status}, not 206", response)
        if headers.get("Content-Range") != content_range or headers.get("Content-Length", str(length)) != str(length):
            raise BadReply("the reply has another range or length than was asked for")

    def _look_up(self) -> Address:
        with self._lock:
            if self._address is None or time.time() >= self._address.renew_at:
                # No Range, or the signature would cover that range alone. Without Accept, Xet gives no address.
                timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
                found = huggingface_hub.get_hf_file_metadata(self._url, headers={"Accept": "*/*"}, timeout=timeout)
                if found.size not in (None, self._file.size):
                    raise K3Error(f"The hub's {self._file.name} has {found.size:,} bytes, not {self._file.size:,}.")
                self._address = _describe(found.location, self._url)
            return self._address


def _describe(location: str, hub_url: str) -> Address:
    """The access token is sent only if the hub, or a mirror of it, serves the file without a redirect."""
    target, hub, now = httpx.URL(location), httpx.URL(hub_url), time.time()
    on_hub = (target.scheme, target.netloc) == (hub.scheme, hub.netloc)
    expires = target.params.get("Expires", "")
    life = float(expires) - now if expires.isdecimal() else 0
    return Address(location, build_hf_headers() if on_hub else {}, now + LIFE_SHARE * life if life > 0 else math.inf)
