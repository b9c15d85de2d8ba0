"""Sequence packing: splits a step into mini-batches, and each into padding-free micro-batches for every rank."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from oarlock_common.formats.model_input import ModelInput
from oarlock_common.seeds import derive_seed
from oarlock_protos.v1.learner_pb2 import Example

# Examples that share a prompt, which is computed once for all of them.
Tree = list[Example]
# The trees of one forward pass.
Pack = list[Tree]

_PREFIXES_A_PACK = 4


def trained_count(example: Example) -> int:
    return int(np.count_nonzero(example.trained)) if example.trained else len(example.completion_ids)


def mini_batches(examples: Sequence[Example], groups_each: int | None, seed: int, step: int) -> list[list[Example]]:
    """Splits examples into mini-batches of whole groups, in an order that depends only on the seed and the step.

    Examples with no token in the loss mask are left out.
    """
    groups: dict[int, list[Example]] = {}
    for example in examples:
        if trained_count(example):
            groups.setdefault(example.group, []).append(example)
    order = sorted(groups, key=lambda group: derive_seed(seed, "mini-batch", step, group))
    size = groups_each or max(1, len(order))
    return [[e for group in order[start : start + size] for e in groups[group]] for start in range(0, len(order), size)]


def tree_tokens(tree: Tree) -> int:
    """Returns the number of input tokens in a tree. A completion's last token is predicted but never fed in."""
    return len(tree[0].prompt_ids) - 1 + sum(len(example.completion_ids) for example in tree)


def shared_prefix_length(trees: Sequence[Tree]) -> int:
    """Returns the length of the prefix that all the prompts share.

    A prompt's last token belongs to its branches, so it is never part of the prefix.
    """
    prompts = (ModelInput.prompt_of(tree[0]).contents()[:-1] for tree in trees)
    columns = zip(*prompts, strict=False) if len(trees) > 1 else ()
    return sum(1 for _ in itertools.takewhile(lambda column: len(set(column)) == 1, columns))


def pack_for_ranks(
    examples: Sequence[Example], ranks: int, max_tokens: int, enough_tokens: int | None = None, in_pairs: bool = False
) -> list[list[Pack]]:
    """Packs the examples into micro-batches, balanced across ranks, and returns each rank's packs.

    A pack has at most `max_tokens`, unless one example (with `in_pairs`, one group) alone is longer.

    With `enough_tokens`, a pack's shared prefix counts once, and the pack is filled only up to that many tokens beyond
    the prefix, or further if that saves repeating a long prefix. Without it, the prefix counts once per tree, since
    attention may copy its keys for each.

    ZeRO needs every rank to run the same number of passes, so ranks with fewer get empty packs.
    """
    trees = _trees(examples, math.inf if in_pairs else max_tokens)
    groups = itertools.groupby(trees, key=lambda tree: tree[0].group)
    units = [list(group) for _, group in groups] if in_pairs else [[tree] for tree in trees]
    prefix = shared_prefix_length(trees) if enough_tokens else 0
    capacity = min(max_tokens - prefix, max(enough_tokens or max_tokens, _PREFIXES_A_PACK * prefix))
    shares: list[list[Pack]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    room: list[list[int]] = [[] for _ in range(ranks)]
    for unit in sorted(units, key=lambda unit: sum(map(tree_tokens, unit)), reverse=True):
        rank = loads.index(min(loads))
        tokens = sum(tree_tokens(tree) - prefix for tree in unit)
        loads[rank] += tokens
        index = next((i for i, free in enumerate(room[rank]) if tokens <= free), len(room[rank]))
        if index == len(room[rank]):
            shares[rank].append([])
            room[rank].append(capacity)
        shares[rank][index] += unit
        room[rank][index] -= tokens
    passes = max(map(len, shares))
    return [share + [[] for _ in range(passes - len(share))] for share in shares]


def _trees(examples: Sequence[Example], max_tokens: float) -> list[Tree]:
    trees: list[Tree] = []
    for _, siblings in itertools.groupby(examples, key=lambda example: (example.group, ModelInput.prompt_of(example))):
        trees.append([])
        for example in siblings:
            if trees[-1] and tree_tokens(trees[-1]) + len(example.completion_ids) > max_tokens:
                trees.append([])
            trees[-1].append(example)
    return trees
