"""Which checkpoints a run keeps, and which it resumes from."""

import asyncio
import logging
from collections.abc import Sequence

from oarlock.orchestrator.learner import Learner
from oarlock.orchestrator.store import RunStore
from oarlock.run_folder import step_of
from oarlock_common.errors import DamagedError
from oarlock_common.files import remove
from oarlock_common.settings import CheckpointSettings
from oarlock_protos.v1.common_pb2 import Job
from oarlock_protos.v1.learner_pb2 import LoadLearnerReply

log = logging.getLogger(__name__)


class Checkpoints:
    def __init__(self, settings: CheckpointSettings, store: RunStore, learner: Learner, goal: tuple[str, int]) -> None:
        self._settings, self._store, self._learner, self._goal = settings, store, learner, goal
        self._ledger, self._folder = store.ledger, store.folder

    async def load_newest(self, job: Job, probe_ids: list[int]) -> LoadLearnerReply:
        """A damaged one is passed over if there is an older. With none sound, it raises and never starts afresh."""
        *older, step = self._ledger.checkpoints() or [0]
        log.info("Loading %s", f"the checkpoint of step {step}" if step else "the model")
        try:
            return await self._learner.load(job, probe_ids, self._folder.checkpoint(step) if step else None, step)
        except DamagedError as error:
            if not older or not self._store.batches.path(older[-1] + 1).exists():  # The best may be too old.
                raise
            log.warning("%s The one before it is used instead.", error)
            self._ledger.keep_checkpoints(older)
            return await self.load_newest(job, probe_ids)

    def best(self, steps: Sequence[int]) -> int | None:
        """The one of `steps` with the best evaluation, the earliest on a tie. None unless the best is to be kept."""
        name, sign = self._goal
        evaluations = self._store.comparable_evaluations() if self._settings.keep_best else []
        scores = {e["step"]: sign * e[name] for e in evaluations if e["step"] in steps and e[name] is not None}
        return max(scores, key=lambda step: scores[step], default=None)

    async def save(self, step: int) -> None:
        """Nothing is removed until the new one is in the ledger."""
        if step not in self._ledger.checkpoints():
            await self._learner.save(step, self._folder.checkpoint(step))
        steps = sorted({*self._ledger.checkpoints(), step})
        newest, best = steps[-self._settings.keep :], self.best(steps)
        self._ledger.keep_checkpoints([*newest, best] if best else newest)
        await asyncio.to_thread(self._prune, self._ledger.checkpoints(), newest[0], best)

    def _prune(self, kept: list[int], oldest_recent: int, best: int | None) -> None:
        remove(self._folder.best_checkpoint)
        if best:
            self._folder.best_checkpoint.symlink_to(self._folder.checkpoint(best).name)
        for path in list(self._folder.checkpoints.iterdir()):
            if path.name.startswith(".step-") or step_of(path) not in (None, *kept):  # The first were cut short.
                remove(path)
        self._store.batches.prune(oldest_recent)
