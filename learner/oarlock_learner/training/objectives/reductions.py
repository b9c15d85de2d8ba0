"""Converts between a micro-batch's per-token [T] and per-sequence [S] tensors, where `lengths` [S] add up to T."""

import torch
from torch import Tensor


def for_each_token(values: Tensor, lengths: Tensor, tokens: int | None) -> Tensor:
    """Repeats each sequence's value [S] for its tokens [T]. Passing T as `tokens` avoids a device sync."""
    return values.repeat_interleave(lengths, output_size=tokens)


def sequence_sums(values: Tensor, lengths: Tensor) -> Tensor:
    """Sums token values [T] over each sequence, giving [S]."""
    if values.device.type == "cpu":  # The lengths are at hand, and `sum` rounds less than a running total does.
        return torch.stack([part.sum() for part in values.split(lengths.tolist())])
    return sums_by_index(values, lengths)


def sums_by_index(values: Tensor, lengths: Tensor) -> Tensor:
    """Sums token values [T] over each sequence, giving [S], without reading the lengths on the host."""
    owners = for_each_token(torch.arange(len(lengths), device=lengths.device), lengths, len(values))
    return values.new_zeros(len(lengths)).index_add(0, owners, values)
