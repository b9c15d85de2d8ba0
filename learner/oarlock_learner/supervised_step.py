"""Cross-entropy on the trained tokens, for SFT and pretraining: a step on one rank, and an evaluation."""

from collections.abc import Sequence

import torch
from torch import Tensor

from oarlock_common.settings import JobSettings
from oarlock_learner.grpo_step import Reference
from oarlock_learner.packing import trained_count
from oarlock_learner.policy import TokenScores
from oarlock_learner.tally import from_all_ranks
from oarlock_learner.updates import Pass, micro_batches, plan_updates, run_updates
from oarlock_learner.zero import ZeroTrainer
from oarlock_protos.v1.learner_pb2 import Example, GroupLoss


def train_step(
    trainer: ZeroTrainer, reference: Reference, step: int, settings: JobSettings, examples: Sequence[Example]
) -> dict[str, float]:
    return run_updates(trainer, settings, plan_updates(trainer, step, settings, examples), _cross_entropy)


def _cross_entropy(each: Pass, scores: TokenScores) -> tuple[Tensor, dict[str, Tensor]]:
    return -scores.logprobs, {"entropy": scores.entropy, "token_accuracy": scores.is_top}


@torch.no_grad()
def evaluate(trainer: ZeroTrainer, settings: JobSettings, examples: Sequence[Example]) -> list[GroupLoss]:
    sums = []
    for batch in micro_batches(trainer, settings, [example for example in examples if trained_count(example)]):
        scores, lengths = trainer.forward(batch), batch.lengths.tolist()
        parts = zip(batch.groups, scores.logprobs.cpu().split(lengths), scores.is_top.cpu().split(lengths), strict=True)
        if not batch.is_filler:
            sums += [
                (group, -float(logprobs.double().sum()), len(top), int(top.sum())) for group, logprobs, top in parts
            ]
    return [GroupLoss(group=g, loss=loss, tokens=n, correct=right) for g, loss, n, right in from_all_ranks(sums)]
