"""The HTTP server for a service's /metrics, health probes and pages.

With credentials it uses TLS, and everything but the probes needs a token.
"""

import base64
import contextlib
import ipaddress
import threading
from collections.abc import Callable, Mapping
from http import HTTPStatus
from http.server import ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from prometheus_client import CollectorRegistry, MetricsHandler

from oarlock_common.errors import DeniedError, InputError, OarlockError
from oarlock_common.serving.trust import Credentials, Level

MAX_READERS = 32
READER_TIMEOUT_S = 10

# Takes the query's parameters, and returns a content type and a body. It runs on the request's thread.
Route = Callable[[Mapping[str, str]], tuple[str, bytes]]

_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_TEXT = "text/plain; charset=utf-8"


class MetricsServer(ThreadingHTTPServer):
    def __init__(self, host: str, port: int, metrics: CollectorRegistry, credentials: Credentials | None) -> None:
        self.metrics = metrics
        self.credentials = credentials
        self.probes: Mapping[str, Callable[[], bool]] = {}
        self.routes: Mapping[str, Route] = {}
        self.is_private = ipaddress.ip_address(host).is_loopback and not credentials
        self._tls = credentials.server_context() if credentials else None
        self._places = threading.Semaphore(MAX_READERS)
        try:
            super().__init__((host, port), _Handler)
        except OSError as error:
            raise InputError(f"Cannot serve HTTP on {host}:{port}: {error.strerror}.") from None
        threading.Thread(target=self.serve_forever, args=(3600,), daemon=True).start()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._places.acquire(blocking=False)

    def finish_request(self, request: Any, client_address: Any) -> None:
        """Does the TLS handshake on the request's own thread, so that a stalled one holds up nobody else."""
        try:
            request.settimeout(READER_TIMEOUT_S)
            with contextlib.suppress(OSError), self._tls.wrap_socket(request, True) if self._tls else request as line:
                super().finish_request(line, client_address)
        finally:
            self._places.release()


class _Handler(MetricsHandler):
    server: MetricsServer

    def do_GET(self) -> None:
        server = self.server
        (path, _, query) = self.path.partition("?")
        if probe := server.probes.get(path):
            self._reply(HTTPStatus.OK if probe() else HTTPStatus.SERVICE_UNAVAILABLE)
        elif not self._is_admitted():
            self._reply(HTTPStatus.UNAUTHORIZED, more={"WWW-Authenticate": 'Basic realm="Oarlock"'})
        elif not (route := server.routes.get(path)):
            self.registry = server.metrics
            super().do_GET()
        elif server.is_private and not self._names_this_machine():
            self._reply(HTTPStatus.FORBIDDEN, body=b"Open this page as localhost.")
        else:
            try:
                self._reply(HTTPStatus.OK, *route(dict(parse_qsl(query))))
            except OarlockError as error:
                status = HTTPStatus.BAD_REQUEST if isinstance(error, InputError) else HTTPStatus.SERVICE_UNAVAILABLE
                self._reply(status, body=str(error).encode(errors="replace"))

    def _is_admitted(self) -> bool:
        """Whether the request has a valid token, or needs none. A browser sends it as the Basic auth password."""
        offered = self.headers.get("Authorization", "")
        try:
            if self.server.credentials:
                if offered.startswith("Basic "):
                    offered = base64.b64decode(offered.removeprefix("Basic ")).decode().partition(":")[2]
                self.server.credentials.admit(offered, Level.read)
        except (DeniedError, ValueError):
            return False
        return True

    def _names_this_machine(self) -> bool:
        """Whether the Host header is a loopback name or address.

        Without this check, any web site could read the pages by pointing its own name at loopback (DNS rebinding).
        """
        with contextlib.suppress(ValueError):
            name = urlsplit(f"//{self.headers.get('Host', '')}").hostname or ""
            return name == "localhost" or ipaddress.ip_address(name).is_loopback
        return False

    def _reply(
        self, status: HTTPStatus, kind: str = _TEXT, body: bytes = b"", more: Mapping[str, str] | None = None
    ) -> None:
        self.send_response(status)
        for name, value in {"Content-Type": kind, "Content-Length": str(len(body)), **_HEADERS, **(more or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)
