"""How a service or a command finds the orchestrator."""

import json
import os
import re
from dataclasses import asdict, dataclass
from pathlib import Path

from oarlock_common.errors import InputError, UnavailableError
from oarlock_common.files import write_text

# Exists in a cluster's folder, or in a run folder, for as long as an orchestrator is using that folder.
ADDRESS_FILE = "cluster.json"


@dataclass(frozen=True)
class Announcement:
    """The contents of cluster.json: where a folder's orchestrator listens."""

    address: str
    pid: int
    metrics_port: int = 0
    tls: bool = False
    job: str = ""  # In a run folder, the id of its job.

    def write(self, folder: Path) -> None:
        write_text(folder / ADDRESS_FILE, json.dumps({"format": 1, **asdict(self)}))


def announced(folder: Path) -> Announcement | None:
    try:
        entry = json.loads((folder / ADDRESS_FILE).read_text())
        return Announcement(**{name: entry[name] for name in Announcement.__dataclass_fields__ if name in entry})
    except (OSError, ValueError, TypeError):
        return None


def default_folder() -> Path:
    """Returns the folder of the cluster that commands use unless another is named."""
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "oarlock" / "cluster"


def is_address(cluster: str) -> bool:
    return bool(re.fullmatch(r"[^/\s]+:\d+", cluster)) and not Path(cluster).is_dir()


def orchestrator_address(cluster: str) -> str:
    """Returns the orchestrator's HOST:PORT. `cluster` is HOST:PORT, a cluster's folder or a run folder."""
    if is_address(cluster):
        return cluster
    if not Path(cluster).is_dir():
        raise InputError(f"{cluster!r} is neither a folder nor HOST:PORT. Check --cluster or OARLOCK_CLUSTER.")
    if entry := announced(Path(cluster)):
        return entry.address
    raise UnavailableError(f"No job is running in {cluster}, and no cluster.")
