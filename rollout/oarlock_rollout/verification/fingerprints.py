"""Tensor fingerprints: order-independent checksums that compare vLLM's weights with the expected ones."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_CHUNK = 1 << 24  # Elements. Their temporaries take 200 MB.
_MULTIPLIER = 0x2C1B3C6D
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int32}


def fingerprint(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Returns the sum of a hash of each element's bits, after a cast to `dtype`, as an int64 scalar on `device`.

    Order and zeros play no part, so the fingerprints of a tensor's pieces add up to its own, however it is shuffled or
    padded. Without the hash, one element that rose by a rounding step would often hide another that fell by one.
    """
    total = torch.zeros((), dtype=torch.int64, device=device)
    if not tensor.numel():
        return total
    rows = torch.atleast_1d(tensor)
    for chunk in rows.split(max(1, _CHUNK * len(rows) // rows.numel())):
        bits = chunk.to(device, dtype).reshape(-1).contiguous().view(_INTEGERS[dtype.itemsize])
        mixed = bits.to(torch.int32, copy=True).mul_(_MULTIPLIER)
        total += mixed.bitwise_xor_(mixed >> 15).sum()
    return total


@dataclass(frozen=True)
class Findings:
    """The result of a weight check on one vLLM worker."""

    faults: list[str]
    compared: int  # How many pieces of tensors were compared.
    unused: list[str]  # Tensors of which this worker loaded no part. Another worker may have.

    def plain(self) -> dict[str, Any]:
        """Returns the findings as a dict that vLLM's RPC can carry."""
        return vars(self)
