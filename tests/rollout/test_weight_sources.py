"""Every way from the learner's snapshots to what a replica stages gives the same bytes (G6)."""

import asyncio
import contextlib
import gc
import os
from pathlib import Path

import numpy as np
import pytest
import zmq

from oarlock.tools.credentials import make_credentials
from oarlock_common.errors import OarlockError, SupersededError, UnavailableError
from oarlock_common.serving import trust
from oarlock_common.weight_sync import weight_channel, weights
from oarlock_learner.weight_sync.host_tensors import HostTensor, WeightStream, hash_tensors
from oarlock_learner.weight_sync.patch_choice import PatchChoice
from oarlock_learner.weight_sync.sender import send
from oarlock_learner.weight_sync.snapshots import Snapshots
from oarlock_protos.v1.common_pb2 import TensorSpec, Transfer
from oarlock_protos.v1.rollout_pb2 import RelayWeightsRequest
from oarlock_rollout.weight_sync.receiver import in_shared_memory
from tests.support.channel import Staging

BUCKET, SLOW, FAST = 4096, 50_000, 1000
WHOLE = 2 * (SLOW + FAST)


@pytest.fixture(autouse=True)
def many_buckets_on_several_connections(monkeypatch):
    monkeypatch.setattr(weights, "BUCKET_BYTES", BUCKET)
    monkeypatch.setattr(weight_channel, "STREAMS", 3)


@pytest.fixture
def credentials(tmp_path, monkeypatch):
    make_credentials(tmp_path / "keys")
    monkeypatch.setenv(trust.VARIABLE, str(tmp_path / "keys"))
    return trust.credentials()


def version(number):
    """A tensor in which little changes from one version to the next, and one in which everything does."""
    slow = np.arange(SLOW).astype(np.uint16)
    slow[::500] += number
    arrays = {"slow": slow, "fast": np.random.default_rng(number).integers(1 << 16, size=FAST, dtype=np.uint16)}
    return [
        HostTensor(TensorSpec(name=n, dtype="bfloat16", shape=a.shape, size_bytes=a.nbytes), a.view(np.uint8).data)
        for n, a in arrays.items()
    ]


def joined(tensors):
    return b"".join(tensor.data for tensor in tensors)


def take(snapshots, number):
    snapshot = snapshots.take(number, WeightStream.of(version(number)), with_patches=True)
    assert snapshot.data == joined(version(number)) and snapshot.manifest.version.hash == hash_tensors(version(number))
    return snapshot


def is_patched(sent_bytes):
    return 2 * FAST < sent_bytes < WHOLE / 10


async def address_at(replica, snapshot):
    return (await replica.sources.relay(RelayWeightsRequest(version=snapshot.manifest.version))).shared


@pytest.mark.parametrize("secured", [False, True])
def test_patches_give_the_same_bytes_as_whole_weights_with_one_copy_on_each_side(secured, request):
    async def main():
        snapshots, replica, sent, files = Snapshots(), Staging(), [], set()
        for number in range(4):
            snapshot = take(snapshots, number)
            sent.append(await replica.take(snapshot))
            files |= {snapshot.manifest.shared.name, (await address_at(replica, snapshot)).name}
            del snapshot
            await asyncio.sleep(0.1)  # ZeroMQ lets go of what it has sent on a thread.
        assert sent[0] == WHOLE and all(map(is_patched, sent[1:])) and len(files) == 2

    secured and request.getfixturevalue("credentials")
    asyncio.run(main())


def test_a_replica_that_skipped_a_version_gets_whole_weights_and_a_wrong_base_is_caught():
    async def main():
        snapshots, replica = Snapshots(), Staging()
        taken = [take(snapshots, number) for number in range(5)]
        assert [await replica.take(taken[number]) for number in (0, 2)] == [WHOLE, WHOLE]
        with pytest.raises(OarlockError, match="arrived damaged"):
            await replica.take(taken[4], kept_hash=taken[3].manifest.version.hash)
        assert replica.sources.kept_hash == ""
        assert await replica.take(taken[3]) == WHOLE and is_patched(await replica.take(taken[4]))
        assert await replica.take(taken[4], protocol=0, kept_hash=taken[3].manifest.version.hash) == WHOLE

    asyncio.run(main())


