"""A real Ray cluster whose nodes are network namespaces of this machine, with no way out of them."""

import contextlib
import json
import secrets
import sys
import tempfile
from pathlib import Path

from tests.support.network import Network
from tests.support.processes import OARLOCK, ROOT, wait_until

RAY = str(Path(sys.executable).with_name("ray"))
_SMALL = ("--object-store-memory=80000000", "--block")


class RayNodes(contextlib.ExitStack):
    def __init__(self, job, processes, environment=None):
        super().__init__()
        self._job, self._processes = job, processes
        self.network = self.enter_context(Network("head", "a", "b", "c"))
        self._temp = self.enter_context(tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True))
        self.callback(processes.__exit__)
        self.address = f"{self.network.address('head')}:6379"
        self._environment = {
            **(environment or {}),
            "PYTHONPATH": str(ROOT),
            "PATH": f"{Path(sys.executable).parent}:/usr/sbin:/usr/bin:/sbin:/bin",
            "HOME": self._temp,
            "RAY_TMPDIR": self._temp,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1",
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
            "OMP_WAIT_POLICY": "passive",  # All the nodes share this machine's cores.
        }
        # Without it, a head asks cloud metadata addresses where it is.
        Path(self._temp, "ray_bootstrap_config.yaml").write_text("cluster_name: test\n")

    def start(self, node, *flags, cpus=0):
        role = ["--head", "--port=6379"] if node == "head" else [f"--address={self.address}"]
        own = f"--node-ip-address={self.network.address(node)}"
        command = self.run(RAY, "start", *role, own, f"--num-cpus={cpus}", *_SMALL, *flags, node=node)
        command.wait_for(lambda: "Ray runtime started" in command.stdout)

    def run(self, *arguments, node="head"):
        environment = {**self._environment, "TEST_NODE": node, "PYTHONUNBUFFERED": "1"}
        return self._processes.start(*self.network.on(node), *arguments, env=environment, cwd=self._job.folder)

    def oarlock(self, *arguments):
        return self.run(OARLOCK, *arguments)

    def services(self, *flags):
        command = self.oarlock("status", "--json", *flags)
        return {} if command.process.wait() else {each["id"]: each for each in json.loads(command.stdout)["services"]}

    def node_of(self, service):
        return next(n for n in ("head", "a", "b", "c") if service["address"].startswith(f"{self.network.address(n)}:"))

    def processes_on(self, node=None):
        found = []
        for process in self._processes.alive():
            with contextlib.suppress(Exception):
                if node in (None, process.environ().get("TEST_NODE")):
                    found.append((process, " ".join(process.cmdline())))
        return found

    def kill(self, node):
        """As a power cut would: nothing on it gets to close a connection."""
        self.network.cut_off(node)
        for process, _ in self.processes_on(node):
            with contextlib.suppress(Exception):
                process.kill()

    def wait_until_oarlock_has_gone(self):
        wait_until(lambda: not [line for _, line in self.processes_on() if "-m oarlock" in line or "Keeper" in line])
