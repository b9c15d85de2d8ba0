"""A pack as tensors.

A tree is laid out as its trunk (the prompt without its last token) and then a branch for each completion
(the prompt's last token, and the completion without its own). Each position of a branch predicts one
completion token, and no position of a trunk does. Where all the trunks start alike, as with a system prompt or
worked examples, that stem comes first and only once.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oarlock_learner.packing import Pack, stem_length, trained_count, tree_tokens
from oarlock_protos.v1.learner_pb2 import Example


class Node(NamedTuple):
    """A stretch of positions, which attends causally to itself and to all of its ancestors."""

    length: int
    ancestors: tuple[int, ...] = ()  # Indices into the layout, from the root down.


# In the order of the positions, so a node's descendants follow it directly.
Layout = Sequence[Node]


@dataclass(frozen=True)
class MicroBatch:
    """P counts positions, T trained tokens and S sequences."""

    input_ids: Tensor  # [P]
    position_ids: Tensor  # [P]
    layout: Layout
    trained_positions: Tensor  # [T], indices into P
    targets: Tensor  # [T]
    lengths: Tensor  # [S], which add up to T
    examples: list[Example]  # [S]
    advantages: Tensor  # [T]
    sampler_logprobs: Tensor  # [T], in RL
    versions: Tensor  # [T], in RL
    is_filler: bool  # Run only to keep the ranks in step, and given no weight.

    def tensor(self, values: Iterable[float]) -> Tensor:
        return torch.tensor(list(values), dtype=torch.float32, device=self.lengths.device)


def sequence(prompt_ids: Sequence[int], completion_ids: Sequence[int]) -> Example:
    """An example for which only log-probabilities are wanted."""
    zeros = [0] * len(completion_ids)
    return Example(prompt_ids=prompt_ids, completion_ids=completion_ids, sampler_logprobs=zeros, versions=zeros)


def _trained(example: Example, values: Iterable[Any]) -> Iterable[Any]:
    return itertools.compress(values, example.trained) if example.trained else values


def _layout(trees: Pack, stem: int) -> Layout:
    nodes, root = ([Node(stem)], (0,)) if stem else ([], ())
    for tree in trees:
        if len(tree) == 1:  # Nothing more is shared, so it needs no fork.
            nodes.append(Node(tree_tokens(tree) - stem, root))
            continue
        above: tuple[int, ...] = root
        if trunk := len(tree[0].prompt_ids) - 1 - stem:
            above = (*root, len(nodes))
            nodes.append(Node(trunk, root))
        nodes += [Node(len(example.completion_ids), above) for example in tree]
    return nodes


def collate(pack: Pack, device: torch.device, shares: bool = True, filler_size: int = 1) -> MicroBatch:
    """Unless it `shares`, every sequence is laid out whole. An empty pack becomes `filler_size` short ones."""
    trees = pack or [[sequence([0, 0], [0, 0])]] * filler_size
    examples = [example for tree in trees for example in tree]
    trees = trees if shares else [[example] for example in examples]
    stem = stem_length(trees) if shares else 0
    ids, positions = list(examples[0].prompt_ids[:stem]), list(range(stem))
    trained: list[int] = []
    for tree in trees:
        *trunk, fork = tree[0].prompt_ids
        ids += trunk[stem:]
        positions += range(stem, len(trunk))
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
        layout=_layout(trees, stem),
        trained_positions=tensor(trained),
        targets=tensor([token for e in examples for token in e.targets or _trained(e, e.completion_ids)]),
        lengths=tensor([trained_count(e) for e in examples]),
        examples=examples,
        advantages=tensor([e.advantage for e in examples for _ in range(trained_count(e))], torch.float32),
        sampler_logprobs=tensor([value for e in examples for value in _trained(e, e.sampler_logprobs)], torch.float32),
        versions=tensor([version for e in examples for version in _trained(e, e.versions)]),
        is_filler=not pack,
    )
