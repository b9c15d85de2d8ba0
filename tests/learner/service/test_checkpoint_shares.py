"""A checkpoint's files are hashed by the services that hold them, and by several threads in each."""

import asyncio
import json
import threading
from types import SimpleNamespace

import pytest
import xxhash

from oarlock_common.errors import DamagedError
from oarlock_common.formats import checkpoints
from oarlock_learner.service.checkpoint_shares import hash_everywhere, hash_here
from oarlock_protos.v1.common_pb2 import Job
from oarlock_protos.v1.learner_pb2 import LoadLearnerRequest
from tests.support.settings import make_settings

SHARDS = [f"state/bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt" for rank in range(4)]
NAMES = sorted([*SHARDS, "state/mp_rank_00_model_states.pt", f"critic/{SHARDS[3]}"])


class Node:
    def __init__(self, *ranks):
        self.ranks, self.hashed = ranks, []

    async def call(self, pending):
        return await pending

    def HashFiles(self, request):
        self.hashed += request.names
        return hash_here(request)


@pytest.fixture
def folder(tmp_path):
    for name in NAMES:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    return tmp_path


def hashes(folder, nodes, world_size=4, sync=False, **auxiliary_models):
    rank_group = SimpleNamespace(members=nodes, auxiliary_models=auxiliary_models)
    return asyncio.run(hash_everywhere(rank_group, world_size, folder, NAMES, sync))


def seal(folder, found=None):
    loaded = LoadLearnerRequest(job=Job(settings_json=make_settings().model_dump_json()))
    checkpoints.seal(folder, 1, "weights", loaded, found)


def test_each_service_hashes_its_own_ranks_files_and_the_manifest_lists_them_all(folder):
    node, critic, reference = Node(2, 3), Node(0), Node(0)
    seal(folder, hashes(folder, [node], sync=True, critic=critic, reference=reference))
    assert (node.hashed, critic.hashed, reference.hashed) == (SHARDS[2:], [f"critic/{SHARDS[3]}"], [])
    listed = json.loads((folder / checkpoints.MANIFEST).read_text())["files"]
    assert list(listed.items()) == [(name, xxhash.xxh3_128_hexdigest(name.encode())) for name in NAMES]
    assert checkpoints.read(folder).step == 1


def test_damage_in_another_nodes_share_is_found_on_any_number_of_ranks(folder):
    seal(folder)
    (folder / SHARDS[3]).write_text("changed")
    with pytest.raises(DamagedError, match=f"{SHARDS[3]} has changed"):
        checkpoints.read(folder, hashes(folder, [node := Node(1)], world_size=2))
    assert SHARDS[3] in node.hashed
    (folder / SHARDS[3]).unlink()
    with pytest.raises(DamagedError, match="No such file"):
        hashes(folder, [Node(2, 3)])


@pytest.mark.parametrize("function", ["sync", "hash_file"])
def test_all_the_files_are_worked_on_at_once(folder, monkeypatch, function):
    together, real, seen = threading.Barrier(len(NAMES), timeout=60), getattr(checkpoints, function), []

    def with_the_others(path):
        seen.append(together.wait())
        return real(path)

    monkeypatch.setattr(checkpoints, function, with_the_others)
    seal(folder)
    checkpoints.read(folder)
    assert len(seen) == len(NAMES) * (1 if function == "sync" else 2)
