"""The forms in which an engine gives its weights for a snapshot."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from oarlock_common.weight_sync import weights
from oarlock_protos.v1.common_pb2 import TensorSpec


@dataclass(frozen=True)
class HostTensor:
    spec: TensorSpec
    data: memoryview  # Flat bytes.


class WeightStream(NamedTuple):
    """Tensors that reach host memory a few at a time. Every rank must exhaust `data`, which is a collective."""

    specs: Sequence[TensorSpec]
    data: Iterable[memoryview]  # The flat bytes of each. Only rank 0 gets any.

    @staticmethod
    def of(tensors: Sequence[HostTensor]) -> "WeightStream":
        return WeightStream([tensor.spec for tensor in tensors], [tensor.data for tensor in tensors])


def hash_tensors(tensors: Sequence[HostTensor]) -> str:
    return weights.content_hash(*WeightStream.of(tensors))
