"""Where 32 replicas get their weights from, in virtual time. Each sends at the pace at which it receives."""

import asyncio
import time
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import pytest

from oarlock.orchestrator.workers.relays import RelayTree
from oarlock.orchestrator.workers.weight_sync import WeightSyncer
from oarlock_common.errors import UnavailableError
from oarlock_protos.v1 import rollout_pb2 as pb
from oarlock_protos.v1.common_pb2 import WeightsManifest
from tests.support import virtual_time
from tests.support.settings import make_settings
from tests.support.simulated import SimulatedRemote

WHOLE, PATCH = 100, 5  # In buckets, of which one takes a second.


class Sender:
    """The learner, and the base of a replica."""

    def __init__(self, links):
        self.links, self.sent, self.keepers, self.job_id = links, 0, set(), "job"
        self.step, self.buckets, self.base, self.bucket_s = 0, WHOLE, "", 1

    async def send(self, step, transfer):
        while self.step != step:
            await asyncio.sleep(0.1)
        link = self.links.setdefault(transfer.id, asyncio.Queue())
        count = PATCH if transfer.kept_hash and transfer.kept_hash == self.base else WHOLE
        for number in range(1, count + 1):
            while self.buckets < number * WHOLE // count:
                await asyncio.sleep(0.5)
            await asyncio.sleep(self.bucket_s)
            self.sent += 1
            link.put_nowait(number * WHOLE // count)
        return count

    async def publish(self, version, transfer):
        return SimpleNamespace(sent_bytes=await self.send(version.step, transfer))


class Replica(Sender):
    def __init__(self, links, name, host):
        super().__init__(links)
        self.step, self.buckets, self.kept, self.held = -1, 0, "", None
        self.remote = SimulatedRemote(name, self)
        self.remote.info.host = host

    async def ReceiveWeights(self, request):
        version = request.weights.version
        if request.HasField("transfer"):
            link = self.links.setdefault(request.transfer.id, asyncio.Queue())
            self.buckets = await link.get()
            self.step, self.base, self.kept = version.step, self.kept, ""
            while self.buckets < WHOLE:
                self.buckets = await link.get()
            self.kept = version.hash
        elif request.weights.shared.name != self.remote.info.host and self.kept != version.hash:
            return pb.ReceiveWeightsReply(out_of_reach=True, kept_hash=self.kept)
        self.held = version.step
        return pb.ReceiveWeightsReply(kept_hash=self.kept)

    async def RelayWeights(self, request):
        if request.HasField("transfer"):
            return pb.RelayWeightsReply(sent_bytes=await self.send(request.version.step, request.transfer))
        while self.kept != request.version.hash:
            await asyncio.sleep(0.5)
        return pb.RelayWeightsReply(shared={"name": self.remote.info.host})


class Cluster:
    def __init__(self, replicas, machines):
        links, checks = {}, mock.Mock(limit_for=lambda *_: 0, record_pass=mock.AsyncMock())
        self.learner = Sender(links)
        self.replicas = [Replica(links, f"rollout-{n}", f"machine-{n % machines}") for n in range(replicas)]
        loaded = pb.LoadRolloutReply(protocol=1)
        self._syncers = [WeightSyncer(self.learner, r.remote, loaded, make_settings(), checks) for r in self.replicas]

    async def sync(self, step, backwards=False):
        """Returns the buckets that left the learner, those that replicas got, and when each replica was done."""
        weights = WeightsManifest(version={"step": step, "hash": str(step)}, probe_token_ids=[1], protocol=1)
        weights.patched_from = str(step - 1)
        self.learner.step, self.learner.base, self.learner.sent = step, str(step - 1), 0
        tree, started, done_s, got = RelayTree(), time.monotonic(), {}, Counter()

        async def one(replica, syncer):
            got[replica] = await syncer.sync(weights, tree)
            assert replica.held == step
            done_s[replica.remote.name] = time.monotonic() - started

        pairs = list(zip(self.replicas, self._syncers, strict=True))[:: -1 if backwards else 1]
        for error in await asyncio.gather(*(one(*pair) for pair in pairs), return_exceptions=True):
            assert error is None or "killed" in str(getattr(error, "cause", error))
        return self.learner.sent, got.total(), done_s


@pytest.mark.parametrize("machines", [32, 4])
def test_the_learner_sends_twice_and_each_machine_receives_once(machines):
    async def main():
        cluster = Cluster(32, machines)
        for step, size in enumerate([WHOLE, PATCH, PATCH], 1):
            sent, got, done_s = await cluster.sync(step, backwards=step == 3)
            assert (sent, got, len(done_s)) == (2 * size, machines * size, 32) and max(done_s.values()) < size + 10
        assert len(cluster.learner.keepers) == machines

    virtual_time.run(main())


@pytest.mark.parametrize("machines", [32, 4])
@pytest.mark.parametrize("fault", ["killed", "slow"])
def test_a_relay_that_dies_or_crawls_costs_the_others_little(fault, machines):
    async def main():
        cluster = Cluster(32, machines)
        relay = cluster.replicas[0]
        if fault == "slow":
            relay.bucket_s = 30
        else:
            asyncio.get_running_loop().call_later(50, relay.remote.lose, UnavailableError("It was killed."))
        sent, _, done_s = await cluster.sync(1)
        assert len(done_s) == 32 - (fault == "killed")
        assert sent <= 4 * WHOLE and max(done_s.values()) < (5 if fault == "slow" else 2) * WHOLE

    virtual_time.run(main())


def test_replicas_that_have_skipped_different_versions_still_relay_to_each_other():
    async def main():
        cluster = Cluster(32, 32)
        for number, replica in enumerate(cluster.replicas):
            replica.kept = f"old {number}"
        assert (await cluster.sync(50))[0] == 2 * WHOLE

    virtual_time.run(main())