@pytest.mark.parametrize("secured", [False, True])
def test_a_chain_of_relays_passes_on_patches_to_those_that_can_take_them(secured, request):
    async def main():
        snapshots, (first, second, third, newcomer) = Snapshots(), (Staging() for _ in range(4))

        def chain(snapshot, *more):  # The last asks first, so each relay is asked before it has anything.
            return asyncio.gather(
                *more, third.take(snapshot, second), second.take(snapshot, first), first.take(snapshot)
            )

        zeroth = take(snapshots, 0)
        assert await chain(zeroth) == [WHOLE] * 3
        whole, *patched = await chain(later := take(snapshots, 1), newcomer.take(later, second))
        assert whole == WHOLE and len(set(patched)) == 1 and is_patched(patched[0])
        with pytest.raises(SupersededError):
            await address_at(first, zeroth)

    secured and request.getfixturevalue("credentials")
    asyncio.run(main())


def test_a_relay_whose_own_sync_fails_says_so_and_a_failure_before_any_bucket_costs_no_base():
    async def main():
        snapshots, relay = Snapshots(), Staging(stall_s=0.3)
        await relay.take(zeroth := take(snapshots, 0))
        later, transfer = take(snapshots, 1), relay.transfer()
        with pytest.raises(UnavailableError, match="stalled after 0 of"):
            await relay.staged(later.manifest, transfer=transfer)
        assert relay.sources.kept_hash == zeroth.manifest.version.hash
        with zmq.Context() as context, context.socket(zmq.PUSH) as learner:
            learner.connect(transfer.endpoint)
            learner.send_multipart([transfer.id.encode(), bytes(8), bytes(BUCKET)])
            waiting = address_at(relay, later), relay.staged(later.manifest, transfer=transfer)
            errors = await asyncio.gather(*waiting, return_exceptions=True)
        assert "has failed" in str(errors[0]) and f"stalled after {BUCKET} of" in str(errors[1])

    asyncio.run(main())


def test_a_transfer_that_fails_leaves_no_copy_behind():
    def copies():
        return sum("memfd:oarlock" in os.path.realpath(each) for each in Path("/proc/self/fd").iterdir())

    async def main():
        gc.collect()
        replica, snapshot = Staging(stall_s=0.2), take(Snapshots(), 0)
        before = copies()
        transfer = replica.transfer()
        with zmq.Context() as context, context.socket(zmq.PUSH) as learner, contextlib.suppress(UnavailableError):
            learner.connect(transfer.endpoint)
            learner.send_multipart([transfer.id.encode(), bytes(8), bytes(BUCKET)])
            await replica.staged(snapshot.manifest, transfer=transfer)
        await asyncio.sleep(0.6)
        assert copies() == before

    asyncio.run(main())


def test_a_copy_that_a_neighbor_is_reading_is_not_written_over():
    async def main():
        snapshots, keeper = Snapshots(), Staging()
        await keeper.take(zeroth := take(snapshots, 0))
        zeroth.manifest.shared.CopyFrom(await address_at(keeper, zeroth))
        async with in_shared_memory(zeroth.manifest) as path:
            assert is_patched(await keeper.take(later := take(snapshots, 1)))
            assert Path(path).read_bytes() == joined(version(0))
        assert await keeper.staged(later.manifest, from_own_copy=True) == joined(version(1))
        assert await keeper.staged(zeroth.manifest, from_own_copy=True) is None

    asyncio.run(main())


async def read(manifest):
    async with in_shared_memory(manifest) as path:
        return path and Path(path).read_bytes()


def test_a_snapshot_is_written_over_only_when_no_transfer_and_no_replica_has_it():
    async def main():
        snapshots = Snapshots()
        first = take(snapshots, 1).manifest
        assert await read(first) == joined(version(1))
        second = take(snapshots, 2).manifest
        assert second.shared == first.shared and await read(first) is None

        async with in_shared_memory(second) as path:
            third = take(snapshots, 3)
            assert Path(path).read_bytes() == joined(version(2))
        bucket, third = third.tensors[1].data[:10], third.manifest
        fourth = take(snapshots, 4).manifest
        assert bucket == version(3)[1].data[:10] and fourth.shared != third.shared
        del bucket
        take(snapshots, 5)
        assert [await read(each) for each in (second, third, fourth)] == [None] * 3

    asyncio.run(main())


