"""A learner's snapshots and replicas' staging, joined by the real weight channel in one process."""

import asyncio
import os
import uuid
from pathlib import Path

from oarlock_common.weight_sync.weights import PROTOCOL
from oarlock_learner.weight_sync.sender import send
from oarlock_protos.v1.common_pb2 import Transfer
from oarlock_protos.v1.rollout_pb2 import ReceiveWeightsRequest, RelayWeightsRequest
from oarlock_rollout.weight_sync.receiver import WeightReceiver
from oarlock_rollout.weight_sync.sources import WeightSources


class Staging:
    """One replica, without its engine."""

    def __init__(self, model_dir=Path("/none"), stall_s=60):
        self.receiver = WeightReceiver("127.0.0.1", stall_s)
        self.sources = WeightSources(self.receiver, model_dir, stall_s)

    def transfer(self, **changes):
        keyed = self.receiver.keyed_endpoint
        usual = {"endpoint": keyed or self.receiver.endpoint, "key": os.urandom(32) if keyed else b""}
        usual |= {"id": uuid.uuid4().hex, "protocol": PROTOCOL, "kept_hash": self.sources.kept_hash}
        return Transfer(**usual | changes)

    async def staged(self, manifest, **source):
        """The bytes, or None."""
        async with self.sources.staged(ReceiveWeightsRequest(weights=manifest, **source)) as path:
            return path and Path(path).read_bytes()

    async def take(self, snapshot, relay=None, choice=None, **changes):
        """Gets a version from the learner or a relay, checks it, and returns the bytes sent."""
        transfer = self.transfer(**changes)

        async def sending():
            if not relay:
                return await send(snapshot, transfer, 60, choice)
            request = RelayWeightsRequest(version=snapshot.manifest.version, transfer=transfer)
            return (await relay.sources.relay(request)).sent_bytes

        sent, data = await asyncio.gather(sending(), self.staged(snapshot.manifest, transfer=transfer))
        assert data == bytes(snapshot.data)
        return sent
