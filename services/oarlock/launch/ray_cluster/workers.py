"""Learners, replicas and reward services as Ray actors. Pending actors are demand for Ray's autoscaler."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from oarlock.launch.ray_cluster import keeper
from oarlock.launch.ray_cluster.plan import SUPERVISOR, Plan, namespace
from oarlock_common.serving import trust
from oarlock_common.serving.service import ServiceOptions
from oarlock_protos.v1.orchestrator_pb2 import StatusReply

log = logging.getLogger(__name__)

_TEND_S = 1.0
_LEAVE_S = 20
Spec = tuple[str, ServiceOptions, int]  # The role, its options, and its index among its learner's services.


class RayWorkers:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._cluster = plan.cluster
        self._home = plan.orchestrator.home
        self.counts: Mapping[str, int] = plan.cluster.counts
        self._wanted: Mapping[str, int] = {}
        self._lost: dict[str, int] = {}  # Process ids, by name.

    def note(self, wanted: Mapping[str, int], report: StatusReply) -> None:
        self._wanted = wanted
        self._lost = {each.id: each.pid for each in report.services if each.state == "lost"}

    async def keep(self, ending: asyncio.Event) -> NoReturn:
        while True:
            if self._wanted and not ending.is_set():
                self._tend()
            await asyncio.sleep(_TEND_S)

    def _tend(self) -> None:
        running = keeper.running()
        wanted = {spec[1].id: spec for spec in self._specs()}
        for name in wanted.keys() - running.keys():
            log.info("Asking Ray for %s.", name)
            self._start(*wanted[name])
        for name in running.keys() - wanted.keys() - {SUPERVISOR}:
            if _is_placed(running[name]):
                running[name].leave.remote()
            else:
                ray.kill(running[name])
        for name in self._lost.keys() & running.keys():
            if _is_placed(running[name]):
                running[name].kill.remote(self._lost[name])

    def _specs(self) -> Iterator[Spec]:
        common: dict[str, Any] = {"cluster": str(self._home), "insecure": self._cluster.insecure, "host": ""}
        for role, count in self._wanted.items():
            nodes, more = (self._cluster.learner_nodes, self._cluster.companions) if role == "learner" else (1, 0)
            for name in (f"{role}-{index}" for index in range(count)):
                yield role, ServiceOptions(id=name, nodes=nodes, **common), 0
                for node in range(1, nodes + more):
                    yield role, ServiceOptions(id=f"{name}.{node}", leader=name, **common), node

    def _start(self, role: str, options: ServiceOptions, node: int) -> None:
        cluster = self._cluster
        cpus, gpus = {
            "learner": (cluster.cpus_per_learner, cluster.gpus_per_learner),
            "rollout": (cluster.cpus_per_replica, cluster.gpus_per_replica),
            "reward": (cluster.cpus_per_reward, cluster.gpus_per_reward),
        }[role]
        needs: dict[str, Any] = {"num_cpus": cpus, "num_gpus": gpus * self._plan.gpus}
        if node >= cluster.learner_nodes:  # An auxiliary model may run on any node.
            needs["num_gpus"] = cluster.gpus_per_companion * self._plan.gpus
        elif role == "learner":
            group = self._placement_group(options.leader or options.id, {"CPU": cpus, "GPU": needs["num_gpus"]})
            needs["scheduling_strategy"] = PlacementGroupSchedulingStrategy(group, node)
        environment = {trust.VARIABLE: os.environ.get(trust.VARIABLE, "")}
        if not needs["num_gpus"]:  # Ray would let it see all of its node's GPUs.
            environment["CUDA_VISIBLE_DEVICES"] = ""
        logs = self._home / "logs"
        keeper.start(options.id, f"oarlock_{role}", options.model_dump_json(), environment, logs, **needs)

    def _placement_group(self, learner: str, bundle: dict[str, float]) -> Any:
        """Returns a learner's placement group, creating it if need be.

        A learner gets all of its nodes or none, so that two cannot each hold half of what both need.
        """
        name = f"{namespace(self._home)}-{learner}"
        with contextlib.suppress(ValueError):
            return ray.util.get_placement_group(name)
        bundles = [{kind: amount for kind, amount in bundle.items() if amount}] * self._cluster.learner_nodes
        return ray.util.placement_group(bundles, "STRICT_SPREAD", name, lifetime="detached")

    async def close(self, for_good: bool) -> None:
        """Removes the actors if `for_good`. Otherwise they keep working until Ray has restarted the supervisor."""
        if for_good:
            await asyncio.to_thread(remove_workers, self._home)


def remove_workers(home: Path) -> None:
    def workers() -> list[Any]:
        return [actor for name, actor in keeper.running().items() if name != SUPERVISOR]

    for actor in workers():
        actor.leave.remote(at_once=True) if _is_placed(actor) else ray.kill(actor)
    deadline = time.monotonic() + _LEAVE_S
    while workers() and time.monotonic() < deadline:
        time.sleep(0.1)
    for actor in workers():
        ray.kill(actor)
    for group in ray.util.placement_group_table().values():
        if group["name"].startswith(f"{namespace(home)}-") and group["state"] != "REMOVED":
            ray.util.remove_placement_group(ray.util.get_placement_group(group["name"]))


def _is_placed(actor: Any) -> bool:
    """Whether Ray has scheduled the actor. The public API for this needs the dashboard, which a cluster may lack."""
    return ray._private.state.actors(actor._actor_id.hex()).get("State") == "ALIVE"
