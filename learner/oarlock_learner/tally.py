"""Sums and counts, which unlike means can be added across micro-batches and ranks."""

from collections import defaultdict
from typing import Any

import torch.distributed as dist
from torch import Tensor


class Tally:
    def __init__(self) -> None:
        self.sums: dict[str, Any] = defaultdict(float)  # Tensors until gathered, so that a GPU is not waited for.
        self.counts: dict[str, int] = defaultdict(int)

    def add(self, **figures: Tensor) -> None:
        for name, values in figures.items():
            self.sums[name] += values.detach().double().sum()
            self.counts[name] += values.numel()

    def over_all_ranks(self) -> "Tally":
        """A collective: every rank must call it."""
        shares: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(shares, [(name, float(self.sums[name]), count) for name, count in self.counts.items()])
        total = Tally()
        for name, value, count in (entry for share in shares for entry in share):
            total.sums[name] += value
            total.counts[name] += count
        return total

    def means(self) -> dict[str, float]:
        return {name: self.sums[name] / count for name, count in self.counts.items() if count}
