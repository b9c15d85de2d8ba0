"""Weight sync from the learner to a replica: over NCCL if chosen, else by shared memory or the weight channel."""

import uuid
from typing import Any

from oarlock.orchestrator.workers.learner import Learner
from oarlock.orchestrator.workers.remote import Remote
from oarlock.orchestrator.workers.verification import Verifications
from oarlock_common.config.settings import JobSettings
from oarlock_common.errors import OarlockError, VerificationError
from oarlock_common.tasks import all_of
from oarlock_protos.v1.common_pb2 import NcclGroup, WeightsManifest
from oarlock_protos.v1.rollout_pb2 import ReceiveWeightsRequest, Verification


class WeightSyncer:
    """Syncs weights to one replica, for as long as its engine lasts."""

    def __init__(
        self, learner: Learner, replica: Remote, endpoint: str, settings: JobSettings, verifications: Verifications
    ) -> None:
        self._learner = learner
        self._replica = replica
        self._endpoint = endpoint
        self._settings = settings
        self._verifications = verifications
        self._kept_hash = ""  # Hash of the weights to which the replica can apply patches.
        self._group: NcclGroup | None = None

    async def sync(self, weights: WeightsManifest) -> int:
        """Syncs `weights` to the replica, and returns the number of bytes sent."""
        rollout = self._settings.rollout
        if rollout.weight_transfer == "nccl":
            async with self._learner.between_steps(weights.version):
                return await self._over_nccl(weights)
        if rollout.shared_memory and not (await self._receive(weights, from_shared_memory=True)).out_of_reach:
            return 0
        transfer_id = uuid.uuid4().hex
        kept_hash = self._kept_hash
        self._kept_hash = ""
        sending = self._learner.publish(
            weights.version, endpoint=self._endpoint, transfer_id=transfer_id, kept_hash=kept_hash
        )
        sent, received = await all_of([sending, self._receive(weights, transfer_id=transfer_id)])
        self._kept_hash = received.kept_hash
        return sent.sent_bytes

    async def _over_nccl(self, weights: WeightsManifest) -> int:
        if not self._group or self._group.incarnation != self._learner.incarnation:
            self._group = await self._learner.open_nccl(self._replica.name)
        sending = self._learner.publish(weights.version, nccl=self._group)
        try:
            sent, _ = await all_of([sending, self._receive(weights, nccl=self._group)])
        except VerificationError:
            raise
        except Exception as error:  # The engine may be stuck in a collective, from which only a restart frees it.
            self._replica.lose(OarlockError(f"Its NCCL transfer broke off. {getattr(error, 'cause', error)}"))
            raise
        return sent.sent_bytes

    async def _receive(self, weights: WeightsManifest, **source: Any) -> Any:
        name = self._replica.name
        limit = self._verifications.limit_for(name, weights.version.step)
        request = ReceiveWeightsRequest(job_id=self._learner.job_id, weights=weights, probe_limit=limit, **source)
        reply = await self._replica.call("ReceiveWeights", request, self._settings.timeouts.push_s)
        if weights.probe_token_ids and not reply.out_of_reach:
            # A replica of an earlier release reports only its gap, and keeps to a limit of its own.
            probed = Verification(version=weights.version, gap=reply.probe_gap, limit=limit)
            await self._verifications.record_pass(
                name, reply.verification if reply.HasField("verification") else probed
            )
        return reply
