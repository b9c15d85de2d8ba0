"""Sends a snapshot to a replica's GPUs, in the form that vLLM's NCCL engine takes: one broadcast for each tensor."""

from collections.abc import Sequence
from typing import Any

import torch

from oarlock_learner import progress
from oarlock_learner.weight_sync.sender import HostTensor
from oarlock_protos.v1.common_pb2 import NcclGroup


class NcclSender:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._joined: dict[str, tuple[NcclGroup, Any]] = {}  # By replica.

    def send(self, tensors: Sequence[HostTensor], group: NcclGroup) -> None:
        """Broadcasts the tensors to one replica.

        Call it on the engine's thread, between steps: two communicators at work on one GPU can deadlock each other.
        """
        torch.cuda.synchronize(self._device)  # ZeRO's last collectives may still be queued.
        communicator = self._communicator(group)
        stream = torch.cuda.current_stream(self._device)
        try:
            for tensor in tensors:
                values = torch.frombuffer(tensor.data, dtype=getattr(torch, tensor.spec.dtype)).to(self._device)
                communicator.broadcast(values, src=0, stream=stream)
                stream.synchronize()
                progress.advance()
        except Exception:
            self._leave(group.replica)
            raise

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
