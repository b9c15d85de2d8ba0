"""The interface that a learner rank needs from a training engine."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from oarlock_common.config.settings import JobSettings
from oarlock_learner.weight_sync.host_tensors import HostTensor, WeightStream
from oarlock_protos.v1.common_pb2 import NcclGroup
from oarlock_protos.v1.learner_pb2 import Annotation, Example, GroupLoss


class Engine(Protocol):
    """A training engine on one rank. Every rank makes the same calls in the same order.

    It may also have `numerics`, a text that is the same for two engines only if their steps give the same bits.
    If it `declares` `reads_packed_tokens`, it gets read-only stand-ins for examples, which have only their fields.
    """

    description: str
    adapter_config_json: str  # Empty unless it trains an adapter.

    def __init__(self, settings: JobSettings, model_dir: str, probe_ids: Sequence[int]) -> None: ...

    def train(
        self, step: int, lr: float, settings: JobSettings, examples: Sequence[Example], skip: Sequence[int] = ()
    ) -> dict[str, float]:
        """Takes one step, and returns its result in the form of `StepResult.flat`.

        The updates in `skip` are skipped as if they were not finite.
        """

    def evaluate(self, examples: Sequence[Example], settings: JobSettings | None = None) -> list[GroupLoss]:
        """Returns the evaluation losses, with at least one entry for each row, in any order.

        `settings` may have smaller micro-batches than the job's.
        """

    def annotate(self, examples: Sequence[Example], settings: JobSettings) -> list[Annotation]:
        """Returns the per-token model outputs, such as log-probabilities, that the learner's other services need."""

    def snapshot(self) -> list[HostTensor]:
        """Returns the weights or the LoRA adapter on rank 0, and nothing on other ranks.

        The next step may change the returned tensors.
        """

    def weights_hash(self) -> str:
        """Returns, on rank 0, the hash of what `snapshot` would return, without holding all of it in memory."""

    def quantised_base(self) -> list[HostTensor]:
        """Returns QLoRA's base weights, dequantized, on rank 0. Empty on other ranks, or if they are not quantized."""

    def broadcast(self, tensors: Sequence[HostTensor], group: NcclGroup) -> None:
        """Sends the tensors to a replica over NCCL. Called only on rank 0, and not of a `StreamingEngine`."""

    def logprobs(self, token_ids: Sequence[int]) -> list[float]:
        """Returns the log-probability, at temperature 1, of each token after the first."""

    def save(self, folder: Path) -> None: ...

    def restore(self, folder: Path) -> None: ...

    def export(self, folder: Path, stop_ids: Sequence[int]) -> None:
        """Writes a Hugging Face model folder, from rank 0."""


class StreamingEngine(Protocol):
    """An engine that `declares` these need not gather all its weights at once. Every rank makes the calls."""

    def weight_stream(self) -> WeightStream:
        """Returns what `snapshot` would, a few tensors at a time."""

    def broadcast_weights(self, group: NcclGroup) -> None:
        """Sends those tensors to a replica over NCCL, from device to device."""


def declares(engine: Engine, name: str) -> bool:
    """Whether the engine's own class has this ability. A subclass may override the methods that it stands in for."""
    return bool(vars(type(engine)).get(name))
