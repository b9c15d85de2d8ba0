"""The auxiliary models: the critic and the reference model. Each runs here unless another service sent its outputs."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator
from torch import Tensor

from oarlock_common.config.objective_settings import AuxiliarySettings
from oarlock_common.config.settings import JobSettings
from oarlock_learner.batching.micro_batch import MicroBatch
from oarlock_learner.distributed.sharding import Sharder
from oarlock_learner.distributed.zero_config import frozen_config
from oarlock_learner.model.loading import load_policy
from oarlock_learner.model.policy import Policy, Values
from oarlock_learner.training.objectives.ppo import value_loss
from oarlock_learner.training.per_token import PerToken
from oarlock_learner.training.trainable_model import TrainableModel
from oarlock_learner.training.updates import Objective, Update, micro_batches, plan_updates, run_updates
from oarlock_learner.training.zero_trainer import start_engine
from oarlock_protos.v1.learner_pb2 import Example

CRITIC_FOLDER = "critic"  # The critic's subfolder in a checkpoint.


class Reference:
    """The frozen reference model of the KL term.

    It is sharded under ZeRO-3, and otherwise whole on each rank. Under LoRA, unless `reference.model` is set, it is the
    actor with its adapter disabled.
    """

    def __init__(
        self,
        settings: JobSettings,
        model_dir: str,
        probe_ids: Sequence[int],
        device: torch.device,
        of: TrainableModel | None,
    ) -> None:
        self._settings = _for_model(settings, settings.reference)
        self._probe_ids = probe_ids
        self._device = device
        self._model_dir = settings.reference.model or model_dir
        self._twin = None if settings.reference.model else of
        self._offload = settings.reference.offload or settings.rollout.take_turns
        self._engine: Any = None  # Under ZeRO-3, it gathers each layer as a pass reaches it.
        self.is_a_model = not (self._twin and self._twin.adapter)

    @cached_property
    def policy(self) -> Policy:
        """The reference model, loaded on first use: a replayed step may need it although the job no longer does."""
        learner = self._settings.learner
        load = partial(load_policy, self._settings, self._model_dir, self._probe_ids, self._device, "causal")
        if learner.stage < 3 or learner.ranks == 1:
            policy = load().requires_grad_(False)
            self._release(policy)
            return policy
        config = frozen_config(learner, self._offload)
        policy = load(Sharder(config)).requires_grad_(False)
        self._engine = start_engine(policy, config)
        return policy.eval()

    def logprobs(self, settings: JobSettings, examples: Sequence[Example], updates: Sequence[Update] = ()) -> PerToken:
        """Returns the reference log-probabilities, computing them unless the examples already carry them.

        A reference that is the actor's starting model reuses the micro-batches of `updates`, so both round the same.
        """
        if given := PerToken.given(examples, "reference_logprobs"):
            return given
        batches = [batch for update in updates if self._twin for batch in update.batches]
        like = self._twin.policy if self._twin else self.policy
        batches = batches or micro_batches(like, self._device, settings, examples)
        with self._at_work() as forward:
            return PerToken.computed(examples, batches, lambda batch: forward(batch, settings.rollout.temperature))

    @contextlib.contextmanager
    def _at_work(self) -> Iterator[Any]:
        if self._twin and self._twin.adapter:
            with self._twin.adapter.switched_off():
                yield self._twin.trainer.forward
            return
        policy = self.policy
        yield self._engine or policy.to(self._device)
        self._release(policy)

    def _release(self, policy: Policy) -> None:
        if self._engine:
            self._engine.empty_partition_cache()
        elif self._offload:
            policy.to("cpu")
            get_accelerator().empty_cache()


def _for_model(settings: JobSettings, auxiliary: AuxiliarySettings) -> JobSettings:
    """Returns the settings with which an auxiliary model loads: `model_overrides` apply only to the job's `model`."""
    return settings.model_copy(update={"model_overrides": {}}) if auxiliary.model else settings


class Critic:
    def __init__(self, settings: JobSettings, model_dir: str, probe_ids: Sequence[int], device: torch.device) -> None:
        self._offload = settings.critic.offload or settings.rollout.take_turns
        self.trainable = TrainableModel(
            _for_model(settings, settings.critic), settings.critic.model or model_dir, probe_ids, device, "score"
        )
        self._trainer = self.trainable.trainer
        with self._at_work():
            pass

    @contextlib.contextmanager
    def _at_work(self) -> Iterator[None]:
        self._trainer.reload()
        yield
        if self._offload:
            self._trainer.offload(with_weights=True)

    def values(self, settings: JobSettings, examples: Sequence[Example]) -> PerToken:
        """Returns the value of the state before each trained token."""
        with self._at_work():
            return self.trainable.scores(settings, examples)

    def train(
        self,
        step: int,
        lr: float,
        skip: Sequence[int],
        settings: JobSettings,
        examples: Sequence[Example],
        old: PerToken,
        returns: PerToken,
    ) -> dict[str, float]:
        """Runs the critic's updates for one step, and returns their metrics.

        `lr` and `skip` are the step's. The critic's learning rate is the same fraction of its peak as `lr` is of the
        actor's.
        """

        def objective_of(update: Update) -> Objective:
            def objective(batch: MicroBatch, found: Values) -> tuple[Tensor, dict[str, Tensor]]:
                losses, clipped = value_loss(found.values, old.of(batch), returns.of(batch), settings.critic.value_clip)
                return update.over_tokens(batch, losses), {"clip_fraction": clipped}

            return objective

        own_lr = settings.critic.lr * (lr / settings.train.lr if settings.train.lr else 1)
        self._trainer.configure(own_lr, settings.train, [-1 - index for index in skip if index < 0])
        with self._at_work():
            updates = plan_updates(self._trainer, step, settings, examples)
            metrics = run_updates(self._trainer, settings, updates, objective_of)
        skipped = [int(name.partition("/")[2]) for name in metrics if name.startswith("skipped_update/")]
        own = {f"critic_{name}": value for name, value in metrics.items() if "/" not in name}
        return own | {f"skipped_update/{-1 - index}": 1 for index in skipped}

    def save(self, checkpoint: Path) -> None:
        with self._at_work():
            self._trainer.save(checkpoint / CRITIC_FOLDER)

    def restore(self, checkpoint: Path) -> None:
        with self._at_work():
            self._trainer.restore(checkpoint / CRITIC_FOLDER)
