"""What a rank needs from a training engine."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from oarlock_common.settings import JobSettings
from oarlock_learner.sender import HostTensor
from oarlock_protos.v1.learner_pb2 import Example


class Engine(Protocol):
    """Every rank makes the same calls in the same order, except for `export`."""

    description: str

    def __init__(self, settings: JobSettings, model_dir: str, probe_ids: Sequence[int]) -> None: ...

    def train(self, step: int, lr: float, settings: JobSettings, examples: Sequence[Example]) -> dict[str, float]:
        """Takes one step, and returns its metrics."""

    def snapshot(self) -> list[HostTensor]:
        """On rank 0, a copy of the weights that later steps will not change. Empty on the other ranks."""

    def logprobs(self, token_ids: Sequence[int]) -> list[float]:
        """The log-probability, at temperature 1, of each token after the first."""

    def save(self, folder: Path) -> None: ...

    def restore(self, folder: Path) -> None: ...

    def export(self, folder: Path, tensors: Sequence[HostTensor]) -> None:
        """Writes a snapshot as a Hugging Face model. Called on rank 0 alone."""
