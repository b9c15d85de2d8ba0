"""Starts a private reward service, so that a reward is tested just as a job would run it."""

import contextlib
import os
import sys
from collections.abc import AsyncIterator
from typing import Any

from oarlock.launch.roles import worker_command
from oarlock_common.errors import OarlockError
from oarlock_common.process.children import Child
from oarlock_common.serving import rpc, trust
from oarlock_common.serving.network import free_port
from oarlock_common.serving.service import ServiceOptions
from oarlock_common.tasks import first_of
from oarlock_protos.v1.reward_pb2_grpc import RewardStub

_START_S = 120


@contextlib.asynccontextmanager
async def reward_service() -> AsyncIterator[Any]:
    """Runs a reward service in a child process, and yields its gRPC stub. What scorers print goes to stderr."""
    os.environ.pop(trust.VARIABLE, None)
    port = free_port()
    command = worker_command("reward", ServiceOptions(port=port, quiet=True))
    child = await Child.start("The reward service", command, stdout=sys.stderr)
    try:
        async with rpc.channel(f"127.0.0.1:{port}") as channel:
            ready = rpc.call(channel.channel_ready(), child.name, _START_S)
            if exit_reason := await first_of(ready, child.exit_reason()):
                raise OarlockError(f"{exit_reason}.")
            yield RewardStub(channel)
    finally:
        await child.stop()
