"""The devices that a Ray cluster has free."""

import ray
from ray._private.state import available_resources_per_node
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from oarlock_common.process import devices
from oarlock_protos.v1.orchestrator_pb2 import Device

_ANSWER_S = 60


def _describe_node() -> list[bytes]:
    return [gpu.SerializeToString() for gpu in devices.all_gpus()]


def free_gpus() -> list[Device]:
    """Returns the GPUs that Ray has free, the node with the most first. Empty if a node cannot describe its GPUs."""
    free = {node: int(resources.get("GPU", 0)) for node, resources in available_resources_per_node().items()}
    nodes = sorted((node for node in free if free[node]), key=lambda node: -free[node])
    describe = ray.remote(_describe_node)
    asking = [
        describe.options(num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(node, False)).remote()
        for node in nodes
    ]
    try:
        answers = ray.get(asking, timeout=_ANSWER_S)
    except ray.exceptions.RayError:
        return []
    found = []
    for node, answer in zip(nodes, answers, strict=True):
        count = free[node]
        if len(answer) < count:
            return []
        for gpu in map(Device.FromString, answer[:count]):
            gpu.host = node[:8]
            found.append(gpu)
    return found
