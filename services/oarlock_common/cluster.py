"""How a service or a command finds the orchestrator."""

import json
import re
from pathlib import Path

from oarlock_common.errors import InputError, UnavailableError
from oarlock_common.files import write_text

# Lies in a run folder for as long as its orchestrator runs.
ADDRESS_FILE = "cluster.json"


def announce(run_folder: Path, address: str, pid: int) -> None:
    write_text(run_folder / ADDRESS_FILE, json.dumps({"format": 1, "address": address, "pid": pid}))


def announced(run_folder: Path) -> tuple[str, int] | None:
    """The address and process id of the folder's orchestrator, if one has announced itself."""
    try:
        entry = json.loads((run_folder / ADDRESS_FILE).read_text())
        return entry["address"], entry["pid"]
    except (OSError, ValueError, KeyError, TypeError):
        return None


def orchestrator_address(cluster: str) -> str:
    """`cluster` is HOST:PORT or a run folder."""
    if Path(cluster).is_dir():
        if entry := announced(Path(cluster)):
            return entry[0]
        raise UnavailableError(f"No job is running in {cluster}.")
    if not re.fullmatch(r"[^/\s]+:\d+", cluster):
        raise InputError(f"{cluster!r} is neither a run folder nor HOST:PORT. Check --cluster or OARLOCK_CLUSTER.")
    return cluster
