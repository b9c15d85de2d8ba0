"""How an orchestrator is started."""

from pathlib import Path

from oarlock_common.config.settings import JobSettings
from oarlock_common.serving.service import ServiceOptions

ORCHESTRATOR_LOCK = "orchestrator.lock"  # In the state folder.


class OrchestratorOptions(ServiceOptions, frozen=True):
    # A standing cluster's folder; or else one job, whose run folder serves as that.
    state_dir: str = ""
    job: JobSettings | None = None
    allow_changes: bool = False
    planned: bool = False  # The launcher has chosen the one job's unset settings, and started the services to suit.
    lease_s: float = 30
    supervised: bool = False  # Something acts on `oarlock scale`.
    restarted: bool = False  # By that supervisor, so the one job goes on as it was submitted.

    @property
    def lease(self) -> float:
        """In seconds."""
        return self.job.timeouts.lease_s if self.job else self.lease_s

    @property
    def home(self) -> Path:
        return Path(self.job.output_dir if self.job else self.state_dir)
