"""Every replacement in the product's code: for simulated processes and sockets, for determinism, and for speed."""

import asyncio
import contextlib
import itertools
import json
import sqlite3
import uuid
from types import SimpleNamespace
from unittest import mock

from oarlock.orchestrator.jobs import job
from oarlock.orchestrator.rl import source
from oarlock.orchestrator.rl.groups import Group
from oarlock.orchestrator.workers import dispatch, learner, pool, registry, replicas, rewards
from oarlock.state import group_store, samples, store
from oarlock_common import fault_points, files
from oarlock_common.formats import checkpoints
from oarlock_common.process import devices
from oarlock_common.serving import rpc, service, trust, worker
from oarlock_protos.v1.orchestrator_pb2 import Device
from tests.simulation import processes
from tests.simulation.job import inputs_of
from tests.simulation.orchestrator import TICK_S
from tests.support import virtual_time

_LEDGER_STATE = """
SELECT count(*), count(metrics), (SELECT coalesce(max(step), 0) FROM checkpoints) FROM steps
"""


class Loop(virtual_time.Loop):
    """Work in a thread takes a random time, so that other tasks can run meanwhile."""

    rng = None

    def run_in_executor(self, executor, function, *arguments):
        done = super().run_in_executor(executor, function, *arguments)

        async def later():
            await asyncio.sleep(self.rng.uniform(0, 0.05))
            return done.result()

        return later()


@contextlib.contextmanager
def applied(world):
    asyncio.get_running_loop().rng = world.rng
    with contextlib.ExitStack() as stack:
        for owner, name, value in (*_simulated(world), *_disk(world), *_deterministic(world), *_quick()):
            stack.enter_context(mock.patch.object(owner, name, value))
        yield


def _simulated(world):
    yield asyncio.Handle, "_run", processes.run_unless_frozen
    yield rpc, "channel", world.network.channel
    yield trust, "credentials", lambda: None
    yield fault_points, "_hook", world.reach
    if world.schedule.is_large:
        yield from ((module, "ROW_GROUP_TOKENS", 1) for module in (source, samples))
        yield group_store, "FEW_BYTES", 0
    yield devices, "cpu", lambda: Device(kind="cpu")
    yield job, "read_inputs", lambda settings, scorer, started: inputs_of(world.schedule, settings, scorer)


def _disk(world):
    """A killed process's databases are closed, and its files stay as they are. Nothing is really synced."""
    connect, remove = sqlite3.connect, files.remove

    class Connection(sqlite3.Connection):
        def __exit__(self, *error):
            super().__exit__(*error)
            if not error[0]:
                logged, committed, checkpoint = self.execute(_LEDGER_STATE).fetchone()
                world.reach("transaction", logged=logged, committed=committed, checkpoint=checkpoint)

    def connect_for_process(*arguments, **options):
        if not (process := processes.current.get()):
            return connect(*arguments, **options)
        process.on_exit.append((db := connect(*arguments, **options, factory=Connection)).close)
        return db

    def remove_if_alive(path):
        if processes.current.get().is_alive:
            remove(path)

    def sync(path):
        if processes.current.get().name.startswith("orchestrator"):
            world.reach("synced", name=path.name)

    yield sqlite3, "connect", connect_for_process
    yield files, "remove", remove_if_alive
    yield files, "sync", sync
    yield samples, "os", SimpleNamespace(fsync=lambda descriptor: None)


def _deterministic(world):
    numbers = itertools.count()
    yield uuid, "uuid4", lambda: uuid.UUID(int=world.rng.getrandbits(128))
    for kind in (dispatch.Work, rewards.Reward, Group):  # Sets of these are otherwise ordered by address.
        yield kind, "__hash__", lambda self: vars(self).setdefault("_number", next(numbers))


def _quick():
    for module in (job, learner, pool, replicas, rewards):
        yield module, "TICK_S", TICK_S
    for module in (registry, worker):
        yield module, "renewal_s", lambda lease_s: lease_s / 5
    yield worker, "_RETRY_S", 1
    yield service, "ProcessCollector", lambda **options: None
    yield checkpoints, "for_each_file", lambda work, paths: list(map(work, paths))
    yield checkpoints, "json", SimpleNamespace(loads=json.loads, dumps=lambda tree, indent: json.dumps(tree))
    yield store, "yaml", SimpleNamespace(safe_dump=lambda tree, **options: "")  # No resume reads job.yaml.
