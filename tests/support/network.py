"""Hosts in network namespaces of the test's own, joined by a bridge in one more. No packet can leave them."""

import contextlib
import shutil
import subprocess
import uuid

import pytest


def _ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


class Network(contextlib.ExitStack):
    def __init__(self, *hosts):
        super().__init__()
        self._prefix, self._hosts = f"oarlock-{uuid.uuid4().hex[:6]}-", hosts
        if not shutil.which("ip") or subprocess.run(["unshare", "-n", "true"], capture_output=True).returncode:
            pytest.skip("needs iproute2, and the right to make network namespaces")
        for name in ("switch", *hosts):
            _ip("netns", "add", self._prefix + name)
            self.callback(_ip, "netns", "delete", self._prefix + name)
        self._switch("add", "bridge0", "up", "type", "bridge")
        for host in hosts:
            other_end = ("peer", "name", "eth0", "netns", self._prefix + host)
            self._switch("add", "name", host, "up", "type", "veth", *other_end)
            _ip("-n", self._prefix + host, "address", "add", f"{self.address(host)}/24", "dev", "eth0")
            for device in ("lo", "eth0"):
                _ip("-n", self._prefix + host, "link", "set", device, "up")
            # By this a program finds its own address. It leads only to the bridge.
            _ip("-n", self._prefix + host, "route", "add", "default", "dev", "eth0")
            self.connect(host)

    def _switch(self, *arguments):
        _ip("-n", self._prefix + "switch", "link", *arguments)

    def address(self, host):
        return f"192.0.2.{self._hosts.index(host) + 1}"

    def on(self, host):
        """The words that run a command there."""
        return "ip", "netns", "exec", self._prefix + host

    def connect(self, host):
        self._switch("set", "dev", host, "master", "bridge0")

    def cut_off(self, host):
        """Its packets vanish, and no connection is closed."""
        self._switch("set", "dev", host, "nomaster")
