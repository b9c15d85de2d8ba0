"""Combines tables by concatenation or weighted mixing. Neither stores anything per row."""

import math
import random
from abc import ABC, abstractmethod
from bisect import bisect_right
from fractions import Fraction
from itertools import accumulate

import xxhash

from oarlock.data.readers.base import Row, Table
from oarlock_common.errors import InputError

_MAX_GROWTH = 100
_ALWAYS_ALLOWED_ROWS = 10_000_000


class Joined(ABC):
    def __init__(self, parts: list[Table], names: list[str], counts: list[int], recipe: str) -> None:
        self._parts = parts
        self._names = names
        self._starts = [0, *accumulate(counts)]
        self.fingerprint = xxhash.xxh3_128_hexdigest(
            repr((recipe, counts, [part.fingerprint for part in parts])).encode()
        )

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Row:
        part, row = self._find(range(len(self))[index])
        return self._parts[part][row]

    def where(self, index: int) -> str:
        part, row = self._find(range(len(self))[index])
        return self._parts[part].where(row)

    def source(self, index: int) -> str:
        return self._names[self._find(range(len(self))[index])[0]]

    @abstractmethod
    def _find(self, index: int) -> tuple[int, int]:
        """Maps an index to the number of its part, and the row within that part."""


class Chain(Joined):
    """Tables concatenated in order, up to `limit` rows."""

    def __init__(self, parts: list[Table], names: list[str], limit: int | None = None) -> None:
        ends = [0, *(min(end, limit or end) for end in accumulate(map(len, parts)))]
        super().__init__(parts, names, [ends[at + 1] - ends[at] for at in range(len(parts))], "chain")

    def _find(self, index: int) -> tuple[int, int]:
        part = bisect_right(self._starts, index) - 1
        return part, index - self._starts[part]


class Stretch(Joined):
    """A contiguous slice of one table."""

    def __init__(self, whole: Table, name: str, rows: range) -> None:
        super().__init__([whole], [name], [len(rows)], str(rows))
        self._rows = rows

    def _find(self, index: int) -> tuple[int, int]:
        return 0, self._rows[index]


class Mixture(Joined):
    """Tables interleaved by weight, as the shortest epoch in those proportions that has every row of every part."""

    def __init__(self, parts: list[Table], names: list[str], weights: list[float], seed: int) -> None:
        exact = [Fraction(str(weight)) for weight in weights]
        scale = max(len(part) / weight for part, weight in zip(parts, exact, strict=True))
        counts = [round(scale * weight) for weight in exact]
        if sum(counts) > max(_ALWAYS_ALLOWED_ROWS, _MAX_GROWTH * (rows := sum(map(len, parts)))):
            raise InputError(
                f"These weights would repeat {rows:,} rows into an epoch of {sum(counts):,}, to use every row once. "
                "Make the weights more even, or give a large source with a small weight a `limit`."
            )
        super().__init__(parts, names, counts, f"mixture {seed}")
        generator = random.Random(seed)
        self._walks = [_walk(len(part), generator) for part in parts]

    def _find(self, index: int) -> tuple[int, int]:
        # Halves the parts again and again, spreading one half's rows evenly among the other's.
        low = 0
        high = len(self._parts)
        while high - low > 1:
            middle = (low + high) // 2
            left = self._starts[middle] - self._starts[low]
            total = self._starts[high] - self._starts[low]
            before, after = ((at * left + total // 2) // total for at in (index, index + 1))
            low, high, index = (low, middle, before) if after > before else (middle, high, index - before)
        size = len(self._parts[low])
        (start, stride) = self._walks[low]
        # The first pass is in order. In later ones the seed decides, so a partial pass does not favor the first rows.
        return low, index if index < size else (start + index * stride) % size


def _walk(size: int, generator: random.Random) -> tuple[int, int]:
    """Returns a random start and a stride that visit each of `size` rows once."""
    start, stride = (int(generator.random() * size) for _ in range(2))
    while math.gcd(stride, size) != 1:
        stride += 1
    return start, stride
