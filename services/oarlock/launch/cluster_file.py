"""The schema of a cluster file, which configures a long-running cluster (`oarlock up`)."""

import os
from pathlib import Path
from typing import Self

from pydantic import Field, ValidationError, model_validator

from oarlock.jobs.job_file import read_tree
from oarlock.launch.autoscale import Autoscaler
from oarlock.orchestrator.options import OrchestratorOptions
from oarlock_common.config.section import Float, Int, Section
from oarlock_common.errors import InputError


class ClusterSettings(Section):
    state_dir: str | None = Field(default=None, description="The cluster's folder. Unset: `--cluster`, or the default.")
    learners: Int = Field(default=1, ge=0, description="Learners, and so the jobs that can run side by side.")
    rollout: Int = Field(default=1, ge=0, description="Rollout replicas.")
    reward: Int = Field(default=1, ge=0, description="Reward services.")
    gpus_per_learner: Int = Field(default=1, ge=1, description="The most `learner.ranks` that a job may ask for.")
    companions: Int = Field(
        default=0, ge=0, le=2, description="More services for each learner, for `critic.ranks` and `reference.ranks`."
    )
    gpus_per_companion: Int = Field(default=1, ge=1, description="The most ranks of an auxiliary model.")
    gpus_per_replica: Int = Field(default=1, ge=1, description="The largest `rollout.tensor_parallel_size` of a job.")
    host: str = Field(default="127.0.0.1", description="The IPv4 address on which the services listen.")
    port: Int = Field(default=0, ge=0, le=65535, description="The orchestrator's gRPC port. 0 takes a free one.")
    metrics_port: Int = Field(
        default=0, ge=0, le=65535, description="The orchestrator's HTTP port. 0 takes a free one."
    )
    credentials: str | None = Field(default=None, description="A folder from `oarlock credentials`.")
    insecure: bool = Field(default=False, description="Listen beyond loopback without credentials.")
    lease_s: Float = Field(default=30, ge=1, description="A service that is silent for so long is lost.")
    log_mb: Float = Field(default=50, gt=0, description="Past this size, a log starts again. One older part is kept.")
    max_rollout: Int | None = Field(default=None, ge=1, le=4095, description="Scale replicas by need, up to so many.")
    min_rollout: Int = Field(default=1, ge=1, description="The fewest replicas that scaling by need leaves.")
    ray: str | None = Field(default=None, description="A Ray cluster to run on: `auto`, or HOST:PORT.")
    learner_nodes: Int = Field(default=1, ge=1, description="On Ray, each learner's nodes.")
    gpus: bool | None = Field(default=None, description="On Ray, whether learners and replicas ask for GPUs.")
    gpus_per_reward: Float = Field(
        default=0, ge=0, description="For a reward model. Without Ray, any number sets the last GPU aside for all."
    )
    cpus_per_learner: Float = Field(default=1, gt=0, description="On Ray, a learner's CPUs on each of its nodes.")
    cpus_per_replica: Float = Field(default=1, ge=0, description="On Ray, a replica's CPUs.")
    cpus_per_reward: Float = Field(default=1, ge=0, description="On Ray, a reward service's CPUs.")

    @model_validator(mode="after")
    def _bounds_agree(self) -> Self:
        if self.max_rollout and self.max_rollout < self.min_rollout:
            raise ValueError("max_rollout is less than min_rollout")
        return self

    @property
    def counts(self) -> dict[str, int]:
        return {"learner": self.learners, "rollout": self.rollout, "reward": self.reward}

    @property
    def services(self) -> dict[str, int]:
        """The number of services, by role. Each learner node and each auxiliary model (`companions`) counts as one."""
        return self.counts | {"learner": self.learners * (self.learner_nodes + self.companions)}

    def orchestrator_options(self) -> OrchestratorOptions:
        shared = {"state_dir", "host", "port", "metrics_port", "insecure", "lease_s"}
        return OrchestratorOptions(**self.model_dump(include=shared, exclude_none=True))

    def autoscaler(self) -> Autoscaler | None:
        return Autoscaler(self.min_rollout, self.max_rollout) if self.max_rollout else None


def load_cluster(path: Path | None, ray: str | None = None) -> ClusterSettings:
    """Reads and validates a cluster file. Paths in the result are absolute, taken from the working directory."""
    try:
        settings = ClusterSettings.model_validate(read_tree(path) if path else {})
    except ValidationError as error:
        problem = error.errors()[0]
        name = ".".join(map(str, problem["loc"]))
        if problem["type"] == "extra_forbidden":
            known = ", ".join(ClusterSettings.model_fields)
            raise InputError(f"{path}: {name} is not a cluster setting. They are: {known}.") from None
        reason = problem["msg"].removeprefix("Input ").removeprefix("Value error, ").partition(", unable")[0]
        detail = f"{name} {reason}; got {problem['input']!r:.80}" if name else reason
        raise InputError(f"{path}: {detail}.") from None
    settings = settings.model_copy(update={"ray": ray or settings.ray})
    if settings.learner_nodes > 1 and not settings.ray:
        raise InputError(f"{path}: learner_nodes needs Ray. Set `ray`, or start the nodes with `oarlock service`.")
    paths = settings.model_dump(include={"state_dir", "credentials"}, exclude_none=True)
    return settings.model_copy(update={k: os.path.abspath(os.path.expanduser(v)) for k, v in paths.items()})
