"""Which address a machine gives out. Each case has a host name and a network of its own, which leads nowhere."""

import json
import shutil
import socket
import subprocess
import sys

import pytest

from oarlock_common.errors import InputError
from oarlock_common.serving import network

ASK = """
import json, sys
from oarlock_common import network
from oarlock_common.errors import InputError

try:
    meeting = network.meeting_address(sys.argv[1])
except InputError as error:
    meeting = str(error)
print(json.dumps([network.reachable_address(sys.argv[1]), network.interface_of(sys.argv[1]), meeting]))
"""


def interface(name, address):
    return (
        f"ip link add {name} up type veth peer name {name}-end; ip link set {name}-end up; "
        f"ip address add {address}/24 dev {name}"
    )


DOCKER = interface("docker0", "198.51.100.1")
FIRST = interface("eth0", "192.0.2.7")
SECOND = interface("ib0", "203.0.113.7")


@pytest.fixture
def ask(tmp_path):
    unshare = ["unshare", "--net", "--uts", "--mount"]
    if not shutil.which("ip") or subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("needs iproute2, and the right to make namespaces")

    def answers(host, *commands, named="127.0.1.1"):
        (hosts := tmp_path / "hosts").write_text(f"127.0.0.1 localhost\n{named} node\n")
        steps = ["hostname node", f"mount --bind {hosts} /etc/hosts", "ip link set lo up", *commands, 'exec "$@"']
        command = [*unshare, "sh", "-ec", "; ".join(steps), "sh", sys.executable, "-c", ASK, host]
        return json.loads(subprocess.check_output(command))

    return answers


def test_a_name_that_resolves_to_loopback_gives_way_to_the_default_route(ask):
    assert ask("0.0.0.0", DOCKER, FIRST, SECOND, "ip route add default dev ib0") == [
        "203.0.113.7",
        "ib0",
        "203.0.113.7",
    ]


def test_with_no_default_route_a_container_bridge_is_passed_over(ask):
    assert ask("0.0.0.0", DOCKER, FIRST) == ["192.0.2.7", "eth0", "192.0.2.7"]


def test_a_name_that_resolves_to_an_interface_is_believed(ask):
    found = ask("0.0.0.0", FIRST, SECOND, "ip route add default dev eth0", named="203.0.113.7")
    assert found == ["203.0.113.7", "ib0", "203.0.113.7"]


@pytest.mark.parametrize(("host", "why"), [("0.0.0.0", "has no other address"), ("node", "node resolves to it")])
def test_a_learner_of_several_nodes_refuses_loopback_that_was_not_asked_for(ask, host, why):
    _, name, refusal = ask(host, DOCKER)
    assert name == "lo" and why in refusal and "own address with --host" in refusal


def test_nodes_on_one_machine_may_ask_for_loopback(ask):
    assert ask("127.0.0.1", FIRST) == ["127.0.0.1", "lo", "127.0.0.1"]


def test_free_ports_differ_and_are_not_those_that_the_kernel_gives_out():
    ports = {network.free_port() for _ in range(500)}
    assert len(ports) == 500 and all(1024 <= port < 32768 for port in ports)


def test_a_port_in_use_is_passed_over(monkeypatch):
    first, second = network.free_port(), network.free_port()
    monkeypatch.setattr(network, "_ports_to_try", lambda: [first, second])
    with socket.create_server(("127.0.0.3", first)):
        assert network.free_port("127.0.0.3") == second
        with socket.create_server(("127.0.0.3", second)), pytest.raises(InputError, match="Cannot listen on 127"):
            network.free_port("127.0.0.3")
