"""Gets a version into host memory from the source that the orchestrator names, and passes it on to other replicas."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from pathlib import Path

from safetensors import SafetensorError

from oarlock_common.errors import OarlockError
from oarlock_common.weight_sync import weights
from oarlock_common.weight_sync.sending import send_buckets
from oarlock_protos.v1 import rollout_pb2 as pb
from oarlock_protos.v1.common_pb2 import Transfer, WeightsManifest
from oarlock_rollout.weight_sync import model_folder
from oarlock_rollout.weight_sync.receiver import WeightReceiver, in_shared_memory
from oarlock_rollout.weight_sync.staging import Staging

log = logging.getLogger(__name__)


class WeightSources:
    def __init__(self, receiver: WeightReceiver, model_dir: Path, stall_s: float) -> None:
        self._receiver = receiver
        self._model_dir = model_dir
        self._stall_s = stall_s
        self._staging = Staging()

    @property
    def kept_hash(self) -> str:
        return self._staging.kept_hash

    @contextlib.asynccontextmanager
    async def staged(self, request: pb.ReceiveWeightsRequest) -> AsyncIterator[str | None]:
        """Yields the path of a file with the version, whose hash is right, or None if its sources do not have it."""
        manifest = request.weights
        if request.from_own_copy and (path := self._staging.path_of(manifest)):
            yield path
        elif request.from_shared_memory:
            async with in_shared_memory(manifest) as path:
                if path:
                    self._staging.forget()
                yield path
        elif request.from_model_folder:
            yield await self._from_model_folder(manifest)
        elif request.from_own_copy:
            yield None
        else:
            transfer = request.transfer if request.HasField("transfer") else Transfer(id=request.transfer_id)
            yield await self._staging.stage(manifest, self._receiver.buckets(transfer, weights.size_of(manifest)))

    async def _from_model_folder(self, manifest: WeightsManifest) -> str | None:
        try:
            if files := await asyncio.to_thread(model_folder.files_of, self._model_dir, manifest.tensors):
                return await self._staging.stage(manifest, model_folder.buckets(files, manifest.tensors))
        except (OarlockError, OSError, SafetensorError) as error:
            log.info("The model's folder does not give the learner's starting weights, so they are sent. %s", error)
        return None

    async def relay(self, request: pb.RelayWeightsRequest) -> pb.RelayWeightsReply:
        staged = await self._staging.holding(request.version, 2 * self._stall_s)
        if not request.HasField("transfer"):
            await staged.whole()
            return pb.RelayWeightsReply(shared=staged.file.address)
        buckets = staged.relayed(request.transfer.kept_hash)
        return pb.RelayWeightsReply(sent_bytes=await send_buckets(buckets, request.transfer, 2 * self._stall_s))
