"""Chooses where each replica gets a version from, so that the learner's traffic does not grow with their number.

Replicas form a tree under the learner. Each passes buckets on as they arrive, so depth adds little time.
"""

import asyncio
import time
from collections.abc import Collection
from dataclasses import dataclass, field

from oarlock.orchestrator.workers.remote import Remote
from oarlock_common.tasks import Notifier

# The learner and each relay send to so many. With one, a slow replica could hold up all, and none would show it slow.
FAN_OUT = 2
_SLOW_FACTOR = 3
_LEAST_PATIENCE_S = 2.0


@dataclass(eq=False)
class Holder:
    """A replica that has, or is getting, a copy of its own of the version."""

    remote: Remote
    kept_hash: str  # Of the version that it had before. Empty unless there are patches from that.
    has_source: bool = False
    source: "Holder | None" = None  # None for the learner or the model's folder.
    from_learner: bool = False
    is_done: bool = False
    has_moved_on: bool = False
    is_slow_to_send: bool = False
    failed: asyncio.Event = field(default_factory=asyncio.Event)
    started: float = field(default_factory=lambda: time.monotonic())

    @property
    def is_sound(self) -> bool:
        return self.remote.is_staying and not (self.has_moved_on or self.is_cut_off)

    @property
    def is_cut_off(self) -> bool:
        return self.failed.is_set() or (not self.is_done and bool(self.source and self.source.is_cut_off))

    @property
    def hops_to_wait(self) -> int:
        return 0 if self.is_done else 1 + (self.source.hops_to_wait if self.source else 0)


class RelayTree:
    """The holders of one version."""

    def __init__(self) -> None:
        self._holders: list[Holder] = []
        self._quickest_s: dict[str, float] = {}  # By `kept_hash`, since whole weights take far longer than patches.
        self._changes = Notifier()

    def neighbor_of(self, remote: Remote, avoided: Collection[Holder] = ()) -> Holder | None:
        """Returns a holder on the same machine, whose copy the replica can map."""
        near = (each for each in self._holders if each.remote.info.host == remote.info.host)
        return next((each for each in near if each.is_sound and each not in avoided), None)

    async def until_neighbor_of(self, remote: Remote) -> None:
        await self._changes.until(lambda: self.neighbor_of(remote))

    def join(self, remote: Remote, kept_hash: str) -> Holder:
        self._holders = [*(each for each in self._holders if not each.failed.is_set()), Holder(remote, kept_hash)]
        self._changes.notify()
        return self._holders[-1]

    def connect(self, holder: Holder, avoided: Collection[Holder] = (), may_relay: bool = True) -> None:
        """Gives a holder its source. That has had a source for longer, so there can be no cycle."""
        live = [each for each in self._holders if each.has_source and not each.failed.is_set()]
        busy = [each.source for each in live if not each.is_done]
        able = [each for each in live if each.is_sound and not each.is_slow_to_send and each not in avoided]
        able = [each for each in able if busy.count(each) < FAN_OUT]
        if holder.kept_hash:  # Any other could only send it whole weights.
            able = [each for each in able if each.kept_hash == holder.kept_hash]
        if may_relay and able and sum(each.from_learner for each in live) >= FAN_OUT:
            holder.source = min(able, key=lambda each: each.hops_to_wait)
        holder.from_learner = not holder.source
        holder.has_source = True

    def finish(self, holder: Holder) -> None:
        holder.is_done = True
        if holder.has_source:
            self._quickest_s.setdefault(holder.kept_hash, time.monotonic() - holder.started)
        holder.has_source = True
        self._changes.notify()

    async def until_overdue(self, holder: Holder) -> None:
        """Returns once a holder has taken several times as long as another did for the same bytes."""
        await self._changes.until(lambda: holder.kept_hash in self._quickest_s)
        patience_s = _LEAST_PATIENCE_S + _SLOW_FACTOR * self._quickest_s[holder.kept_hash]
        await asyncio.sleep(holder.started + patience_s - time.monotonic())
