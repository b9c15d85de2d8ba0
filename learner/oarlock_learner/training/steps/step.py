"""The inputs of a training step: its batch and settings, and the models."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from oarlock_common.config.settings import JobSettings
from oarlock_learner.training.auxiliary_models import Critic, FrozenModel
from oarlock_learner.training.trainable_model import TrainableModel
from oarlock_protos.v1.learner_pb2 import Example


@dataclass(frozen=True)
class Step:
    number: int
    lr: float
    skip: Sequence[int]
    settings: JobSettings
    examples: Sequence[Example]


@dataclass(frozen=True)
class Models:
    actor: TrainableModel
    frozen: Mapping[str, FrozenModel]  # By name, every frozen auxiliary model. Each loads when it is first run.
    critic: Critic | None  # Also None if the critic runs as a separate service.
