"""What a replica needs from an inference engine."""

from collections.abc import Sequence
from typing import Protocol

from oarlock_common.config.settings import JobSettings
from oarlock_protos.v1.common_pb2 import NcclGroup, TensorSpec
from oarlock_protos.v1.rollout_pb2 import GenerateRequest
from oarlock_rollout.partial_completion import PartialCompletion


class Inspector(Protocol):
    """Reads back what an engine holds. A check returns how many pieces it compared, or raises VerificationError."""

    async def check_weights(self, path: str, tensors: Sequence[TensorSpec]) -> int: ...

    async def check_adapter(self, path: str, tensors: Sequence[TensorSpec], config_json: str) -> int: ...

    async def expect_broadcast(self) -> None:
        """Forgets the last weights, so that `check_again` passes only with those that the engine receives next."""

    async def check_again(self) -> int:
        """Compares with what was last expected."""


class Engine(Protocol):
    """It may also have an `inspector`, and `max_sequences` and `cache_tokens` as in `LoadRolloutReply`."""

    description: str

    def __init__(self, settings: JobSettings, model_dir: str) -> None: ...

    async def generate(self, request: GenerateRequest, partials: Sequence[PartialCompletion]) -> None:
        """Adds tokens to each answer as they come, until all are finished. It may be cancelled at any time."""

    async def load_weights(self, path: str, tensors: Sequence[TensorSpec]) -> None:
        """Replaces the weights with those in a staged file, and forgets all that it computed with the old."""

    async def receive_weights(self, group: NcclGroup, tensors: Sequence[TensorSpec]) -> None:
        """The same, from the learner's broadcasts."""

    async def load_adapter(self, path: str, tensors: Sequence[TensorSpec], config_json: str) -> None:
        """Likewise replaces the LoRA adapter, on the weights last loaded or else on the model folder's."""

    async def sleep(self) -> None:
        """Frees its devices. Nothing else is called until `wake`, after which it is as it was."""

    async def wake(self) -> None: ...

    async def logprobs(self, token_ids: Sequence[int]) -> list[float]:
        """The log-probability, at temperature 1, of each token after the first."""
