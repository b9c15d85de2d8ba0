"""Chooses between patches and whole weights, by how long each has been measured to take."""

from dataclasses import dataclass

_NEGLIGIBLE_S = 1.0  # Patches that are made in this time are always used, since they also spare the network.
_WITH_APPLYING = 1.7  # Making and applying patches takes about so many times as long as making them.
_VALID_STEPS = 20  # A measurement is repeated after so many.
_TIMED_BYTES = 1 << 30  # Far more than the queues on the way hold.


@dataclass(frozen=True)
class _Patches:
    step: int
    seconds: float  # To make them.
    saved_bytes: int


class PatchChoice:
    def __init__(self) -> None:
        self._patches: _Patches | None = None
        self._link: tuple[int, float] | None = None  # A step, and the seconds that a byte of whole weights then took.

    def note_patches(self, step: int, seconds: float, saved_bytes: int) -> None:
        self._patches = _Patches(step, seconds, saved_bytes)

    def note_link(self, step: int, sent_bytes: int, seconds: float) -> None:
        self._link = step, seconds / sent_bytes

    def favors_patches(self, step: int) -> bool:
        last = self._patches
        if not (last and self._link) or last.seconds < _NEGLIGIBLE_S or step - last.step >= _VALID_STEPS:
            return True
        return _WITH_APPLYING * last.seconds < last.saved_bytes * self._link[1]

    def bytes_to_time(self, step: int, size: int, has_patches: bool) -> int:
        """Returns how many of a transfer's first bytes are to be sent whole and timed, to measure the link."""
        is_known = self._link and step - self._link[0] < _VALID_STEPS
        matters = self._patches and self._patches.seconds >= _NEGLIGIBLE_S
        return min(size, _TIMED_BYTES) if not has_patches or (matters and not is_known) else 0
