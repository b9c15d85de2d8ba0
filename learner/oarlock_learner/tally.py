"""Sums and counts, which unlike means can be added across micro-batches and ranks."""

from collections import defaultdict
from typing import Any

import torch.distributed as dist
from torch import Tensor


def from_all_ranks(entries: list[Any]) -> list[Any]:
    """Every rank's entries. A collective: every rank must call it."""
    shares: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(shares, entries)
    return [entry for share in shares for entry in share]


class Tally:
    def __init__(self) -> None:
        self.sums: dict[str, Any] = defaultdict(float)  # Tensors until gathered, so that a GPU is not waited for.
        self.counts: dict[str, int] = defaultdict(int)

    def add(self, **figures: Tensor) -> None:
        for name, values in figures.items():
            self.sums[name] += values.detach().double().sum()
            self.counts[name] += values.numel()

    def over_all_ranks(self) -> "Tally":
        total = Tally()
        for name, value, count in from_all_ranks([(k, float(self.sums[k]), n) for k, n in self.counts.items()]):
            total.sums[name] += value
            total.counts[name] += count
        return total

    def means(self) -> dict[str, float]:
        return {name: self.sums[name] / count for name, count in self.counts.items() if count}
