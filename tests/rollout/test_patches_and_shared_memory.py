"""Patches and shared memory, from the learner's snapshots to what a replica stages (G6)."""

import asyncio
import os
from pathlib import Path

import numpy as np
import pytest

from oarlock_common.errors import OarlockError
from oarlock_common.weight_sync.weights import BUCKET_BYTES
from oarlock_learner.weight_sync.sender import HostTensor, Patches, send
from oarlock_learner.weight_sync.snapshots import Snapshots
from oarlock_protos.v1.common_pb2 import TensorSpec
from oarlock_rollout.receiver import WeightReceiver, in_learners_memory

SMALL = 1000


def version(number, words=SMALL):
    """A tensor in which little changes from one version to the next, and one in which everything does."""
    slow = np.arange(words).astype(np.uint16)
    slow[:: words // 50] += number
    arrays = {"slow": slow, "fast": np.random.default_rng(number).integers(1 << 16, size=SMALL, dtype=np.uint16)}
    return [
        HostTensor(TensorSpec(name=n, dtype="bfloat16", shape=a.shape, size_bytes=a.nbytes), a.view(np.uint8).data)
        for n, a in arrays.items()
    ]


def joined(tensors):
    return b"".join(tensor.data for tensor in tensors)


def test_patches_give_the_same_bytes_and_hash_as_a_whole_weight_sync_and_a_wrong_base_is_caught():
    snapshots = Snapshots()
    taken = [snapshots.take(number, version(number, BUCKET_BYTES)) for number in range(4)]

    async def main():
        receiver = WeightReceiver("127.0.0.1", 60)

        async def push(number, base=None):
            new, name = taken[number], os.urandom(8).hex()
            new.manifest.probe_token_ids.append(1)
            changes = None if base is None else Patches(taken[base].tensors, new.tensors)
            sending = asyncio.create_task(send(new.tensors, receiver.endpoint, name, 60, changes))
            async with receiver.staged(name, new.manifest) as path:
                assert Path(path).read_bytes() == joined(version(number, BUCKET_BYTES))
            assert receiver.kept_hash == new.manifest.version.hash
            return await sending

        assert await push(0) == 2 * (BUCKET_BYTES + SMALL)
        assert 2 * SMALL < await push(1, base=0) < 3 * SMALL
        with pytest.raises(OarlockError, match="arrived damaged"):
            await push(3, base=2)
        assert receiver.kept_hash == ""
        await push(2)
        await push(3, base=2)

    asyncio.run(main())


async def read(manifest):
    async with in_learners_memory(manifest) as path:
        return path and Path(path).read_bytes()


def test_a_snapshot_is_written_over_only_when_no_transfer_and_no_replica_has_it():
    async def main():
        snapshots = Snapshots()
        first = snapshots.take(1, version(1)).manifest
        assert await read(first) == joined(version(1))
        second = snapshots.take(2, version(2)).manifest
        assert second.shared == first.shared and await read(first) is None

        async with in_learners_memory(second) as path:
            third = snapshots.take(3, version(3))
            assert Path(path).read_bytes() == joined(version(2))
        bucket, third = third.tensors[1].data[:10], third.manifest
        fourth = snapshots.take(4, version(4)).manifest
        assert bucket == version(3)[1].data[:10] and fourth.shared != third.shared
        del bucket
        for number in (5, 6):
            snapshots.take(number, version(number))
        assert [await read(each) for each in (second, third, fourth)] == [None] * 3

    asyncio.run(main())


def test_another_machines_numbers_open_nothing_here():
    snapshots, (pipe, other_end) = Snapshots(), os.pipe()
    for change in ({"name": "another"}, {"pid": 1 << 30}, {"descriptor": pipe}):
        manifest = snapshots.take(1, version(1)).manifest
        manifest.shared.MergeFrom(type(manifest.shared)(**change))
        assert asyncio.run(read(manifest)) is None
    os.close(pipe), os.close(other_end)
