"""Which failures of the network are worth another try, and how long to wait for it."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

from absl import logging
from huggingface_hub import errors
from huggingface_hub.utils import httpx, parse_ratelimit_headers

from kimi_k3.errors import K3Error

ATTEMPTS = 8
FIRST_WAIT_SECONDS, LONGEST_WAIT_SECONDS = 0.25, 16.0
LONGEST_ASKED_SECONDS = 600  # the hub's rate limits last five minutes

Result = TypeVar("Result")


class BadReply(Exception):
    """A reply that cannot be used, though the next may be."""

    def __init__(self, reason: str, response: Any = None) -> None:
        super().__init__(reason)
        self.response = response


def persist(
    action: Callable[[], Result], what: str, cancelled: threading.Event | None = None, attempts: int = ATTEMPTS
) -> Result:
    """Retry with waits. The HTTP library's messages are never shown, since they may quote the access token."""
    cancelled = cancelled or threading.Event()
    for attempt in range(1, attempts + 1):
        try:
            return action()
        except (BadReply, httpx.HTTPError, OSError) as error:
            reason, asked = _judge(error, what), _asked_seconds(getattr(error, "response", None))
            if attempt == attempts or asked > LONGEST_ASKED_SECONDS:
                later = f"in {asked} s" if asked else "later"
                raise K3Error(f"Fetching {what} failed on try {attempt}: {reason}. Try again {later}.") from error
        seconds = max(asked, min(LONGEST_WAIT_SECONDS, FIRST_WAIT_SECONDS * 2 ** (attempt - 1)))
        if seconds >= 1:
            message = "Fetching %s: %s. Trying again in %.0f s."
            logging.log_every_n_seconds(logging.WARNING, message, 1, what, reason, seconds)
        if cancelled.wait(seconds):
            break
    raise K3Error(f"Fetching {what} was cancelled.")


def _judge(error: BaseException, what: str) -> str:
    """Describe a failure that is worth another try. Any other is raised."""
    if isinstance(error, errors.OfflineModeIsEnabled):
        raise K3Error(f"Cannot fetch {what}, which is not on the disk: offline mode is on. Unset HF_HUB_OFFLINE.")
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        return _judge(error.__cause__, what)
    if isinstance(error, errors.HfHubHTTPError):
        if (status := error.response.status_code) in (408, 429) or status >= 500:
            return f"the hub answered {status}"
        raise K3Error(
            f"The hub refused {what} ({status}). Check the name and the revision; "
            "for a private or gated model, run `hf auth login`."
        )
    if isinstance(error, BadReply):
        return str(error)
    if isinstance(error, OSError) and error.errno:
        raise error  # an error of the disk, not of the network
    return f"the connection failed ({type(error).__name__})"


def _asked_seconds(response: Any) -> int:
    if response is None:
        return 0
    limit, after = parse_ratelimit_headers(response.headers), response.headers.get("Retry-After", "")
    if limit and response.status_code == 429:
        return limit.reset_in_seconds + 1  # it is rounded down
    return int(after) if after.isdecimal() and len(after) < 10 else 0
