"""Accumulates metrics as sums and counts, which unlike means can be added across micro-batches and ranks."""

from collections import defaultdict
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor


def from_all_ranks(entries: list[Any]) -> list[Any]:
    """All-gathers every rank's entries into one list. A collective: every rank must call it."""
    shares: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(shares, entries)
    return [entry for share in shares for entry in share]


class Masked(NamedTuple):
    """Metric values with a mask of those that count. Indexing by the mask would force a device sync."""

    values: Tensor
    mask: Tensor  # Of the same shape, true where a value counts.


Metric = Tensor | Masked


class MetricAccumulator:
    def __init__(self) -> None:
        # Both may hold tensors until gathered, to avoid a GPU sync.
        self.sums: dict[str, Any] = defaultdict(float)
        self.counts: dict[str, Any] = defaultdict(int)

    def add(self, **metrics: Metric) -> None:
        for name, metric in metrics.items():
            values = metric.values.where(metric.mask, 0) if isinstance(metric, Masked) else metric
            self.sums[name] += values.detach().double().sum()
            self.counts[name] += metric.mask.sum() if isinstance(metric, Masked) else values.numel()

    def over_all_ranks(self) -> "MetricAccumulator":
        total = MetricAccumulator()
        own = [(name, float(self.sums[name]), int(count)) for name, count in self.counts.items()]
        for name, value, count in from_all_ranks(own):
            total.sums[name] += value
            total.counts[name] += count
        return total

    def means(self) -> dict[str, float]:
        return {name: self.sums[name] / count for name, count in self.counts.items() if count}
