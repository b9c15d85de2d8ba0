"""What is to run on Ray, and the record of it in the cluster's folder."""

import contextlib
import json
import os
from pathlib import Path

import xxhash
from pydantic import BaseModel

from oarlock.launch.cluster_file import ClusterSettings
from oarlock.orchestrator.options import OrchestratorOptions
from oarlock_common.files import write_text

SUPERVISOR = "supervisor"
# In the supervisor's environment, and not in its arguments, since it may hold secrets.
RUNTIME_ENV = "OARLOCK_RAY_RUNTIME_ENV"


class Plan(BaseModel):
    cluster: ClusterSettings
    orchestrator: OrchestratorOptions
    gpus: bool
    gcs_address: str


def namespace(home: Path) -> str:
    return f"oarlock-{home.name}-{xxhash.xxh32_hexdigest(os.fsencode(os.path.realpath(home)))}"


class Record:
    """The state file that says that a folder's services are on Ray or, afterward, how they exited."""

    def __init__(self, home: Path) -> None:
        self._path = home / "state" / "ray.json"
        self.results = home / "state" / "ray-results.txt"  # What `oarlock run` prints.

    def read(self) -> dict[str, object]:
        with contextlib.suppress(OSError, ValueError):
            return json.loads(self._path.read_text())
        return {}

    @property
    def address(self) -> str:
        """The Ray cluster's address. Empty if the services have ended."""
        return str(self.read().get("address", ""))

    @property
    def exit_status(self) -> int | None:
        status = self.read().get("exit_status")
        return status if isinstance(status, int) else None

    def begin(self, address: str) -> None:
        write_text(self._path, json.dumps({"format": 1, "address": address}))

    def end(self, exit_status: int) -> None:
        write_text(self._path, json.dumps({"format": 1, "exit_status": exit_status}))
