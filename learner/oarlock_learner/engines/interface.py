"""What a rank needs from a training engine."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from oarlock_common.config.settings import JobSettings
from oarlock_learner.weight_sync.sender import HostTensor
from oarlock_protos.v1.common_pb2 import NcclGroup
from oarlock_protos.v1.learner_pb2 import Annotation, Example, GroupLoss


class Engine(Protocol):
    """Every rank makes the same calls in the same order."""

    description: str
    adapter_config_json: str  # Empty unless it trains an adapter.

    def __init__(self, settings: JobSettings, model_dir: str, probe_ids: Sequence[int]) -> None: ...

    def train(
        self, step: int, lr: float, settings: JobSettings, examples: Sequence[Example], skip: Sequence[int] = ()
    ) -> dict[str, float]:
        """Takes one step, and returns its metrics. The updates in `skip` are skipped as if they were not finite."""

    def evaluate(self, examples: Sequence[Example], settings: JobSettings | None = None) -> list[GroupLoss]:
        """At least one entry for each row, in any order. `settings` may have smaller micro-batches than the job's."""

    def annotate(self, examples: Sequence[Example], settings: JobSettings) -> list[Annotation]:
        """What a critic with a service of its own needs to know from this one."""

    def snapshot(self) -> list[HostTensor]:
        """On rank 0, the weights or the adapter, which the next step may change. Empty on the others."""

    def weights_hash(self) -> str:
        """On rank 0, the hash of what `snapshot` would give. It never holds all of that."""

    def quantised_base(self) -> list[HostTensor]:
        """Likewise, the weights under the adapter, in full precision. Empty unless they are quantized."""

    def broadcast(self, tensors: Sequence[HostTensor], group: NcclGroup) -> None:
        """On rank 0 alone, from another thread than the rest."""

    def logprobs(self, token_ids: Sequence[int]) -> list[float]:
        """The log-probability, at temperature 1, of each token after the first."""

    def save(self, folder: Path) -> None: ...

    def restore(self, folder: Path) -> None: ...

    def export(self, folder: Path, stop_ids: Sequence[int]) -> None:
        """Rank 0 writes a Hugging Face model."""
