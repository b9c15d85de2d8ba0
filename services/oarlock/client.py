"""Talks to a running orchestrator."""

from typing import Any

import grpc

from oarlock_common.cluster import orchestrator_address
from oarlock_common.errors import UnavailableError
from oarlock_common.rpc import CHANNEL_OPTIONS
from oarlock_protos.v1.orchestrator_pb2 import StatusRequest
from oarlock_protos.v1.orchestrator_pb2_grpc import OrchestratorStub

JOB_FIELDS = ("id", "state", "step", "waiting_for")
SERVICE_FIELDS = ("role", "id", "job", "host", "pid", "state", "version", "address", "metrics_url")


def status(cluster: str, timeout_s: float = 20) -> dict[str, list[dict[str, Any]]]:
    """The jobs and services of `cluster`, an address or a run folder. A field with no value is None."""
    address = orchestrator_address(cluster)
    try:
        with grpc.insecure_channel(address, options=CHANNEL_OPTIONS) as channel:
            reply = OrchestratorStub(channel).Status(StatusRequest(), timeout=timeout_s)
    except grpc.RpcError:
        raise UnavailableError(f"No orchestrator answers at {address}. Is the job still running?") from None
    return {
        "jobs": [_as_dict(job, JOB_FIELDS) for job in reply.jobs],
        "services": [_as_dict(service, SERVICE_FIELDS) for service in reply.services],
    }


def _as_dict(message: Any, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: None if (value := getattr(message, name)) == "" else value for name in names}
