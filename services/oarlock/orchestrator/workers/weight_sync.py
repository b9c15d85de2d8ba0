"""Weight sync to one replica: over NCCL if chosen, and else from the cheapest source that has the version."""

import asyncio
import contextlib
import logging
import os
import uuid
from collections.abc import Iterator
from typing import Any, NoReturn

from oarlock.orchestrator.workers.learner import Learner
from oarlock.orchestrator.workers.relays import Holder, RelayTree
from oarlock.orchestrator.workers.remote import Remote
from oarlock.orchestrator.workers.verification import Verifications
from oarlock_common.config.settings import JobSettings
from oarlock_common.errors import OarlockError, VerificationError
from oarlock_common.tasks import all_of, first_of
from oarlock_protos.v1.common_pb2 import NcclGroup, Transfer, WeightsManifest
from oarlock_protos.v1.rollout_pb2 import LoadRolloutReply, ReceiveWeightsRequest, RelayWeightsRequest, Verification

log = logging.getLogger(__name__)

_RELAYS_TRIED = 2  # Then the learner sends it, and any failure is the replica's own.
_NEIGHBORS_TRIED = 2  # Containers may share a host's name, but not its memory.
_NEIGHBORS_AGAIN_STEPS = 20
_NEIGHBOR_WAIT_S = 2.0
_KEY_BYTES = 32


class _SourceFailed(Exception):
    """Another replica did not deliver the version. That is held against neither replica."""


