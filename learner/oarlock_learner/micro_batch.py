"""A pack as tensors.

A tree is laid out as its trunk (the prompt without its last token) and then a branch for each completion
(the prompt's last token, and the completion without its own). Each position of a branch predicts one
completion token, and no position of a trunk does.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from oarlock_learner.packing import Pack, Tree, trained_count, tree_tokens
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
    groups: list[int]  # [S]
    advantages: Tensor  # [T]
    sampler_logprobs: Tensor  # [T], in RL
    versions: Tensor  # [T], in RL
    is_filler: bool  # Run only to keep the ranks in step, and given no weight.


def sequence(prompt_ids: Sequence[int], completion_ids: Sequence[int]) -> Example:
    """An example for which only log-probabilities are wanted."""
    zeros = [0] * len(completion_ids)
    return Example(prompt_ids=prompt_ids, completion_ids=completion_ids, sampler_logprobs=zeros, versions=zeros)


def _trained(example: Example, values: Iterable[Any]) -> Iterable[Any]:
    return itertools.compress(values, example.trained) if example.trained else values


def _shape(tree: Tree) -> tuple[int, list[int]]:
    if len(tree) == 1:  # Nothing is shared, so it is one plain sequence.
        return 0, [tree_tokens(tree)]
    return len(tree[0].prompt_ids) - 1, [len(example.completion_ids) for example in tree]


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
            trained += _trained(example, range(len(ids), len(ids) + length))
            ids += [fork, *example.completion_ids[:-1]]
            positions += range(len(trunk), len(trunk) + length)

    def tensor(values: Sequence[float], dtype: torch.dtype = torch.long) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=device)

    return MicroBatch(
        input_ids=tensor(ids),
        position_ids=tensor(positions),
        layout=[_shape(tree) for tree in trees],
        trained_positions=tensor(trained),
        targets=tensor([token for e in examples for token in _trained(e, e.completion_ids)]),
        lengths=tensor([trained_count(e) for e in examples]),
        groups=[e.group for e in examples],
        advantages=tensor([e.advantage for e in examples for _ in range(trained_count(e))], torch.float32),
        sampler_logprobs=tensor([value for e in examples for value in _trained(e, e.sampler_logprobs)], torch.float32),
        versions=tensor([version for e in examples for version in _trained(e, e.versions)]),
        is_filler=not pack,
    )
