"""The orchestrator's start-up options."""

from pathlib import Path

from oarlock_common.config.settings import JobSettings
from oarlock_common.serving.service import ServiceOptions

ORCHESTRATOR_LOCK = "orchestrator.lock"  # In the state folder.


class OrchestratorOptions(ServiceOptions, frozen=True):
    # Either a standing cluster's state folder, or a single job, whose run folder then holds the state.
    state_dir: str = ""
    job: JobSettings | None = None
    allow_changes: bool = False
    planned: bool = False  # The launcher has chosen the one job's unset settings, and started the services to suit.
    lease_s: float = 30
    supervised: bool = False  # A supervisor carries out `oarlock scale`.
    restarted: bool = False  # The supervisor restarted it, so the single job continues as submitted.

    @property
    def lease(self) -> float:
        """The length of a service's lease, in seconds."""
        return self.job.timeouts.lease_s if self.job else self.lease_s

    @property
    def home(self) -> Path:
        return Path(self.job.output_dir if self.job else self.state_dir)
