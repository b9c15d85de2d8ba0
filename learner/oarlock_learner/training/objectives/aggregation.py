"""Turns token losses into one number in a way that does not depend on how an update was split."""

from dataclasses import dataclass

import torch
from torch import Tensor

from oarlock_common.config.objective_settings import Aggregation
from oarlock_learner.training.objectives.reductions import for_each_token


@dataclass(frozen=True)
class UpdateSize:
    """Counted over the whole update: all its micro-batches, on all ranks."""

    tokens: int
    sequences: int
    rows: int = 0


def token_weights(
    lengths: Tensor, update: UpdateSize, mode: Aggregation, scale_factor: float, tokens: int | None = None
) -> Tensor:
    """lengths: [S], one micro-batch's sequences. Returns w: [T], such that agg(x) is the update's sum of w * x."""
    ones = torch.ones_like(lengths, dtype=torch.float32)
    per_sequence = {
        "token-mean": ones / update.tokens,
        "token-sum": ones,
        "seq-mean-token-sum": ones / update.sequences,
        "seq-mean-token-mean": ones / (update.sequences * lengths),
        "seq-mean-token-sum-norm": ones / (update.sequences * scale_factor),
    }[mode]
    return for_each_token(per_sequence, lengths, tokens)
