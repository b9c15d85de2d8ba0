"""Sends a snapshot to a replica's GPUs, in the form that vLLM's NCCL engine takes: one broadcast for each tensor."""

from collections.abc import Sequence
from typing import Any

import torch

from oarlock_learner.sender import HostTensor
from oarlock_protos.v1.common_pb2 import NcclGroup


class NcclSender:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._joined: dict[str, tuple[NcclGroup, Any]] = {}  # By replica.

    def send(self, tensors: Sequence[HostTensor], group: NcclGroup) -> None:
        """On a thread of its own, and a stream of its own, so that training goes on."""
        from vllm.distributed.weight_transfer.nccl_common import trainer_init

        torch.cuda.set_device(self._device)
        if group.replica not in self._joined or self._joined[group.replica][0] != group:
            meeting = {"master_address": group.host, "master_port": group.port, "world_size": group.size}
            self._joined[group.replica] = group, trainer_init(meeting)
        _, communicator = self._joined[group.replica]
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            for tensor in tensors:
                values = torch.frombuffer(tensor.data, dtype=getattr(torch, tensor.spec.dtype)).to(self._device)
                communicator.broadcast(values, src=0, stream=stream)
                stream.synchronize()
