"""Records which replicas passed verification after a weight sync, and calibrates the probe's tolerance from that.

The probe is a text on which a replica's log-probabilities are compared with the learner's. The whole record is in the
ledger, so no restart of a replica or of the orchestrator loosens a limit or forgives a failure.
"""

import asyncio
import json
import logging
from collections import defaultdict, deque
from pathlib import Path
from typing import Any

from oarlock.records.run_folder import RunFolder, open_ledger
from oarlock.state.ledger import Ledger
from oarlock_common.config.settings import JobSettings
from oarlock_common.tasks import to_the_end
from oarlock_common.weight_sync.probes import ON_LONG_PROBE, is_exact, widest_probe_limit
from oarlock_protos.v1.rollout_pb2 import Verification

log = logging.getLogger(__name__)

_CALIBRATING_STEPS = 5
_NOISE_MULTIPLE = 4
_LEAST_LIMIT = 0.08
_NOISY_STEPS = 2  # This many steps in a row may exceed the job's limit, if within the widest limit.
_REMEMBERED_STEPS = 20  # How many steps a failure counts against a replica.
_RECENT_RECORDS = 4096


class Verifications:
    def __init__(self, ledger: Ledger, settings: JobSettings) -> None:
        self._ledger = ledger
        self._widest = widest_probe_limit(settings)
        self._calibrates = not (is_exact(settings) or settings.rollout.probe_tolerance)
        rollout = settings.rollout
        # Gaps that were measured with other arithmetic say nothing of this job's rounding.
        self._arithmetic = [settings.learner.dtype, rollout.dtype, rollout.vllm.get("kv_cache_dtype", "auto")]
        self._first_gaps: dict[int, float] = {}  # The smallest gap in each of the first steps.
        self._last_gaps: dict[int, float] = {}  # The largest gap in each of the last steps.
        self._failures: dict[str, list[int]] = defaultdict(list)  # Steps, by replica.
        self._passed: set[str] = set()  # Replicas.
        self._known_at_failure: set[str] = set()  # Replicas that had passed before any replica's latest failure.
        self._long_probe_faults: dict[str, str] = {}  # By replica. Only another long probe clears one.
        self._recorded: deque[tuple[str, int, str]] = deque(maxlen=_RECENT_RECORDS)
        self._recording = asyncio.Lock()
        self._read(RunFolder(Path(settings.output_dir)))

    def _read(self, folder: RunFolder) -> None:
        kinds = set()
        with open_ledger(folder) as db:
            for kind, step, detail in db.execute("SELECT kind, step, detail FROM events ORDER BY id"):
                kinds.add(kind)
                if kind == "verified":
                    self._note_pass(step, json.loads(detail))
                elif kind == "rejected":
                    self._note_failure(step, json.loads(detail))
        # The first step with complete verification records. An earlier release may have sampled with older weights.
        self._whole_from = None if "verifying" in kinds else self._ledger.last_logged() + ("weights" in kinds)

    @property
    def job_limit(self) -> float:
        """The probe's tolerance for this job, calibrated on its first weight syncs.

        The smallest of the first gaps sets it, so a fault in any of those syncs cannot loosen it.
        """
        if not (self._calibrates and self._first_gaps):
            return self._widest
        return min(self._widest, max(_LEAST_LIMIT, _NOISE_MULTIPLE * min(self._first_gaps.values())))

    def limit_for(self, replica: str, step: int) -> float:
        """Returns a replica's short-probe tolerance. One reading is noisy, so a clean record earns the widest."""
        earlier = [gap for number, gap in sorted(self._last_gaps.items()) if number < step][-_NOISY_STEPS:]
        persists = len(earlier) == _NOISY_STEPS and min(earlier) > self.job_limit
        # A replica that has failed may come back under another name.
        suspects = [replica] if replica in self._known_at_failure else list(self._failures)
        return self.job_limit if persists or any(self.failures(name, step) for name in suspects) else self._widest

    def long_probe_fault(self, replica: str) -> str | None:
        """Returns why the replica failed its last long probe, if it did."""
        return self._long_probe_faults.get(replica)

    def failures(self, replica: str, step: int) -> int:
        """Counts the replica's recent failures, however many syncs it has passed between them."""
        return sum(failed_at > step - _REMEMBERED_STEPS for failed_at in self._failures[replica])

    async def record_pass(self, replica: str, verification: Verification) -> None:
        version = verification.version
        async with self._recording:
            if (key := (replica, version.step, version.hash)) not in self._recorded:
                await to_the_end(self._record_pass(key, verification))

    async def _record_pass(self, key: tuple[str, int, str], verification: Verification) -> None:
        replica = key[0]
        version = verification.version
        if self._whole_from is not None:
            self._ledger.record_event("verifying", self._whole_from, "")
            self._whole_from = None
        detail = {
            "replica": replica,
            "hash": version.hash,
            "arithmetic": self._arithmetic,
            "compared": verification.compared,
            "gap": verification.gap,
            "limit": verification.limit,
            "long_gap": verification.long_gap,
            "long_limit": verification.long_limit,
            "seconds": round(verification.seconds, 3),
        }
        await self._ledger.write(lambda ledger: ledger.record_event("verified", version.step, json.dumps(detail)))
        self._recorded.append(key)
        if verification.gap > self.job_limit:
            log.warning(
                "%s is %.3g from the learner on the probe at step %d, over the job's limit of %.3g. It will be "
                "rejected if that lasts.",
                *(replica, verification.gap, version.step, self.job_limit),
            )
        self._note_pass(version.step, detail)

    def record_failure(self, replica: str, step: int, reason: str) -> None:
        detail = {"replica": replica, "reason": reason}
        self._ledger.record_event("rejected", step, json.dumps(detail))
        self._recorded = deque((key for key in self._recorded if key[0] != replica), _RECENT_RECORDS)
        self._note_failure(step, detail)

    def _note_failure(self, step: int, detail: dict[str, str]) -> None:
        self._failures[detail["replica"]].append(step)
        self._known_at_failure = set(self._passed)
        if ON_LONG_PROBE in detail["reason"]:
            self._long_probe_faults[detail["replica"]] = detail["reason"]

    def _note_pass(self, step: int, detail: dict[str, Any]) -> None:
        self._passed.add(detail["replica"])
        if detail["long_limit"]:
            self._long_probe_faults.pop(detail["replica"], None)
        if detail["arithmetic"] != self._arithmetic:
            return
        gap = detail["gap"]
        if step in self._first_gaps or len(self._first_gaps) < _CALIBRATING_STEPS:
            self._first_gaps[step] = min(gap, self._first_gaps.get(step, gap))
        self._last_gaps[step] = max(gap, self._last_gaps.get(step, gap))
        self._last_gaps = dict(sorted(self._last_gaps.items())[-_NOISY_STEPS - 1 :])
