"""Sends the weights to a replica's GPUs, in the form that vLLM's NCCL engine takes: one broadcast for each tensor."""

from collections.abc import Iterable
from typing import Any

import torch

from oarlock_learner import progress
from oarlock_protos.v1.common_pb2 import NcclGroup


class NcclSender:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._joined: dict[str, tuple[NcclGroup, Any]] = {}  # By replica.

    def send(self, tensors: Iterable[torch.Tensor], group: NcclGroup) -> None:
        """Broadcasts tensors that are on the device to one replica. A rank that is given none joins no group.

        Call it on the engine's thread, between steps: two communicators at work on one GPU can deadlock each other.
        """
        for tensor in tensors:
            torch.cuda.synchronize(self._device)  # The collective that gathered it may still be queued.
            communicator = self._communicator(group)
            stream = torch.cuda.current_stream(self._device)
            try:
                communicator.broadcast(tensor.contiguous(), src=0, stream=stream)
                stream.synchronize()
            except Exception:
                self._leave(group.replica)
                raise
            progress.advance()

    def _communicator(self, group: NcclGroup) -> Any:
        from vllm.distributed.weight_transfer.nccl_common import trainer_init

        if group.replica in self._joined and self._joined[group.replica][0] != group:
            self._leave(group.replica)
        if group.replica not in self._joined:
            meeting = {"master_address": group.host, "master_port": group.port, "world_size": group.size}
            self._joined[group.replica] = group, trainer_init(meeting)
        return self._joined[group.replica][1]

    def _leave(self, replica: str) -> None:
        _, communicator = self._joined.pop(replica)
        communicator.destroy()
