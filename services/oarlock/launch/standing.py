"""A standing cluster on this machine: its supervisor's process, and starting and stopping that."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

from oarlock.client import Client
from oarlock.launch import roles
from oarlock.launch.cluster_file import ClusterSettings
from oarlock.launch.placement import Layout
from oarlock.launch.supervisor import Supervisor
from oarlock.orchestrator.options import OrchestratorOptions
from oarlock_common.environment import child_environment, python_module
from oarlock_common.errors import InputError, OarlockError, UnavailableError
from oarlock_common.files import Lock, writing
from oarlock_common.service import bind_address, run_process

# Starts the supervisor again if a signal kills it, once its services have had the time to end.
_KEEPER = 'while "$@"; status=$?; [ $status -gt 128 ]; do sleep 6; done; exit $status'
_START_S = 300


def supervisor_pid(folder: Path) -> int | None:
    return Lock.owner(_lock_file(folder))


def _lock_file(folder: Path) -> Path:
    return folder / "state" / "supervisor.lock"


def _counts(settings: ClusterSettings) -> dict[str, int]:
    return {"learner": settings.learners, "rollout": settings.rollout, "reward": settings.reward}


def _plan(settings: ClusterSettings) -> Supervisor:
    """Refuses what it can before anything starts."""
    options = OrchestratorOptions(**settings.model_dump(include={"state_dir", "host", "port", "insecure", "lease_s"}))
    bind_address(options)
    for role, count in {"orchestrator": 1, **_counts(settings)}.items():
        if count:
            roles.require_libraries(role)
    for name in ("state", "logs"):
        try:
            (options.home / name).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot write to {options.home}: {error.strerror}. Choose another folder.") from None
    layout = Layout(_counts(settings), settings.gpus_per_learner, settings.gpus_per_replica)
    return Supervisor(options, layout, settings.log_mb)


async def supervise(settings: ClusterSettings) -> int:
    supervisor, folder = _plan(settings), Path(settings.state_dir or "")
    for _ in range(20):  # Whoever asks if the cluster is up holds the lock for a moment.
        with contextlib.suppress(BlockingIOError), contextlib.closing(Lock(_lock_file(folder))):
            status = await supervisor.run()
            return 0 if status > 128 else status
        time.sleep(0.05)
    raise InputError(f"A cluster is already up in {folder}.")


def start(settings: ClusterSettings) -> None:
    """In the background, in a session of its own. Returns when the services have registered."""
    _plan(settings)
    folder = Path(settings.state_dir or "")
    logs = folder / "logs"
    if not settings.port:  # Chosen here, so that the address outlasts a restart of the supervisor.
        with socket.create_server(("127.0.0.1", 0)) as probe:
            settings = settings.model_copy(update={"port": probe.getsockname()[1]})
    command = ["/bin/sh", "-c", _KEEPER, "oarlock-keeper", *python_module(__spec__.name, settings.model_dump_json())]
    with writing(logs), (logs / "supervisor.log").open("ab") as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        keeper = subprocess.Popen(command, env=child_environment(), start_new_session=True, **streams)  # type: ignore[call-overload]
    deadline = time.monotonic() + _START_S
    while not _is_up(folder, _counts(settings)):
        if keeper.poll() is not None:
            kind = InputError if keeper.returncode == 2 else OarlockError
            raise kind(f"The cluster did not start. {_last_error(logs)}\nIts logs are in {logs}.")
        if time.monotonic() > deadline:
            raise OarlockError(f"Not all of the cluster's services have come up. See {logs}, or run `oarlock down`.")
        time.sleep(0.1)


def _is_up(folder: Path, counts: dict[str, int]) -> bool:
    with contextlib.suppress(UnavailableError), Client(folder, timeout_s=2, patience_s=0) as client:
        found = Counter(service.role for service in client.services())
        return bool(supervisor_pid(folder)) and Counter(counts | client.replica_counts()) <= found
    return False


def _last_error(logs: Path) -> str:
    lines = [line for path in logs.glob("*.log") for line in path.read_text(errors="replace").splitlines()[-3:]]
    return max((line for line in lines if " ERROR " in line), default="").partition(" ERROR ")[2]


def stop(folder: Path) -> None:
    """Returns when every process has ended."""
    if pid := supervisor_pid(folder):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)
    while supervisor_pid(folder):
        time.sleep(0.1)


if __name__ == "__main__":
    run_process(lambda: supervise(ClusterSettings.model_validate_json(sys.argv[1])))
