"""The names by which clients may call the server.

A web page can point its own name at this machine (DNS rebinding), and the browser then lets it read the replies. Its
requests still carry that name in `Host`, which is how they are told from others.
"""

import ipaddress
import re
from collections.abc import Sequence

from kimi_k3.errors import K3Error

ANY = "*"
NAME = r"[\w.-]+|\[[0-9a-f:.]+\]"


class HostNames:
    def __init__(self, host: str, address: str, allowed: Sequence[str]) -> None:
        """The server listens on `host`, which is at `address`. Off loopback, any name will do unless some are given."""
        for name in allowed:
            if name != ANY and not re.fullmatch(NAME, name.lower()):
                raise K3Error(f"--allowed_hosts takes names with no scheme or port, such as k3.lan, not {name!r:.80}.")
        self._takes_any = ANY in allowed or not (allowed or _is_loopback(address))
        self._names = {_plain(name) for name in (host, address, "localhost", *allowed)}

    def accepts(self, header: str) -> bool:
        found = re.fullmatch(rf"({NAME})(:\d*)?", header.lower())
        name = _plain(found[1]) if found else None
        return self._takes_any or name in self._names or (name is not None and _is_loopback(name))


def _plain(name: str) -> str:
    return name.lower().strip("[]").removesuffix(".")


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False


LOOPBACK = HostNames("localhost", "127.0.0.1", ())
