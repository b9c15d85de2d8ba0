"""Faults that fire at named points of the code, once each, in whichever of the test's processes gets there first."""

import json
import os
import select
import signal
import sqlite3
import time
from dataclasses import dataclass
from pathlib import Path

from tests.support.processes import wait_until


def hook(point, **details):
    """In the service. Returns the action of a fault that the caller must carry out itself."""
    folder = os.environ.get("FAULTS")
    for path in sorted(Path(folder).glob(f"{point}.*.armed")) if folder else ():
        try:
            rule = json.loads(path.read_text())
            if not rule["when"].items() <= details.items():
                continue
            path.rename(path.with_suffix(".claimed"))
        except (FileNotFoundError, ValueError):
            continue
        path.with_suffix(".pid").write_text(str(os.getpid()))  # Another process may still be reading the rule's file.
        path.with_suffix(".pid").rename(path.with_suffix(".fired"))
        return _act(rule["action"], path.with_suffix(".released"), details)
    return None


def timing_hook(point, **details):
    """Also notes in the journal when the orchestrator passes the points of a step."""
    if point in ("group_stored", "logged", "committed"):
        with open(os.environ["FAKE_JOURNAL"], "a") as journal:
            journal.write(json.dumps({"event": point, "step": details["step"], "at": time.time()}) + "\n")
    return hook(point, **details)


def _act(action, released, details):
    if action == "nudge weights":
        next(details["model"].parameters()).data[5, 0] += 0.01
    if action == "kill service":
        os.kill(os.getppid(), signal.SIGKILL)
    if action in ("kill", "kill service", "stop"):
        os.kill(os.getpid(), signal.SIGSTOP if action == "stop" else signal.SIGKILL)
    while action == "hold" and not released.exists():
        select.select([], [], [], 0.02)  # time.sleep fails under libfaketime.
    if error := {
        "no space": OSError(28, "No space left on device"),
        "database full": sqlite3.OperationalError("database or disk is full"),
        "no memory": MemoryError(),
        "raise": RuntimeError("an injected error"),
    }.get(action):
        raise error
    return action


@dataclass
class Fault:
    path: Path

    def fired(self):
        """The id of the process in which it did."""
        path = self.path.with_suffix(".fired")
        return path.exists() and int(path.read_text())

    def wait(self):
        return wait_until(self.fired)

    def release(self):
        self.path.with_suffix(".released").touch()


class Faults:
    def __init__(self, folder):
        folder.mkdir(exist_ok=True)
        self._folder, self.all = folder, []
        self.environment = {"FAULTS": str(folder), "OARLOCK_FAULT_HOOK": f"{__name__}:hook"}

    def at(self, point, action, **when):
        """Several at one point fire in the order in which they were set, one each time that it is reached."""
        self.all.append(fault := Fault(self._folder / f"{point}.{len(self.all):04}.armed"))
        fault.path.write_text(json.dumps({"action": action, "when": when}))
        return fault
