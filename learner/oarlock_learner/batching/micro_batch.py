"""A pack as tensors.

A tree is laid out as its prompt (without the last token) and then a branch for each completion
(the prompt's last token, and the completion without its own). Each position of a branch predicts one
completion token, and no position of a prompt does. Where all the prompts start alike, as with a system prompt or
worked examples, that shared prefix comes first and only once.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from oarlock_learner.batching.packing import Pack, shared_prefix_length, trained_count, tree_tokens
from oarlock_learner.batching.transfers import to_device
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
    host_trained_positions: np.ndarray  # [T], ascending. Reading the device's would wait for it.

    def tensor(self, values: Iterable[float]) -> Tensor:
        return to_device(torch.tensor(list(values), dtype=torch.float32), self.lengths.device)


# Collates a micro-batch when its pass comes, so that the device holds one pass's tensors and not a whole step's.
# Nothing in a pass waits for the device, so that overlaps with the device's work on the pass before.
PlannedBatch = Callable[[], MicroBatch]


def sequence(prompt_ids: Sequence[int], completion_ids: Sequence[int]) -> Example:
    """An example for which only log-probabilities are wanted."""
    zeros = [0] * len(completion_ids)
    return Example(prompt_ids=prompt_ids, completion_ids=completion_ids, sampler_logprobs=zeros, versions=zeros)


def _trained(example: Example, values: Sequence[float] | np.ndarray) -> np.ndarray:
    """Of a value for each completion token, or of none at all, those of the trained tokens."""
    array = np.asarray(values)
    return array[np.asarray(example.trained)] if example.trained and len(array) else array


def _layout(trees: Pack, prefix: int) -> Layout:
    nodes, root = ([Node(prefix)], (0,)) if prefix else ([], ())
    for tree in trees:
        if len(tree) == 1:  # Nothing more is shared, so it needs no fork.
            nodes.append(Node(tree_tokens(tree) - prefix, root))
            continue
        above: tuple[int, ...] = root
        if prompt_tokens := len(tree[0].prompt_ids) - 1 - prefix:
            above = (*root, len(nodes))
            nodes.append(Node(prompt_tokens, root))
        nodes += [Node(len(example.completion_ids), above) for example in tree]
    return nodes


def collate(pack: Pack, device: torch.device, shares: bool = True, filler_size: int = 1) -> MicroBatch:
    """Unless it `shares`, every sequence is laid out whole. An empty pack becomes `filler_size` short ones."""
    trees = pack or [[sequence([0, 0], [0, 0])]] * filler_size
    examples = [example for tree in trees for example in tree]
    trees = trees if shares else [[example] for example in examples]
    prefix = shared_prefix_length(trees) if shares else 0
    ids = [np.asarray(examples[0].prompt_ids)[:prefix]]
    positions = [np.arange(prefix)]
    trained = []
    end = prefix
    for tree in trees:
        prompt = np.asarray(tree[0].prompt_ids)
        fork = len(prompt) - 1
        ids.append(prompt[prefix:fork])
        positions.append(np.arange(prefix, fork))
        end += fork - prefix
        for example in tree:
            branch = np.arange(len(example.completion_ids))
            ids += [prompt[fork:], np.asarray(example.completion_ids)[:-1]]
            positions.append(fork + branch)
            trained.append(_trained(example, end + branch))
            end += len(branch)
    lengths = np.array([trained_count(example) for example in examples])

    def joined(parts: Sequence[np.ndarray], dtype: torch.dtype = torch.long) -> Tensor:
        return to_device(torch.from_numpy(np.concatenate(parts)).to(dtype), device)

    return MicroBatch(
        input_ids=joined(ids),
        position_ids=joined(positions),
        layout=_layout(trees, prefix),
        trained_positions=joined(trained),
        targets=joined([np.asarray(e.targets) if e.targets else _trained(e, e.completion_ids) for e in examples]),
        lengths=joined([lengths]),
        examples=examples,
        advantages=joined([np.repeat([e.advantage for e in examples], lengths)], torch.float32),
        sampler_logprobs=joined([_trained(e, e.sampler_logprobs) for e in examples], torch.float32),
        versions=joined([_trained(e, e.versions) for e in examples]),
        is_filler=not pack,
        host_trained_positions=np.concatenate(trained),
    )
