"""The part of a step that is the same for every objective: its updates, their passes, and the figures."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from oarlock_common.points import reached
from oarlock_common.settings import JobSettings
from oarlock_learner.micro_batch import MicroBatch, collate
from oarlock_learner.objectives.aggregation import UpdateSize, token_weights
from oarlock_learner.packing import mini_batches, pack_for_ranks, trained_count
from oarlock_learner.policy import TokenScores
from oarlock_learner.tally import Tally
from oarlock_learner.zero import ZeroTrainer
from oarlock_protos.v1.learner_pb2 import Example

# A CPU multiplies at nearly its full rate with so many rows. More would only take memory, and spill out of its caches.
ENOUGH_CPU_TOKENS = 768


@dataclass(frozen=True, eq=False)
class Pass:
    batch: MicroBatch
    weights: Tensor  # [T], each token's weight in its update's loss
    share: float  # Of the update's trained tokens.


# Gives each token's loss, and figures whose means are worth reporting.
TokenLosses = Callable[[Pass, TokenScores], tuple[Tensor, dict[str, Tensor]]]


def micro_batches(trainer: ZeroTrainer, settings: JobSettings, examples: Sequence[Example]) -> list[MicroBatch]:
    """This rank's."""
    max_tokens = settings.learner.micro_batch_tokens if trainer.policy.packs else 0
    enough_tokens = ENOUGH_CPU_TOKENS if (trainer.device.type, trainer.policy.attention) == ("cpu", "sdpa") else None
    packs = pack_for_ranks(examples, trainer.ranks, max_tokens, enough_tokens)[trainer.rank]
    return [collate(pack, trainer.device) for pack in packs]


def plan_updates(
    trainer: ZeroTrainer,
    step: int,
    settings: JobSettings,
    examples: Sequence[Example],
    has_gradient: Callable[[Example], bool] = lambda example: True,
) -> list[list[Pass]]:
    """An example with no gradient gets no pass, but still counts in the loss's denominator."""
    scale_factor = settings.loss.scale_factor or settings.rollout.max_new_tokens
    updates = []
    for mini_batch in mini_batches(examples, settings.train.mini_batch_size, settings.seed, step):
        size = UpdateSize(tokens=sum(map(trained_count, mini_batch)), sequences=len(mini_batch))
        # An update with no gradient still decays the weights and follows Adam's momentum, so it needs one pass.
        needed = list(filter(has_gradient, mini_batch)) or [min(mini_batch, key=trained_count)]
        passes = []
        for batch in micro_batches(trainer, settings, needed):
            weights = token_weights(batch.lengths, size, settings.loss.aggregation, scale_factor)
            counts = not batch.is_filler
            passes.append(Pass(batch, weights * counts, counts * len(weights) / size.tokens))
        updates.append(passes)
    return updates


def run_updates(
    trainer: ZeroTrainer,
    settings: JobSettings,
    updates: list[list[Pass]],
    token_losses: TokenLosses,
    temperature: float = 1.0,
    train_entropy: bool = False,
) -> dict[str, float]:
    tally, norms, balance_coef = Tally(), [], settings.loss.moe_aux_coef
    for passes in updates * settings.train.update_epochs:
        for each in passes:
            scores = trainer.forward(each.batch, temperature, train_entropy=train_entropy, balance=balance_coef > 0)
            losses, figures = token_losses(each, scores)
            loss = (losses * each.weights).sum()
            if scores.balance_loss is not None:
                loss = loss + balance_coef * each.share * scores.balance_loss
                figures["moe_aux_loss"] = scores.balance_loss.expand(len(losses))
            if not each.batch.is_filler:
                tally.add(loss=loss, **figures)
            reached("backward", rank=trainer.rank)
            trainer.backward(loss)
        norms.append(trainer.update())
        reached("updated", rank=trainer.rank, model=trainer.policy)

    applied = [norm for norm in norms if norm is not None]
    tally = tally.over_all_ranks()
    return {
        **tally.means(),
        "loss": tally.sums["loss"] / max(1, len(norms)),
        "grad_norm": sum(applied) / len(applied) if applied else float("nan") if norms else 0.0,
        "updates": len(applied),
        "skipped_updates": len(norms) - len(applied),
        **{f"skipped_update/{index}": 1 for index, norm in enumerate(norms) if norm is None},
    }
