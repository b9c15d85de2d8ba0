"""The result of a training step, and its flat form, which engines return, `StepReply` carries and the ledger stores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

_SKIPPED = "skipped_update/"
_PREFIXES = {"policy": "", "critic": "critic_"}


@dataclass(frozen=True)
class UpdateCounts:
    """What became of one model's optimizer updates in a step."""

    applied: int
    skipped: int  # Their gradient was not finite.
    skipped_indices: tuple[int, ...] = ()  # From 0. A replay skips the same ones. A custom engine need not report them.


@dataclass(frozen=True)
class StepResult:
    """A step's metrics, which are only reported, and the state that the step loop and a replay act on."""

    metrics: Mapping[str, Any] = field(default_factory=dict)
    updates: Mapping[str, UpdateCounts] = field(default_factory=dict)  # By model: "policy" or "critic".
    micro_batch_tokens: int | None = None  # A replay uses the same, and so rounds as the step did.

    def __or__(self, other: "StepResult") -> "StepResult":
        tokens = other.micro_batch_tokens or self.micro_batch_tokens
        return StepResult({**self.metrics, **other.metrics}, {**self.updates, **other.updates}, tokens)

    @property
    def skip_updates(self) -> list[int]:
        """The skipped updates, numbered as in `StepHeader.skip_updates`."""
        return [_renumbered(model, index) for model, each in self.updates.items() for index in each.skipped_indices]

    def flat(self) -> dict[str, Any]:
        flat = {**self.metrics, **{f"{_SKIPPED}{number}": 1.0 for number in self.skip_updates}}
        for model, counts in self.updates.items():
            flat[f"{_PREFIXES[model]}updates"] = counts.applied
            flat[f"{_PREFIXES[model]}skipped_updates"] = counts.skipped
        if self.micro_batch_tokens is not None:
            flat["micro_batch_tokens"] = self.micro_batch_tokens
        return flat

    @classmethod
    def from_flat(cls, flat: Mapping[str, Any]) -> Self:
        numbers = [int(name.removeprefix(_SKIPPED)) for name in flat if name.startswith(_SKIPPED)]
        metrics = {name: value for name, value in flat.items() if not name.startswith(_SKIPPED)}
        updates = {}
        for model, prefix in _PREFIXES.items():
            if f"{prefix}skipped_updates" in metrics:
                applied = int(metrics.pop(f"{prefix}updates", 0))
                skipped = int(metrics.pop(f"{prefix}skipped_updates"))
                updates[model] = UpdateCounts(applied, skipped, skipped_by(model, numbers))
        tokens = metrics.pop("micro_batch_tokens", None)
        return cls(metrics, updates, tokens and int(tokens))


def skipped_by(model: str, skip_updates: Sequence[int]) -> tuple[int, ...]:
    """Returns one model's update indices, from 0, among those numbered as in `StepHeader.skip_updates`."""
    return tuple(sorted(index for number in skip_updates if (index := _renumbered(model, number)) >= 0))


def _renumbered(model: str, number: int) -> int:
    """Converts an update's index to its number in `skip_updates`, or back. The critic's count from -1 down."""
    return -1 - number if model == "critic" else number
