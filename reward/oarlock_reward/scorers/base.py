from typing import ClassVar

from oarlock_common.config.section import Section
from oarlock_reward.samples import Sample


class BuiltIn(Section):
    """Its fields are its options."""

    needs_answer: ClassVar[bool] = False

    def prepare(self) -> None:
        """Slow work that should not count against the first sample's time."""

    def score(self, sample: Sample) -> float:
        """Raises where there can be no verdict."""
        raise NotImplementedError
