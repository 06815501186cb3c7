"""Which failures of the network are worth another try, and how long to wait for it."""

import datetime
import itertools
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from absl import logging
from huggingface_hub import errors
from huggingface_hub.utils import httpx, parse_ratelimit_headers

from kimi_k3.errors import K3Error

ATTEMPTS = 8  # for a reply that is wrong. An outage is waited out for a time instead
FIRST_WAIT_SECONDS, LONGEST_WAIT_SECONDS = 0.25, 16.0
LONGEST_ASKED_SECONDS = 600  # the hub's rate limits last five minutes
# How long an outage is waited out: before anything has been fetched, in a run on a streaming install, in a download.
FIRST_CONTACT_SECONDS, RUN_SECONDS, DOWNLOAD_SECONDS = 30, 600, 12 * 3600

Result = TypeVar("Result")


class BadReply(Exception):
    """A reply that cannot be used, though the next may be."""

    def __init__(self, reason: str, response: Any = None) -> None:
        super().__init__(reason)
        self.response = response


def persist(
    action: Callable[[], Result], what: str, patience: float | None = None, cancelled: threading.Event | None = None
) -> Result:
    """Retry with waits, through an outage of up to `patience` seconds.

    The HTTP library's messages are never shown, since they may quote the access token.
    """
    cure = "" if patience is None else " What was fetched is kept, and `download --retry_seconds` sets the wait."
    patience, cancelled = FIRST_CONTACT_SECONDS if patience is None else patience, cancelled or threading.Event()
    wrong, deadline, seconds = 0, None, FIRST_WAIT_SECONDS
    for attempt in itertools.count(1):
        try:
            return action()
        except (BadReply, httpx.HTTPError, OSError) as error:
            reason, response = _judge(error, what), getattr(error, "response", None)
            deadline, asked = deadline or time.monotonic() + patience, _asked_seconds(response)
            left, is_wrong = deadline - time.monotonic(), isinstance(error, BadReply) and not _is_outage(response)
            wrong += is_wrong
            if (wrong == ATTEMPTS if is_wrong else left <= 0) or asked > max(left, LONGEST_ASKED_SECONDS):
                later = f"Try again in {asked} s." if asked else "Try again later." + cure * (not is_wrong)
                raise K3Error(f"Fetching {what} failed on try {attempt}: {reason}. {later}") from error
        if (wait := max(asked, seconds if is_wrong else min(seconds, left))) >= 1:
            limit = "" if is_wrong else f", and for up to {datetime.timedelta(seconds=round(left))} more"
            message = "Fetching %s: %s. Trying again in %.0f s%s."
            logging.log_every_n_seconds(logging.WARNING, message, min(wait, 15), what, reason, wait, limit)
        if cancelled.wait(wait):
            break
        seconds = min(LONGEST_WAIT_SECONDS, 2 * seconds)
    raise K3Error(f"Fetching {what} was cancelled.")


def _is_outage(response: Any) -> bool:
    return response is not None and (response.status_code in (408, 429) or response.status_code >= 500)


def _judge(error: BaseException, what: str) -> str:
    """Describe a failure that is worth another try. Any other is raised."""
    if isinstance(error, errors.OfflineModeIsEnabled):
        raise K3Error(f"Cannot fetch {what}, which is not on the disk: offline mode is on. Unset HF_HUB_OFFLINE.")
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        return _judge(error.__cause__, what)
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        if _is_outage(error.response):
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
