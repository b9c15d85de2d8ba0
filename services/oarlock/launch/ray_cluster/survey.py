"""The devices that a Ray cluster has free."""

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from oarlock_common import devices
from oarlock_protos.v1.orchestrator_pb2 import Device

_ANSWER_S = 60


def _describe_node() -> list[bytes]:
    return [gpu.SerializeToString() for gpu in devices.all_gpus()]


def free_gpus() -> list[Device]:
    """As many as Ray has free, from its largest nodes. Empty if a node does not say what it has."""
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("GPU", 0) >= 1]
    nodes.sort(key=lambda node: -node["Resources"]["GPU"])
    describe = ray.remote(_describe_node)
    asking = [
        describe.options(num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], False)).remote()
        for node in nodes
    ]
    try:
        answers = ray.get(asking, timeout=_ANSWER_S)
    except ray.exceptions.RayError:
        return []
    found = []
    for node, answer in zip(nodes, answers, strict=True):
        count = int(node["Resources"]["GPU"])
        if len(answer) < count:
            return []
        for gpu in map(Device.FromString, answer[:count]):
            gpu.host = node["NodeID"][:8]
            found.append(gpu)
    return found[: int(ray.available_resources().get("GPU", 0))]
