"""What every service does: serve gRPC and /metrics, keep a lease, and end cleanly."""

import asyncio
import contextlib
import ipaddress
import logging
import os
import socket
import sys
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any, NoReturn

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from pydantic import BaseModel

from oarlock_common import rpc
from oarlock_common.cluster import orchestrator_address
from oarlock_common.errors import InputError, OarlockError, RefusedError
from oarlock_common.tasks import first_of, stop_signal
from oarlock_protos.v1.common_pb2 import UnloadReply, UnloadRequest
from oarlock_protos.v1.orchestrator_pb2 import RegisterRequest, ServiceInfo
from oarlock_protos.v1.orchestrator_pb2_grpc import OrchestratorStub

log = logging.getLogger(__name__)

RENEW_LEASE_S = 1.0
LOG_FORMAT = "%(asctime)s %(levelname)s %(message)s"
# prometheus-client's own buckets end at 10 seconds.
SECONDS_BUCKETS = (0.01, 0.05, 0.25, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800)


class ServiceOptions(BaseModel, extra="forbid", frozen=True):
    """The flags of `oarlock service`. A role's process gets them as JSON, in its first argument."""

    id: str = ""
    cluster: str = ""
    host: str = "127.0.0.1"
    port: int = 0
    metrics_port: int = 0
    insecure: bool = False


class Service:
    """The base of the four servicers."""

    name: str  # As in the .proto file.

    def __init__(self, options: ServiceOptions) -> None:
        self.options = options
        role, host, pid = self.name.lower(), socket.gethostname(), os.getpid()
        self.info = ServiceInfo(role=role, id=options.id or f"{role}-{host}-{pid}", host=host, pid=pid, state="idle")
        self.metrics = CollectorRegistry()
        ProcessCollector(namespace="oarlock", registry=self.metrics)

    @contextlib.asynccontextmanager
    async def listening(self) -> AsyncIterator[None]:
        options = self.options
        host = bind_address(options)
        try:
            web, _ = start_http_server(options.metrics_port, host, self.metrics)
        except OSError as error:
            raise InputError(f"Cannot serve metrics on {host}:{options.metrics_port}: {error.strerror}.") from None
        server, port = await rpc.start_server(self.name, self, f"{host}:{options.port}")
        self.info.address = f"{public_name(host)}:{port}"
        self.info.metrics_url = f"http://{public_name(host)}:{web.server_port}/metrics"
        try:
            yield
        finally:
            await server.stop(None)


class WorkerService(Service):
    """A service that works for the orchestrator, on one job at a time."""

    def __init__(self, options: ServiceOptions) -> None:
        super().__init__(options)
        self._changing_job = asyncio.Lock()

    async def release(self) -> None:
        """Ends the processes that were started for the job."""
        raise NotImplementedError

    def require_job(self, job_id: str) -> None:
        if self.info.job != job_id or self.info.state != "ready":
            raise RefusedError(f"Job {job_id!r} is not running here: the service is {self.info.state}.")

    @contextlib.asynccontextmanager
    async def loading(self, job_id: str) -> AsyncIterator[None]:
        async with self._changing_job:
            await self._unload()
            self.info.job, self.info.state = job_id, "loading"
            try:
                yield
            except BaseException:
                await self._unload()
                raise
            self.info.state = "ready"

    @rpc.handler
    async def Unload(self, request: UnloadRequest) -> UnloadReply:
        async with self._changing_job:
            if self.info.job == request.job_id:
                await self._unload()
        return UnloadReply()

    async def _unload(self) -> None:
        self.info.job, self.info.state, self.info.version = "", "idle", ""
        await self.release()

    async def serve(self) -> int:
        stopped = stop_signal()
        try:
            async with self.listening():
                log.info("%s serves on %s, metrics at %s", self.info.id, self.info.address, self.info.metrics_url)
                await first_of(stopped, self._keep_lease())
        finally:
            await self.release()
        return 0

    async def _keep_lease(self) -> NoReturn:
        cluster = self.options.cluster
        while True:
            try:
                # Looked up after each failure, since a run folder's next orchestrator has another port.
                async with rpc.channel(orchestrator_address(cluster)) as channel:
                    while True:
                        register = OrchestratorStub(channel).Register(RegisterRequest(service=self.info), timeout=30)
                        await rpc.call(register)
                        self._say_once(f"Registered with the orchestrator at {cluster}")
                        await asyncio.sleep(RENEW_LEASE_S)
            except RefusedError as error:
                self._say_once(str(error))
            except OarlockError:
                self._say_once(f"Waiting for an orchestrator at {cluster}")
            await asyncio.sleep(RENEW_LEASE_S)

    _last_said = ""

    def _say_once(self, message: str) -> None:
        if message != self._last_said:
            log.info("%s", message)
        self._last_said = message


def bind_address(options: ServiceOptions) -> str:
    """The IPv4 address to listen on."""
    try:
        address = socket.gethostbyname(options.host)
    except OSError:
        raise InputError(f"--host {options.host} is not an IPv4 address, or a name for one.") from None
    if not ipaddress.ip_address(address).is_loopback and not options.insecure:
        raise InputError(
            f"Refusing to listen on {options.host}: calls are not authenticated, and whoever reaches a service can "
            "run code as you. Use a loopback address, or pass --insecure on a network that you trust."
        )
    return address


def public_name(address: str) -> str:
    """What others should call a service that listens on `address`."""
    return socket.gethostname() if address == "0.0.0.0" else address


class PlainHandler(logging.Handler):
    """For a person at a terminal. It writes to whatever stderr now is, so that lines land above a progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        if not getattr(record, "shown_by_bar", False):
            prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
            with contextlib.suppress(OSError):
                print(prefix + logging.Formatter().format(record), file=sys.stderr, flush=True)


def run_process(main: Callable[[], Coroutine[Any, Any, int]], handler: logging.Handler | None = None) -> NoReturn:
    """Runs a process's main coroutine and exits with its status, or with that of its error."""
    logging.basicConfig(format=LOG_FORMAT, handlers=[handler or logging.StreamHandler()])
    for package in ("__main__", "oarlock", "oarlock_common", "oarlock_learner", "oarlock_reward", "oarlock_rollout"):
        logging.getLogger(package).setLevel(logging.INFO)
    try:
        status = asyncio.new_event_loop().run_until_complete(main())
    except OarlockError as error:
        log.error("%s", error)
        status = error.exit_status
    except Exception:
        log.exception("Unexpected failure")
        status = 1
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    # A normal exit would wait for threads that may be deep in a download or a collective.
    os._exit(status)
