"""A rank's side of weight sync: it holds the current version, and sends it to the replicas that ask."""

import asyncio
import contextlib
from typing import cast

from oarlock_common.config.settings import JobSettings
from oarlock_common.errors import SupersededError
from oarlock_common.weight_sync import weights
from oarlock_learner.engines.interface import Engine, StreamingEngine, declares
from oarlock_learner.weight_sync.host_tensors import WeightStream
from oarlock_learner.weight_sync.patch_choice import PatchChoice
from oarlock_learner.weight_sync.sender import send
from oarlock_learner.weight_sync.snapshots import Snapshot, Snapshots
from oarlock_protos.v1.common_pb2 import NcclGroup, Transfer, WeightsManifest, WeightsVersion

# A weight transfer holds its snapshot in host memory. Beyond this many versions, the oldest transfers are canceled.
MAX_VERSIONS_IN_TRANSFER = 3


class Publisher:
    """All but `send` runs on the engine's thread, on every rank."""

    def __init__(self, engine: Engine, settings: JobSettings) -> None:
        self._engine = engine
        self._streaming = cast(StreamingEngine, engine) if declares(engine, "weight_stream") else None
        self._settings = settings
        self._snapshots = Snapshots()
        self._choice = PatchChoice()
        self._current: Snapshot | None = None
        self._transfers: dict[asyncio.Timeout, int] = {}  # The step whose weights each transfer sends.
        base = engine.quantised_base()
        self._base = Snapshots().take(0, WeightStream.of(base)) if base else None
        self.base_manifest = self._base.manifest if self._base else None
        self.manifest = WeightsManifest()

    def prepare(self, step: int, wants_patches: bool) -> WeightsManifest:
        """Makes the engine's weights the current version, and returns its manifest, which lacks the probe."""
        stream = self._streaming.weight_stream() if self._streaming else WeightStream.of(self._engine.snapshot())
        if self._streaming and self._settings.rollout.weight_transfer == "nccl":
            version = WeightsVersion(step=step, hash=weights.content_hash(*stream))
            self.manifest = WeightsManifest(version=version, tensors=stream.specs)
            return self.manifest
        self._current = None  # So that its memory is reused, unless a transfer has it.
        with_patches = wants_patches and not self._settings.lora and self._choice.favors_patches(step)
        snapshot = self._snapshots.take(step, stream, with_patches)
        if snapshot.patches:
            self._choice.note_patches(step, snapshot.patch_seconds, snapshot.saved_bytes)
        snapshot.manifest.base_hash = self._base.manifest.version.hash if self._base else ""
        self._current = snapshot
        self.manifest = snapshot.manifest
        return self.manifest

    def broadcast(self, group: NcclGroup) -> int:
        """Sends the current version over NCCL, and returns its size."""
        if self._streaming:
            self._streaming.broadcast_weights(group)
        elif self._current and (tensors := self._current.tensors):
            self._engine.broadcast(tensors, group)
        return weights.size_of(self.manifest)

    async def send(self, version: WeightsVersion, transfer: Transfer) -> int:
        """Sends a version over the weight channel, and returns the number of bytes sent."""
        if held := next(
            (each for each in (self._current, self._base) if each and each.manifest.version == version), None
        ):
            with contextlib.suppress(TimeoutError):
                return await self._send(held, transfer)
        raise SupersededError(f"The weights of step {version.step} are no longer held.")

    async def _send(self, held: Snapshot, transfer: Transfer) -> int:
        async with asyncio.timeout(None) as ours:
            if held is not self._base:
                self._transfers[ours] = held.manifest.version.step
            newest = sorted(set(self._transfers.values()))[-MAX_VERSIONS_IN_TRANSFER:]
            for other, step in self._transfers.items():
                if step not in newest and not other.expired():
                    other.reschedule(0)
            stall_s = 2 * self._settings.timeouts.stall_s  # The replica times out first, so a stall is blamed on it.
            try:
                return await send(held, transfer, stall_s, self._choice)
            finally:
                self._transfers.pop(ours, None)
