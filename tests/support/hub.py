"""The Hugging Face hub on loopback: one server lists and redirects, and another serves signed addresses."""

import contextlib
import hashlib
import json
import re
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qs, unquote

ID, COMMIT = "someone/tiny", "c0" * 20


def is_large(name):
    return name.endswith(".safetensors")


def digest(name, data):
    return (hashlib.sha256(data) if is_large(name) else hashlib.sha1(b"blob %d\0" % len(data) + data)).hexdigest()


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        self.server.answer(self)

    do_HEAD = do_GET

    def reply(self, status, body=b"", headers=(), sent=None):
        """`sent` cuts the body short, and hangs up."""
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(memoryview(body)[:sent])
        self.close_connection = sent is not None


class Server(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, answer):
        super().__init__(("127.0.0.1", 0), Handler)
        self.answer, self.url = answer, f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()


class Hub:
    """`fault(request)` may name what goes wrong with a request. All requests are kept in `requests`."""

    token = "hf_model_written_secret"

    def __init__(self):
        self.url, self._store = Server(self._answer_hub).url, Server(self._answer_store).url
        self.home, self.files = tempfile.TemporaryDirectory(), {}

    def serve(self, folder):
        self.files = {path.name: path.read_bytes() for path in folder.iterdir()} | {"modeling.py": b"raise SystemExit"}
        self.digests = {name: digest(name, data) for name, data in self.files.items()}
        self.requests, self.fault, self.key = [], lambda request: None, "first"
        self.lifetime, self.latency, self.redirects = 3600, 0, True

    def seen(self, kind):
        return [request for request in self.requests if request.kind == kind]

    def range_bytes(self):
        return sum(request.stop - request.start for request in self.seen("range"))

    def fail(self, *faults, kind="range"):
        """The next requests of a kind meet these faults."""
        left = list(faults)[::-1]
        self.fault = lambda request: left.pop() if request.kind == kind and left else None

    def _receive(self, handler, kind, name=None, start=0, stop=0):
        """The request's fault, or "answered" if that is all that there is to it."""
        token, port = handler.headers["Authorization"], handler.client_address[1]
        request = SimpleNamespace(
            kind=kind, name=name, start=start, stop=stop, token=token, port=port, time=time.time()
        )
        self.requests.append(request)
        time.sleep(self.latency)
        if isinstance(fault := self.fault(request), int):
            handler.reply(fault, b"as planned", {"RateLimit": '"resolvers";r=0;t=0'} if fault == 429 else {})
            return "answered"
        return fault

    def _answer_hub(self, handler):
        path = unquote(handler.path.partition("?")[0])
        if re.fullmatch(f"/api/models/{ID}(/revision/(main|{COMMIT}))?", path):
            if not self._receive(handler, "api"):
                handler.reply(200, json.dumps({"id": ID, "sha": COMMIT}).encode())
        elif path == f"/api/models/{ID}/tree/{COMMIT}":
            if (fault := self._receive(handler, "api", "tree")) == "stalled":
                time.sleep(30)
            elif not fault:
                handler.reply(200, json.dumps([self._listed(name) for name in self.files]).encode())
        elif (match := re.fullmatch(f"/{ID}/resolve/(main|{COMMIT})/(.+)", path)) and match[2] in self.files:
            self._resolve(handler, match[2])
        else:
            handler.reply(404, headers={"X-Error-Code": "RepoNotFound"})

    def _listed(self, name):
        entry = {"type": "file", "path": name, "size": len(self.files[name]), "oid": self.digests[name][:40]}
        lfs = {"oid": self.digests[name], "size": entry["size"], "pointerSize": 134}
        return entry | ({"lfs": lfs} if is_large(name) else {})

    def _resolve(self, handler, name):
        about = {"X-Repo-Commit": COMMIT, "ETag": f'"{self.digests[name]}"'}
        if handler.headers["Range"] and not self.redirects:
            self._send_range(handler, name)
        elif self._receive(handler, "resolve" if is_large(name) else "small", name):
            pass
        elif not (is_large(name) and self.redirects):
            handler.reply(200, self.files[name], about)
        else:
            address = f"/{name}?Policy=a~b%2Fc%3D&Expires={int(time.time() + self.lifetime)}&z=1&a=2"
            location = f"{self._store}{address}&Signature={self._sign(address, handler.headers['Range'])}"
            linked = {"X-Linked-ETag": about["ETag"], "X-Linked-Size": len(self.files[name]), "Location": location}
            handler.reply(302, headers=about | linked)

    def _sign(self, address, span):
        return hashlib.sha256(f"{self.key} {address} {span}".encode()).hexdigest()

    def _answer_store(self, handler):
        address, _, signature = handler.path.rpartition("&Signature=")
        name, _, query = address[1:].partition("?")
        signed = signature in (self._sign(address, None), self._sign(address, handler.headers["Range"]))
        if signed and time.time() < int(parse_qs(query)["Expires"][0]):
            self._send_range(handler, name)
        elif not self._receive(handler, "refused", name):
            handler.reply(403, b"Auth failed")

    def _send_range(self, handler, name):
        data = self.files[name]
        if not handler.headers["Range"]:
            handler.reply(200, data)
            return
        start, last = map(int, re.fullmatch(r"bytes=(\d+)-(\d+)", handler.headers["Range"]).groups())
        body, headers = memoryview(data)[start : last + 1], {"Content-Range": f"bytes {start}-{last}/{len(data)}"}
        match self._receive(handler, "range", name, start, last + 1):
            case None:
                handler.reply(206 if last < len(data) else 416, body, headers)
            case "dropped":
                handler.reply(206, body, headers, sent=len(body) // 2)
            case "unreachable":
                handler.close_connection = True
            case "stalled":
                handler.reply(206, body, headers, sent=len(body) // 2)
                time.sleep(5)
            case "whole":
                handler.reply(200, data)
            case "short":
                handler.reply(206, body[1:], headers)
            case "long":
                handler.reply(206, b"\0" + body, headers)
            case "elsewhere":
                handler.reply(206, bytes(len(body)), {"Content-Range": f"bytes {start + 1}-{last + 1}/{len(data)}"})
            case "wrong bytes":
                handler.reply(206, bytes(body[:-1]) + bytes([body[-1] ^ 1]), headers)