def test_another_machines_numbers_open_nothing_here():
    snapshots, (pipe, other_end) = Snapshots(), os.pipe()
    for change in ({"name": "another"}, {"pid": 1 << 30}, {"descriptor": pipe}):
        manifest = take(snapshots, 1).manifest
        manifest.shared.MergeFrom(type(manifest.shared)(**change))
        assert asyncio.run(read(manifest)) is None
    os.close(pipe), os.close(other_end)


@pytest.mark.slow
def test_the_models_folder_is_used_only_if_it_gives_the_very_bytes(tmp_path):
    import torch
    from safetensors.torch import save_file

    from oarlock_learner.model.weights import as_host_tensors

    def snapshot_of(tensors):
        return Snapshots().take(0, WeightStream.of(as_host_tensors(tensors)))

    async def main():
        saved = {"a": torch.randn(70, 90), "b": torch.randn(5)}
        for name, tensor in saved.items():
            save_file({name: tensor, f"unused-{name}": torch.ones(2)}, tmp_path / f"{name}.safetensors")
        for same in (saved, {name: each.bfloat16() for name, each in saved.items()}):
            snapshot = snapshot_of(same)
            assert await Staging(tmp_path).staged(snapshot.manifest, from_model_folder=True) == snapshot.data
        for other in ({"b": torch.randn(5)}, {"b": torch.randn(6)}, {"head": torch.randn(5)}):
            assert await Staging(tmp_path).staged(snapshot_of(saved | other).manifest, from_model_folder=True) is None

    asyncio.run(main())


def test_with_credentials_only_the_services_are_admitted_and_only_the_transfers_key_is_believed(credentials):
    async def main():
        replica, snapshot = Staging(stall_s=0.3), take(Snapshots(), 0)
        public, secret = zmq.curve_keypair()
        outsiders = [
            {},
            # It knows the public key, which CURVE alone would accept.
            {"curve_publickey": public, "curve_secretkey": secret, "curve_serverkey": credentials.weight_keys()[0]},
            {"plain_username": b"oarlock", "plain_password": b"guess"},
        ]
        with zmq.Context() as context:
            for options in outsiders:
                for endpoint in (replica.receiver.endpoint, replica.receiver.keyed_endpoint):
                    outsider = context.socket(zmq.PUSH)
                    for name, value in {"linger": 300, **options}.items():
                        setattr(outsider, name, value)
                    outsider.connect(endpoint)
                    outsider.send_multipart([b"t", bytes(8), b"data"])
                    outsider.close()
            with pytest.raises(UnavailableError, match="stalled after 0 of"):
                await replica.staged(snapshot.manifest, transfer_id="t")

        replica = Staging()
        sending = asyncio.create_task(send(snapshot, replica.transfer(id="u"), 60))
        with pytest.raises(OarlockError, match="not encrypted with the transfer's key"):
            await replica.staged(snapshot.manifest, transfer=replica.transfer(id="u"))
        sending.cancel()
        assert await replica.take(snapshot, protocol=0, key=b"", endpoint=replica.receiver.endpoint) == WHOLE

    asyncio.run(main())


def test_an_encrypted_bucket_shows_nothing_and_cannot_be_moved():
    transfer, data = Transfer(id="t", key=os.urandom(32)), b"weights!" * 8
    frames = [memoryview(frame) for frame in weight_channel.frames_of(weights.Bucket(0, len(data), data), transfer)]
    weight_channel.read_body(frames, transfer.key, target := memoryview(bytearray(len(data))))
    assert target == data and b"weights!" not in b"".join(frames)
    with pytest.raises(OarlockError, match="damaged"):
        weight_channel.read_body([frames[0], memoryview((64).to_bytes(8)), frames[2]], transfer.key, target)


def test_slow_patches_give_way_to_whole_weights_on_a_fast_link_and_are_tried_again_later():
    async def main():
        snapshots, replica, choice = Snapshots(), Staging(), PatchChoice()
        await replica.take(take(snapshots, 0))
        choice.note_patches(1, seconds=600, saved_bytes=WHOLE)
        assert choice.favors_patches(2)  # The link has not been timed, so this sync does that.
        assert await replica.take(take(snapshots, 1), choice=choice) == WHOLE
        assert not choice.favors_patches(2) and choice.favors_patches(21)
        assert is_patched(await replica.take(take(snapshots, 2), choice=choice))
        choice.note_link(2, WHOLE, seconds=3600)
        assert choice.favors_patches(3)

    asyncio.run(main())
