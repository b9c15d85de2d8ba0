"""Between a micro-batch's tokens [T] and its sequences [S], whose `lengths` [S] add up to T."""

import torch
from torch import Tensor


def sequence_sums(values: Tensor, lengths: Tensor) -> Tensor:
    return torch.stack([part.sum() for part in values.split(lengths.tolist())])
