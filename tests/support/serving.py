"""A real server process on loopback."""

import contextlib
import http.client
import json
import subprocess
from types import SimpleNamespace
from urllib.parse import urlsplit

from command import EXECUTABLE

KEY = "model-written-key"


@contextlib.contextmanager
def serving(*flags):
    command = [EXECUTABLE, "serve", "--port", "0", "--api_key", KEY, "--json", *map(str, flags)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            yield SimpleNamespace(process=process, **json.loads(process.stdout.readline()))
        finally:
            process.terminate()


def send(server, path, body=None, **headers):
    """Returns the connection, whose response has not been read."""
    connection = http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=120)
    body = body if isinstance(body, bytes | None) else json.dumps(body)
    connection.request("GET" if body is None else "POST", path, body, {"Authorization": f"Bearer {KEY}"} | headers)
    return connection


def health(server):
    with contextlib.closing(send(server, "/health")) as connection:
        return json.load(connection.getresponse())
