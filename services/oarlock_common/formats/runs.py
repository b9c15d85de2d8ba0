"""Run-length encoding, for per-token values that seldom change, such as the weights version of each."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Runs(Sequence[int]):
    """A sequence of integers in which each of `values` is repeated as often as `lengths` says."""

    values: tuple[int, ...] = ()
    lengths: tuple[int, ...] = ()

    @staticmethod
    def of(sequence: Sequence[int] | np.ndarray) -> "Runs":
        if isinstance(sequence, Runs):
            return sequence
        if not len(sequence):
            return Runs()
        array = np.asarray(sequence)
        edges = [0, *(np.flatnonzero(array[1:] != array[:-1]) + 1).tolist(), len(array)]
        return Runs(tuple(array[edges[:-1]].tolist()), tuple(end - start for start, end in itertools.pairwise(edges)))

    def __len__(self) -> int:
        return sum(self.lengths)

    def __iter__(self) -> Iterator[int]:
        return itertools.chain.from_iterable(map(itertools.repeat, self.values, self.lengths))

    def __getitem__(self, index: Any) -> Any:
        return np.asarray(self)[index].tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.repeat(np.array(self.values, dtype or np.int64), self.lengths)

    def __add__(self, other: "Runs") -> "Runs":
        return Runs(self.values + other.values, self.lengths + other.lengths)

    def count(self, value: int) -> int:
        return sum(length for each, length in zip(self.values, self.lengths, strict=True) if each == value)
