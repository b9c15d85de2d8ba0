"""The schema of a standing cluster's file."""

import os
from pathlib import Path

from pydantic import Field, ValidationError

from oarlock.job_file import read_tree
from oarlock_common.errors import InputError
from oarlock_common.settings import Float, Int, Section


class ClusterSettings(Section):
    state_dir: str | None = Field(default=None, description="The cluster's folder. Unset: `--cluster`, or the default.")
    learners: Int = Field(default=1, ge=0, description="Learners, and so the jobs that can run side by side.")
    rollout: Int = Field(default=1, ge=0, description="Rollout replicas.")
    reward: Int = Field(default=1, ge=0, description="Reward services.")
    gpus_per_learner: Int = Field(default=1, ge=1, description="The most `learner.ranks` that a job may ask for.")
    gpus_per_replica: Int = Field(default=1, ge=1, description="The most `rollout.tensor_parallel_size`, likewise.")
    host: str = Field(default="127.0.0.1", description="The IPv4 address on which the services listen.")
    port: Int = Field(default=0, ge=0, le=65535, description="The orchestrator's. 0 takes a free one.")
    credentials: str | None = Field(default=None, description="A folder from `oarlock credentials`.")
    insecure: bool = Field(default=False, description="Listen beyond loopback without credentials.")
    lease_s: Float = Field(default=30, ge=1, description="A service that is silent for so long is lost.")
    log_mb: Float = Field(default=50, gt=0, description="Past this size, a log starts again. One older part is kept.")


def load_cluster(path: Path | None) -> ClusterSettings:
    """Paths in the result are absolute, taken from the working directory."""
    try:
        settings = ClusterSettings.model_validate(read_tree(path) if path else {})
    except ValidationError as error:
        problem = error.errors()[0]
        name = ".".join(map(str, problem["loc"]))
        if problem["type"] == "extra_forbidden":
            known = ", ".join(ClusterSettings.model_fields)
            raise InputError(f"{path}: {name} is not a cluster setting. They are: {known}.") from None
        reason = problem["msg"].removeprefix("Input ").removeprefix("Value error, ").partition(", unable")[0]
        raise InputError(f"{path}: {name} {reason}; got {problem['input']!r:.80}.") from None
    paths = settings.model_dump(include={"state_dir", "credentials"}, exclude_none=True)
    return settings.model_copy(update={k: os.path.abspath(os.path.expanduser(v)) for k, v in paths.items()})
