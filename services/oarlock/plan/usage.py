"""One process's memory, broken down by cause."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

Parts = Mapping[str, float]
# The part that assumes that every sequence is as long as `data.max_length`.
BATCH = "the step's batch"


@dataclass(frozen=True)
class Usage:
    """A process's peak memory. On a CPU, `device` is host memory too."""

    device: Parts = field(default_factory=dict)
    host: Parts = field(default_factory=dict)
    idle: float = 0  # Device memory while it is asleep or offloaded, and colocated processes run.

    @property
    def device_bytes(self) -> float:
        return sum(self.device.values())


def added(*several: Parts) -> dict[str, float]:
    total: dict[str, float] = Counter()  # type: ignore[assignment]
    for parts in several:
        for name, size in parts.items():
            total[name] += size
    return {name: size for name, size in total.items() if size}


def largest(*several: Parts) -> Parts:
    return max(several, key=lambda parts: sum(parts.values()))


def gigabytes(size: float) -> str:
    return f"{size / 1e9:,.{0 if size >= 1e11 else 1 if size >= 1e9 else 2}f} GB"