class WeightSyncer:
    """Syncs weights to one replica, for as long as its engine lasts."""

    def __init__(
        self,
        learner: Learner,
        replica: Remote,
        loaded: LoadRolloutReply,
        settings: JobSettings,
        verifications: Verifications,
    ) -> None:
        self._learner = learner
        self._replica = replica
        self._loaded = loaded
        self._settings = settings
        self._verifications = verifications
        self._group: NcclGroup | None = None
        self._holder: Holder | None = None
        self._neighbors_missed = 0

    async def sync(self, weights: WeightsManifest, tree: RelayTree) -> int:
        """Syncs `weights` to the replica, and returns the number of bytes sent. `tree` is that of this version."""
        rollout = self._settings.rollout
        if rollout.weight_transfer == "nccl":
            async with self._learner.between_steps(weights.version):
                return await self._over_nccl(weights)
        if self._holder:
            self._holder.has_moved_on = True
        if not (weights.protocol and self._loaded.protocol):
            return await self._as_first_released(weights)
        avoided: list[Holder] = []
        while True:
            at_hand = await self._receive(weights, from_own_copy=True, from_shared_memory=rollout.shared_memory)
            if not at_hand.out_of_reach:
                return 0
            try:
                if await self._from_neighbor(weights, tree, at_hand.kept_hash, avoided):
                    return 0
                base_hash = at_hand.kept_hash if at_hand.kept_hash == weights.patched_from else ""
                return await self._as_holder(weights, tree, tree.join(self._replica, base_hash), avoided)
            except _SourceFailed as failure:
                source, cause = failure.args
                message = "%s gets step %d from another source than %s. %s"
                log.info(message, self._replica.name, weights.version.step, source.remote.name, cause)
                avoided.append(source)

    async def _from_neighbor(
        self, weights: WeightsManifest, tree: RelayTree, kept_hash: str, avoided: list[Holder]
    ) -> bool:
        """Has the replica map the copy of another on its machine, and returns whether it could."""
        replica = self._replica
        is_futile = self._neighbors_missed >= _NEIGHBORS_TRIED and weights.version.step % _NEIGHBORS_AGAIN_STEPS
        if is_futile or not self._settings.rollout.shared_memory:
            return False
        if not kept_hash and any(other.info.host == replica.info.host for other in self._learner.keepers):
            # That one should go first, since it can take patches.
            await first_of(tree.until_neighbor_of(replica), asyncio.sleep(_NEIGHBOR_WAIT_S))
        if not (neighbor := tree.neighbor_of(replica, avoided)):
            return False
        # A second neighbor is waited for. The machine's link may be what is slow, and each copy takes much memory.
        overdue = [] if avoided else [_overdue(tree, neighbor)]
        with _blamed_on(neighbor):
            found = await first_of(self._relay(neighbor, weights), _failure_of(neighbor), *overdue)
        there = WeightsManifest()
        there.CopyFrom(weights)
        there.shared.CopyFrom(found.shared)
        reply = await self._receive(there, from_shared_memory=True)
        self._neighbors_missed = self._neighbors_missed + 1 if reply.out_of_reach else 0
        return not reply.out_of_reach

    async def _as_holder(self, weights: WeightsManifest, tree: RelayTree, holder: Holder, avoided: list[Holder]) -> int:
        """Gets the replica a copy of its own, which others can then get from it."""
        self._holder = holder
        try:
            sent_bytes = 0
            is_start = not (weights.version.step or weights.adapter_config_json) and weights.probe_token_ids
            if not is_start or (await self._receive(weights, from_model_folder=True)).out_of_reach:
                tree.connect(holder, avoided, may_relay=len(avoided) < _RELAYS_TRIED)
                sent_bytes = await self._over_channel(weights, tree, holder)
            tree.finish(holder)
            return sent_bytes
        finally:
            if not holder.is_done:
                holder.failed.set()

    async def _over_channel(self, weights: WeightsManifest, tree: RelayTree, holder: Holder) -> int:
        loaded = self._loaded
        transfer = Transfer(
            id=uuid.uuid4().hex,
            endpoint=loaded.keyed_endpoint or loaded.weights_endpoint,
            protocol=min(weights.protocol, loaded.protocol),
            kept_hash=holder.kept_hash,
            key=os.urandom(_KEY_BYTES) if loaded.keyed_endpoint else b"",
        )
        receiving = self._receive(weights, transfer=transfer)
        if not (source := holder.source):
            return (await all_of([self._learner.publish(weights.version, transfer=transfer), receiving]))[0].sent_bytes
        with _blamed_on(source):
            sending = first_of(self._relay(source, weights, transfer), _overdue(tree, holder))
            return (await first_of(all_of([sending, receiving]), _failure_of(source)))[0].sent_bytes

    async def _relay(self, source: Holder, weights: WeightsManifest, transfer: Transfer | None = None) -> Any:
        request = RelayWeightsRequest(job_id=self._learner.job_id, version=weights.version, transfer=transfer)
        return await source.remote.call("RelayWeights", request, self._settings.timeouts.push_s)

    async def _as_first_released(self, weights: WeightsManifest) -> int:
        """Syncs by shared memory or with whole weights, for a learner or a replica that knows no other way."""
        if (
            self._settings.rollout.shared_memory
            and not (await self._receive(weights, from_shared_memory=True)).out_of_reach
        ):
            return 0
        transfer_id = uuid.uuid4().hex
        sending = self._learner.publish(
            weights.version, endpoint=self._loaded.weights_endpoint, transfer_id=transfer_id
        )
        return (await all_of([sending, self._receive(weights, transfer_id=transfer_id)]))[0].sent_bytes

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
        (self._learner.keepers.add if reply.kept_hash else self._learner.keepers.discard)(self._replica)
        if weights.probe_token_ids and not reply.out_of_reach:
            # A replica of an earlier release reports only its gap, and keeps to a limit of its own.
            probed = Verification(version=weights.version, gap=reply.probe_gap, limit=limit)
            await self._verifications.record_pass(
                name, reply.verification if reply.HasField("verification") else probed
            )
        return reply


async def _failure_of(source: Holder) -> NoReturn:
    await first_of(source.failed.wait(), source.remote.lost.wait())
    raise OarlockError("Its own weight sync has failed, or it is lost.")


async def _overdue(tree: RelayTree, holder: Holder) -> NoReturn:
    await tree.until_overdue(holder)
    if holder.source and holder.source.is_done:  # Otherwise the cause may lie further up.
        holder.source.is_slow_to_send = True
    raise OarlockError("It is slow.")


@contextlib.contextmanager
def _blamed_on(source: Holder) -> Iterator[None]:
    try:
        yield
    except VerificationError:
        raise
    except OarlockError as error:
        raise _SourceFailed(source, error) from None
