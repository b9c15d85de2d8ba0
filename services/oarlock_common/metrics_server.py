"""Serves /metrics: over TLS and only to holders of a token, where the service has credentials."""

import contextlib
import threading
from http import HTTPStatus
from http.server import ThreadingHTTPServer
from typing import Any

from prometheus_client import CollectorRegistry, MetricsHandler

from oarlock_common.errors import DeniedError, InputError
from oarlock_common.trust import Credentials, Level

MAX_READERS = 32
READER_TIMEOUT_S = 10


class MetricsServer(ThreadingHTTPServer):
    def __init__(self, host: str, port: int, metrics: CollectorRegistry, credentials: Credentials | None) -> None:
        self.metrics, self.credentials = metrics, credentials
        self._tls = credentials.server_context() if credentials else None
        self._places = threading.Semaphore(MAX_READERS)
        try:
            super().__init__((host, port), _Handler)
        except OSError as error:
            raise InputError(f"Cannot serve metrics on {host}:{port}: {error.strerror}.") from None
        threading.Thread(target=self.serve_forever, args=(3600,), daemon=True).start()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._places.acquire(blocking=False)

    def finish_request(self, request: Any, client_address: Any) -> None:
        """On the reader's own thread, so that a stalled handshake holds up nobody else."""
        try:
            request.settimeout(READER_TIMEOUT_S)
            with contextlib.suppress(OSError), self._tls.wrap_socket(request, True) if self._tls else request as line:
                super().finish_request(line, client_address)
        finally:
            self._places.release()


class _Handler(MetricsHandler):
    server: MetricsServer

    def do_GET(self) -> None:
        try:
            if self.server.credentials:
                self.server.credentials.admit(self.headers.get("Authorization", ""), Level.read)
        except DeniedError:
            self.send_error(HTTPStatus.UNAUTHORIZED)
            return
        self.registry = self.server.metrics
        super().do_GET()
