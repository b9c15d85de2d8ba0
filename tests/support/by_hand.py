"""A job's services, each started by the test, so that nothing restarts or kills one behind its back."""

import contextlib
import signal

from tests.support.processes import wait_until
from tests.support.relay import Relay


class ByHand(contextlib.ExitStack):
    def __init__(self, job):
        super().__init__()
        self._job, self._workers = job, []
        job.output.mkdir()

    def orchestrator(self, *overrides, **options):
        return self._job.command("service", "orchestrator", "job.yaml", *overrides, **options)

    def start(self, name, *flags, via=None, **options):
        """`name` is such as "rollout-1"."""
        cluster = via.address if via else self._job.cluster
        command = self._job.command(
            "service", name.partition("-")[0], "--id", name, "--cluster", cluster, *flags, **options
        )
        self._workers.append(command)
        return command

    def start_all(self, *names, **options):
        return [self.start(name, **options) for name in names]

    def relay(self):
        return self.enter_context(contextlib.closing(Relay(self._job.cluster)))

    def stop_workers(self):
        """They must end when asked, and leave nothing."""
        for worker in self._workers:
            worker.process.send_signal(signal.SIGTERM)
        wait_until(lambda: not any(worker.descendants() for worker in self._workers), 60)


def kill(command):
    command.process.kill()
    command.process.wait()
