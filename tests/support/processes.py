"""Runs the real command, and keeps track of every process that descends from it."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[2]
# So that commands run this checkout's code, also where the environment has another checkout installed.
PYTHON_PATH = os.pathsep.join(str(ROOT / name) for name in ("", "learner", "protos", "reward", "rollout", "services"))
SHARED = ROOT.parent / "shared"
OARLOCK = str(Path(sys.executable).with_name("oarlock"))
WAIT_S = int(os.environ.get("TEST_WAIT_S", 300))  # Lower it to see a test that hangs fail sooner.
FAKE_ENGINES = {
    "OARLOCK_LEARNER_ENGINE": "tests.support.fakes:FakeLearner",
    "OARLOCK_ROLLOUT_ENGINE": "tests.support.fakes:FakeRollout",
}


def wait_until(condition, timeout_s=WAIT_S):
    """Returns the condition's first true value. The limit only keeps a failure from hanging."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return value


class Command:
    def __init__(self, arguments, environment, cwd, **streams):
        self._files = {name: tempfile.TemporaryFile("a+b") for name in ("stdout", "stderr")}  # noqa: SIM115
        self.process = subprocess.Popen(
            list(map(str, arguments)), env=environment, cwd=cwd, start_new_session=True, **(self._files | streams)
        )

    def _read(self, name):
        descriptor = self._files[name].fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")

    @property
    def stdout(self):
        return self._read("stdout")

    @property
    def stderr(self):
        return self._read("stderr")

    def wait_for(self, condition):
        """Like `wait_until`, but fails at once if the command ends first."""

        def check():
            ended = self.process.poll() is not None
            value = condition()
            assert value or not ended, self.stderr
            return value

        return wait_until(check, 3 * WAIT_S)

    def finish(self, status=0):
        assert self.process.wait(5 * WAIT_S) == status, self.stderr
        assert "Traceback" not in self.stderr
        return self

    def descendants(self):
        """Those still alive. Each command has a session of its own, which orphans keep."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if os.getsid(process.pid) == self.process.pid and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found


class Processes(contextlib.AbstractContextManager):
    def __init__(self):
        self._commands, self._mark = [], uuid.uuid4().hex

    def start(self, *arguments, env=None, cwd=None, **streams):
        inherited = {k: v for k, v in os.environ.items() if k not in ("OARLOCK_CLUSTER", "OARLOCK_CREDENTIALS")}
        environment = {**inherited, "PYTHONPATH": PYTHON_PATH, "TEST_MARK": self._mark, **(env or {})}
        self._commands.append(Command(arguments, environment, cwd, **streams))
        return self._commands[-1]

    def oarlock(self, *arguments, wrapper=(), **options):
        return self.start(*wrapper, OARLOCK, *arguments, **options)

    def alive(self):
        """All that were started here, even if they have left their command's session."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("TEST_MARK") == self._mark:
                    found.append(process)
        return found

    def __exit__(self, *_):
        for process in self.alive():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        for command in self._commands:
            for process in command.descendants():
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            command.process.wait()
