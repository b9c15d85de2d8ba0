"""gRPC servers and channels with Oarlock's options, and errors that cross them."""

import asyncio
import functools
import logging
import sys
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from oarlock_common.errors import (
    DamagedError,
    InputError,
    OarlockError,
    RefusedError,
    SupersededError,
    UnavailableError,
    describe,
)

log = logging.getLogger(__name__)
T = TypeVar("T")

MAX_MESSAGE_BYTES = 64 << 20
# An error's text travels as metadata, percent-encoded, and gRPC may drop more than 8 KB of that.
_MAX_ERROR_BYTES = 2000

CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
]
# With SO_REUSEPORT, a second server would bind a busy port without an error and take some of its calls.
# Past the limits on pending requests, gRPC cancels calls at random; a step can start thousands at once.
_SERVER_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.so_reuseport", 0),
    ("grpc.server.max_pending_requests", 100_000),
    ("grpc.server.max_pending_requests_hard_limit", 100_000),
    ("grpc.server_max_unrequested_time_in_server", 3600),
]

_CODES: dict[type[OarlockError], grpc.StatusCode] = {
    InputError: grpc.StatusCode.INVALID_ARGUMENT,
    DamagedError: grpc.StatusCode.DATA_LOSS,
    RefusedError: grpc.StatusCode.FAILED_PRECONDITION,
    SupersededError: grpc.StatusCode.ABORTED,
    UnavailableError: grpc.StatusCode.UNAVAILABLE,
}
_ERRORS = {code: kind for kind, code in _CODES.items()}


def channel(address: str) -> grpc.aio.Channel:
    return grpc.aio.insecure_channel(address, options=CHANNEL_OPTIONS)


async def start_server(service: str, servicer: object, address: str) -> tuple[grpc.aio.Server, int]:
    """Serves `servicer` as, say, "Learner", with health and reflection. Returns the server and its port."""
    server = grpc.aio.server(options=_SERVER_OPTIONS)
    stubs = sys.modules[f"oarlock_protos.v1.{service.lower()}_pb2_grpc"]
    getattr(stubs, f"add_{service}Servicer_to_server")(servicer, server)
    checks = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    await checks.set(f"oarlock.v1.{service}", health_pb2.HealthCheckResponse.SERVING)
    reflection.enable_server_reflection([f"oarlock.v1.{service}", health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    try:
        port = server.add_insecure_port(address)
    except RuntimeError:
        raise InputError(f"Cannot listen on {address}: it is in use, or not this machine's. Choose another.") from None
    await server.start()
    return server, port


def handler(method: Callable[[Any, Any], Awaitable[T]]) -> Callable[[Any, Any, Any], Coroutine[Any, Any, T]]:
    """Makes `method(self, request)` a gRPC handler whose exceptions reach the caller as Oarlock's errors."""

    @functools.wraps(method)
    async def handle(self: Any, request: Any, context: Any) -> T:
        try:
            return await method(self, request)
        except Exception as error:
            if not isinstance(error, OarlockError):
                log.exception("%s failed", method.__name__)
            text = describe(error).encode(errors="replace")[:_MAX_ERROR_BYTES].decode(errors="ignore")
            await context.abort(_CODES.get(type(error), grpc.StatusCode.INTERNAL), text)  # type: ignore[arg-type]
            raise

    return handle


async def call(pending: Awaitable[T], peer: str = "") -> T:
    """Awaits a gRPC call. A failure is raised as the error that the handler raised, under the name `peer`."""
    try:
        return await pending
    except grpc.aio.AioRpcError as error:
        prefix = f"{peer}: " if peer else ""
        if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
            raise UnavailableError(f"{prefix}no answer within the deadline (see the `timeouts` settings).") from None
        raise _ERRORS.get(error.code(), OarlockError)(f"{prefix}{error.details()}") from None
    except asyncio.CancelledError:
        task = asyncio.current_task()
        if task and task.cancelling():
            raise
        # gRPC also raises this when the channel closes under a call.
        raise UnavailableError(f"{peer or 'The engine'} was disconnected during the call.") from None
