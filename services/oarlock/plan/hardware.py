"""The devices that a job is planned for, the ways to split them among its roles, and the resulting placement."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

from oarlock.jobs.placement import place, reward_device, set_aside_for_reward
from oarlock_common.config.settings import JobSettings
from oarlock_common.errors import InputError
from oarlock_protos.v1.orchestrator_pb2 import Device, ServiceInfo

# The fractions of the GPUs that replicas may get, the preferred first.
_SAMPLING_SHARES = (1 / 2, 3 / 8, 1 / 4, 1 / 8)


@dataclass(frozen=True)
class Placement:
    """The devices assigned to each of a job's services."""

    learners: dict[str, list[Device]]  # Each rank's device, for "learner" and each separately served auxiliary model.
    replicas: list[list[Device]]
    rewards: list[Device]  # Each reward service's GPU, or else any device of its machine.
    orchestrator: Device  # Any device of its machine.

    @cached_property
    def shared(self) -> set[str]:
        """The ids of the devices on which a replica is colocated with a learner rank."""
        training = {device.id for devices in self.learners.values() for device in devices}
        return training & {device.id for replica in self.replicas for device in replica}

    @cached_property
    def crowds_reward(self) -> bool:
        """Whether a reward service's device is also a rank's or a replica's."""
        others = {device.id for devices in (*self.learners.values(), *self.replicas) for device in devices}
        return any(device.id in others for device in self.rewards)


class Split(NamedTuple):
    """A division of the GPUs into learner ranks and rollout replicas of a tensor-parallel size."""

    ranks: int
    replicas: int
    replica_size: int


class SplitConstraints(NamedTuple):
    """The constraints on a `Split`: the counts that the user has set, with None for those to be chosen."""

    ranks: int | None
    replicas: int | None
    # The tensor-parallel sizes that a replica may have, smallest first, and the size beyond which little is gained.
    sizes: Sequence[int]
    enough: int


class Hardware(Protocol):
    @property
    def devices(self) -> Sequence[Device]:
        """All the devices. The first is the learner's."""

    def splits(self, settings: JobSettings, constraints: SplitConstraints) -> Iterator[Split]:
        """Yields the splits that are worth trying, the preferred first."""

    def place(self, settings: JobSettings) -> Placement:
        """Assigns devices to the job's services. Raises InputError if they are too few."""


def identical_gpus(count: int, memory_bytes: int, per_node: int, host_bytes: int = 0) -> "FreeDevices":
    """Returns hypothetical GPUs to plan for. Over several nodes each service gets dedicated GPUs, as on Ray."""
    gpus = [
        Device(
            id=f"GPU {number}",
            kind="cuda",
            fast_bf16=True,
            memory_bytes=memory_bytes,
            host=f"node {number // per_node}",
            host_memory_bytes=host_bytes,
        )
        for number in range(count)
    ]
    return FreeDevices(gpus, can_share=count <= per_node)


