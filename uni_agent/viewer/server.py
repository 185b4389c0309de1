"""The viewer's HTTP server. It listens on loopback, only reads, and serves a run's files only as plain text.

Every address starts with a random token. It is part of the path and not a cookie, because a browser sends a cookie to
every port of a host, and so also to the servers of the machine's other users.
"""

from __future__ import annotations

import contextlib
import errno
import os
import re
import secrets
import socketserver
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote

import orjson

from uni_agent.errors import BadInput
from uni_agent.results.folder import open_inside
from uni_agent.viewer.logs import Logs
from uni_agent.viewer.search import search

STATIC = Path(__file__).with_name("static")
TEXT = "text/plain; charset=utf-8"
TYPES = {".html": "text/html; charset=utf-8", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
# A page that points its own name at 127.0.0.1 still sends that name. The port is free, for `ssh -L`.
OWN_HOST = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:\d{1,5})?", re.IGNORECASE)
PASSING_ERRORS = {errno.EIO, errno.ESTALE, errno.EMFILE, errno.ENFILE, errno.ENOMEM}  # the page tries these again
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


class Viewer(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 64

    def __init__(self, log_dir: Path, port: int = 0) -> None:
        self.logs = Logs(log_dir)
        super().__init__(("127.0.0.1", port), _Handler)
        self.token = secrets.token_hex(16)
        self.url = f"http://127.0.0.1:{self.server_address[1]}/{self.token}"


class _Handler(BaseHTTPRequestHandler):
    server: Viewer
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = 120

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # the tab was closed
            super().handle()

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def do_GET(self) -> None:
        if not OWN_HOST.fullmatch(self.headers.get("Host", "")):
            self._refuse(HTTPStatus.FORBIDDEN, "Open the viewer as localhost or 127.0.0.1.")
            return
        path, _, query = self.path.partition("?")
        token, slash, path = path.removeprefix("/").partition("/")
        if not (slash and secrets.compare_digest(token.encode(), self.server.token.encode())):
            self._refuse(HTTPStatus.UNAUTHORIZED, "Open the whole link that `uni-agent view` printed.")
            return
        try:
            self._route([unquote(part) for part in path.split("/")], dict(parse_qsl(query)))
        except BadInput as error:
            self._refuse(HTTPStatus.NOT_FOUND, str(error))

    def _route(self, path: list[str], query: dict[str, str]) -> None:
        logs, known = self.server.logs, query.get("known", "")
        match path:
            case [""]:
                self._send_static("index.html")
            case ["static", name]:
                self._send_static(name)
            case ["api", "runs"]:
                self._send_json(logs.runs(known))
            case ["api", "run", run_id]:
                self._send_json(logs.run(run_id, known))
            case ["api", "rollout", run_id, log_id]:
                self._send_json(logs.rollout(run_id, log_id, known))
            case ["api", "compare", a, b]:
                self._send_json(logs.compare(a, b, known))
            case ["api", "search", run_id]:
                start = _number(query.get("start", "0"), "`start` is a number of rollouts.")
                self._send_json(search(logs.log_dir, logs.log_ids(run_id), query.get("text", ""), start))
            # Only in rollout folders: a log folder may be one that holds other things too.
            case ["files", log_id, _, *_] if "@" in log_id:
                self._send_file(path[1:], query)
            case _:
                raise BadInput("There is no such page.")

    def _send_static(self, name: str) -> None:
        if name not in os.listdir(STATIC):
            raise BadInput("There is no such page.")
        self._send(HTTPStatus.OK, TYPES.get(Path(name).suffix, TEXT), (STATIC / name).read_bytes())

    def _send_json(self, answer: dict[str, Any] | None) -> None:
        try:
            body = orjson.dumps(answer)
        except orjson.JSONEncodeError as error:
            raise BadInput(f"This cannot be shown: {error}.") from None
        self._send(HTTPStatus.OK, "application/json", body)

    def _send_file(self, names: list[str], query: dict[str, str]) -> None:
        """Send the whole file, or as many bytes of it as the query's `first` says, after skipping `from` bytes."""
        try:
            file = open_inside(self.server.logs.log_dir, *names)
        except OSError as error:
            status = HTTPStatus.SERVICE_UNAVAILABLE if error.errno in PASSING_ERRORS else HTTPStatus.NOT_FOUND
            self._refuse(status, f"This file cannot be read: {error.strerror}.")
            return
        with file:
            size = os.fstat(file.fileno()).st_size
            start = min(size, _number(query.get("from", "0"), "`from` is a number of bytes."))
            count = min(size - start, _number(query.get("first", str(size)), "`first` is a number of bytes."))
            self._start(HTTPStatus.OK, TEXT, count)
            if count and self.connection.sendfile(file, start, count) < count:
                self.close_connection = True  # the file shrank meanwhile

    def _refuse(self, status: HTTPStatus, message: str) -> None:
        self._send(status, TEXT, message.encode(errors="replace"))

    def _send(self, status: HTTPStatus, content_type: str, body: bytes) -> None:
        self._start(status, content_type, len(body))
        self.wfile.write(body)

    def _start(self, status: HTTPStatus, content_type: str, length: int) -> None:
        self.send_response(status)
        for name, value in {**HEADERS, "Content-Type": content_type, "Content-Length": str(length)}.items():
            self.send_header(name, value)
        self.end_headers()


def _number(text: str, otherwise: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise BadInput(otherwise)
    return int(text)
