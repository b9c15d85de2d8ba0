"""Per-token values, such as log-probabilities or advantages, for each example's trained tokens."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from oarlock_learner.batching.micro_batch import MicroBatch, PlannedBatch
from oarlock_learner.batching.packing import trained_count
from oarlock_learner.batching.transfers import to_device
from oarlock_learner.distributed.metrics import from_all_ranks
from oarlock_protos.v1.learner_pb2 import Annotation, Example


def output_in(annotation: Annotation, name: str) -> Any:
    """Returns the repeated field that holds a model's output: the annotation's field of that name, or a map entry."""
    has_field = name in Annotation.DESCRIPTOR.fields_by_name
    return getattr(annotation, name) if has_field else annotation.outputs[name].values


class PerToken:
    def __init__(self, examples: Sequence[Example], values: Iterable[Tensor]) -> None:
        self._examples = examples  # Kept alive, so that their `id()`s are not reused.
        self._values = dict(zip(map(id, examples), values, strict=True))

    @classmethod
    def given(cls, examples: Sequence[Example], output: str) -> Self | None:
        """Returns the values that another learner service put in `example.known`, or None if any example lacks them."""
        found = [output_in(example.known, output) for example in examples]
        return cls(examples, (torch.from_numpy(np.array(each, np.float32)) for each in found)) if all(found) else None

    @classmethod
    @torch.no_grad()
    def computed(
        cls,
        examples: Sequence[Example],
        batches: Iterable[PlannedBatch],
        forward: Callable[[MicroBatch], Any],
        of_all_ranks: bool = True,
    ) -> Self:
        """Runs `forward` on this rank's `batches`, and keeps its first result for each example. A collective.

        Without `of_all_ranks`, the results are not all-gathered, so only this rank's examples have any.
        """
        places = {id(example): place for place, example in enumerate(examples)}
        passes = []  # Copied to the host only after the last pass, so that the device never idles between passes.
        for planned in batches:
            batch = planned()
            values = forward(batch)[0]
            if not batch.is_filler:
                passes.append((batch.examples, values))
        own = []
        for scored, values in passes:
            parts = values.cpu().split([trained_count(example) for example in scored])
            own += [(places[id(example)], part.numpy()) for example, part in zip(scored, parts, strict=True)]
        found = dict(from_all_ranks(own) if of_all_ranks else own)
        return cls([examples[place] for place in found], map(torch.from_numpy, found.values()))

    def __getitem__(self, example: Example) -> Tensor:
        return self._values[id(example)]

    def of(self, batch: MicroBatch) -> Tensor:
        """Returns the values [T] of a micro-batch's examples, on its device."""
        return to_device(torch.cat([self[example] for example in batch.examples]).float(), batch.lengths.device)


class LazyPerToken(PerToken):
    """Values that are computed whenever they are asked for, so that a rank holds none for other ranks' examples."""

    def __init__(self, compute: Callable[[Example], Tensor]) -> None:
        self._compute = compute

    def __getitem__(self, example: Example) -> Tensor:
        return self._compute(example)