@dataclass(frozen=True)
class FreeDevices:
    """Devices on which a launcher has yet to start the services. Or one CPU, on which it starts them all."""

    devices: Sequence[Device]
    can_share: bool = True  # They are on one machine, whose launcher can put several services on a GPU.
    learner_nodes: int | None = None  # None: as few as hold the ranks.
    head: Device | None = None  # The orchestrator's machine, if that is not the first device's.

    @cached_property
    def _nodes(self) -> list[list[Device]]:
        """The devices grouped by node, the largest node first."""
        hosts = Counter(device.host for device in self.devices)
        return [[device for device in self.devices if device.host == host] for host, _ in hosts.most_common()]

    def nodes_for(self, ranks: int) -> int:
        """Returns how many nodes a learner of `ranks` spans. It has the same number of GPUs on each."""
        enough = (count for count, node in enumerate(self._nodes, start=1) if count * len(node) >= ranks)
        return min(ranks, self.learner_nodes or next(enough, math.ceil(ranks / len(self._nodes[0]))))

    def splits(self, settings: JobSettings, constraints: SplitConstraints) -> Iterator[Split]:
        if self.devices[0].kind == "cpu":
            yield Split(constraints.ranks or 1, constraints.replicas or 1, constraints.sizes[0])
            return
        count = len(self.devices) - sum(settings.auxiliary_ranks.values())
        if reward_device(settings) and (count > 2 or not self.can_share):
            for_reward = 1 if self.can_share else settings.services_needed()["reward"]
            yield from self._splits_of(count - for_reward, settings, constraints)
            if not self.can_share:
                return
        yield from self._splits_of(count, settings, constraints)

    def _splits_of(self, count: int, settings: JobSettings, constraints: SplitConstraints) -> Iterator[Split]:
        count = max(1, count)
        node = len(self._nodes[0])
        if not settings.traits.needs_replicas:
            even = (min(count, nodes * len(least)) for nodes, least in enumerate(self._nodes, start=1))
            yield from (Split(constraints.ranks or ranks, 1, 1) for ranks in (count, max(even)))
            return

        def sizes(most: int, preferred_most: int) -> list[int]:
            possible = [size for size in constraints.sizes if size <= min(most, node)] or [constraints.sizes[0]]
            preferred = [size for size in possible if size <= min(constraints.enough, preferred_most)] or possible[:1]
            return list(dict.fromkeys([preferred[-1], possible[-1]]))

        shares = (7 / 8, 3 / 4, *_SAMPLING_SHARES) if settings.train.steps == 0 else _SAMPLING_SHARES
        left = count - (constraints.ranks or 1)
        for size in sizes(left, left if constraints.ranks else count // 2):
            unit = node if count >= 4 * node else size
            wanted = [left] if constraints.ranks else [max(unit, count * share // unit * unit) for share in shares]
            for replicas in (constraints.replicas or max(1, int(gpus) // size) for gpus in wanted):
                yield Split(constraints.ranks or max(1, count - replicas * size), replicas, size)
        for size in sizes(count, count) if self.can_share else ():
            yield Split(constraints.ranks or count, constraints.replicas or max(1, count // size), size)

    def place(self, settings: JobSettings) -> Placement:
        needed = settings.services_needed()
        first = self.devices[0]
        ranks = {"learner": settings.learner.ranks, **settings.auxiliary_ranks}
        size = settings.rollout.tensor_parallel_size
        if first.kind == "cpu":
            learners = {name: [first] * count for name, count in ranks.items()}
            return Placement(learners, [[first] * size] * needed["rollout"], [first] * needed["reward"], first)
        if not self.can_share:
            return self._place_apart(settings, ranks)
        gpus, for_reward = set_aside_for_reward(settings, self.devices)
        if settings.auxiliary_ranks and (wanted := sum(ranks.values())) > len(gpus):
            raise InputError(f"The learner and its auxiliary models want {wanted} GPUs, and {len(gpus)} are visible.")
        training, replicas = place(gpus, sum(ranks.values()), needed["rollout"], size)
        learners = {name: [training.pop(0) for _ in range(count)] for name, count in ranks.items()}
        return Placement(learners, replicas, [for_reward or first] * needed["reward"], first)

    def _place_apart(self, settings: JobSettings, ranks: dict[str, int]) -> Placement:
        free = [list(node) for node in self._nodes]
        needed = settings.services_needed()

        def take(count: int, what: str, among: Sequence[list[Device]] = free) -> list[Device]:
            node = next((node for node in among if len(node) >= count), None)
            if node is None:
                raise InputError(f"Of the {len(self.devices)} GPU(s), no node has {count} left for {what}.")
            return [node.pop(0) for _ in range(count)]

        nodes = self.nodes_for(ranks["learner"])
        each = math.ceil(ranks["learner"] / nodes)
        learner = [gpu for node in range(nodes) for gpu in take(each, "learner.ranks", free[node : node + 1])]
        learners = {"learner": learner[: ranks["learner"]]}
        learners |= {name: take(count, f"{name}.ranks") for name, count in settings.auxiliary_ranks.items()}
        replicas = [take(settings.rollout.tensor_parallel_size, "a replica") for _ in range(needed["rollout"])]
        head = self.head or learner[0]
        rewards = [take(1, "the reward model")[0] if reward_device(settings) else head for _ in range(needed["reward"])]
        return Placement(learners, replicas, rewards, head)


@dataclass(frozen=True)
class RunningServices:
    """The devices that services have reported. A job may use fewer of a service's, but cannot move them."""

    learner: ServiceInfo
    replicas: Sequence[ServiceInfo]
    head: Device  # The orchestrator's machine.
    members: Sequence[ServiceInfo] = ()  # The services whose leader is the learner.

    @cached_property
    def _services(self) -> tuple[list[Device], list[list[Device]]]:
        """The devices of all the learner's nodes together, and those of each auxiliary model's service."""
        own = list(self.learner.devices)
        nodes = max(1, self.learner.nodes)
        members = sorted((list(member.devices) for member in self.members), key=len, reverse=True)
        for number in range(len(members), nodes + 1):  # Members yet to register are assumed to be like the leader.
            members.append([_elsewhere(device, number) for device in own])
        return own + [device for node in members[: nodes - 1] for device in node[: len(own)]], members[nodes - 1 :]

    @property
    def whole_learner(self) -> ServiceInfo:
        """The learner as if the devices of all its nodes were one service's."""
        return ServiceInfo(devices=self._services[0])

    @property
    def devices(self) -> Sequence[Device]:
        return [*self._services[0], *(device for replica in self.replicas for device in replica.devices)]

    def splits(self, settings: JobSettings, constraints: SplitConstraints) -> Iterator[Split]:
        training = self._services[0]
        ranks = 1 if training[0].kind == "cpu" else len(training)
        most = min((len(replica.devices) for replica in self.replicas), default=1)
        size = max((size for size in constraints.sizes if size <= most), default=constraints.sizes[0])
        yield Split(constraints.ranks or ranks, settings.rollout.replicas, size)

    def place(self, settings: JobSettings) -> Placement:
        training, auxiliary_devices = self._services
        learners = {"learner": _first(training, settings.learner.ranks, "learner.ranks", "the learner")}
        for (name, count), devices in zip(settings.auxiliary_ranks.items(), auxiliary_devices, strict=False):
            learners[name] = [devices[rank % len(devices)] for rank in range(count)]
        size = settings.rollout.tensor_parallel_size
        on_cpus = [each for each in self.replicas if each.devices[0].kind == "cpu"][: settings.rollout.replicas]
        able = on_cpus + [each for each in self.replicas if each.devices[0].kind != "cpu" and len(each.devices) >= size]
        setting = "rollout.tensor_parallel_size"
        replicas = [_first(each.devices, size, setting, "a replica") for each in able or self.replicas]
        return Placement(learners, replicas, [], self.head)


def _first(devices: Sequence[Device], count: int, setting: str, service: str) -> list[Device]:
    """Returns the first `count` devices, or raises if they are too few. A CPU takes any number of processes."""
    if devices[0].kind != "cpu" and count > len(devices):
        raise InputError(f"{setting} is {count}, but {service} sees {len(devices)} device(s).")
    return [devices[index % len(devices)] for index in range(count)]


def _elsewhere(device: Device, node: int) -> Device:
    like = Device()
    like.CopyFrom(device)
    like.id = f"{device.id} on node {node + 1}"
    like.host = f"node {node + 1}"
    return like
