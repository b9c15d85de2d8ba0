"""A pack as tensors.

A tree is laid out as its trunk (the prompt without its last token) and then a branch for each completion
(the prompt's last token, and the completion without its own). Each position of a branch predicts one
trained token, and no position of a trunk does.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from oarlock_learner.packing import Pack
from oarlock_protos.v1.learner_pb2 import Example

# For each tree, the length of its trunk and the lengths of its branches.
Layout = Sequence[tuple[int, Sequence[int]]]


@dataclass(frozen=True)
class MicroBatch:
    """P counts positions, T trained tokens and S sequences."""

    input_ids: Tensor  # [P]
    position_ids: Tensor  # [P]
    layout: Layout
    trained_positions: Tensor  # [T], indices into P
    targets: Tensor  # [T]
    lengths: Tensor  # [S], which add up to T
    advantages: Tensor  # [T]
    sampler_logprobs: Tensor  # [T]
    versions: Tensor  # [T]
    is_filler: bool  # Run only to keep the ranks in step, and given no weight.


def sequence(prompt_ids: Sequence[int], completion_ids: Sequence[int]) -> Example:
    """An example for which only log-probabilities are wanted."""
    zeros = [0] * len(completion_ids)
    return Example(prompt_ids=prompt_ids, completion_ids=completion_ids, sampler_logprobs=zeros, versions=zeros)


def collate(pack: Pack, device: torch.device) -> MicroBatch:
    trees = pack or [[sequence([0, 0], [0, 0])]]
    examples = [example for tree in trees for example in tree]
    ids: list[int] = []
    positions: list[int] = []
    trained: list[int] = []
    for tree in trees:
        *trunk, fork = tree[0].prompt_ids
        ids += trunk
        positions += range(len(trunk))
        for example in tree:
            length = len(example.completion_ids)
            trained += range(len(ids), len(ids) + length)
            ids += [fork, *example.completion_ids[:-1]]
            positions += range(len(trunk), len(trunk) + length)

    def tensor(values: Sequence[float], dtype: torch.dtype = torch.long) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=device)

    return MicroBatch(
        input_ids=tensor(ids),
        position_ids=tensor(positions),
        layout=[(len(tree[0].prompt_ids) - 1, [len(e.completion_ids) for e in tree]) for tree in trees],
        trained_positions=tensor(trained),
        targets=tensor([token for e in examples for token in e.completion_ids]),
        lengths=tensor([len(e.completion_ids) for e in examples]),
        advantages=tensor([e.advantage for e in examples for _ in e.completion_ids], torch.float32),
        sampler_logprobs=tensor([value for e in examples for value in e.sampler_logprobs], torch.float32),
        versions=tensor([version for e in examples for version in e.versions]),
        is_filler=not pack,
    )
