"""The order of the NCCL sender's calls, with stand-ins for CUDA and for vLLM's communicator."""

import sys
from unittest import mock

import pytest
import torch

from oarlock_learner.weight_sync.nccl_sender import NcclSender
from oarlock_protos.v1.common_pb2 import NcclGroup

TENSORS = [torch.zeros(4)]


@pytest.fixture
def library(monkeypatch):
    library = mock.Mock()
    monkeypatch.setitem(sys.modules, "vllm.distributed.weight_transfer.nccl_common", library)
    monkeypatch.setattr(torch.cuda, "synchronize", library.drain_device)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: mock.Mock())
    return library


def calls(library):
    return [name.rpartition(".")[2] for name, *_ in library.mock_calls]


def test_a_communicator_is_kept_until_its_replica_has_another_group(library):
    sender = NcclSender(torch.device("cpu"))
    for port in (1, 1, 2):
        sender.send(TENSORS, NcclGroup(replica="rollout-0", port=port))
    assert calls(library) == [
        *("drain_device", "trainer_init", "broadcast"),
        *("drain_device", "broadcast"),
        *("drain_device", "destroy", "trainer_init", "broadcast"),
    ]


def test_a_communicator_that_fails_is_destroyed(library):
    library.trainer_init.return_value.broadcast.side_effect = RuntimeError("NCCL error")
    with pytest.raises(RuntimeError):
        NcclSender(torch.device("cpu")).send(TENSORS, NcclGroup(replica="rollout-0"))
    assert calls(library)[-1] == "destroy"


def test_a_rank_that_has_no_tensors_joins_no_group(library):
    NcclSender(torch.device("cpu")).send([], NcclGroup(replica="rollout-0"))
    assert calls(library) == []
