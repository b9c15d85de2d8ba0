"""This machine's IPv4 addresses and ports. They are read from the kernel, and no other machine is contacted."""

import contextlib
import fcntl
import functools
import ipaddress
import itertools
import random
import socket
import struct
from collections.abc import Iterator
from pathlib import Path

from oarlock_common.errors import InputError

_EVERY_ADDRESS = "0.0.0.0"
_PORTS = range(20_000, 30_000)  # Above those of Ray's workers, and below Kubernetes' node ports.
_SIOCGIFFLAGS = 0x8913
_SIOCGIFADDR = 0x8915
_UP_AND_RUNNING = 0x41
# Bridges of containers and virtual machines, whose addresses mean nothing to another machine.
_LOCAL_BRIDGES = ("docker", "br-", "virbr", "lxcbr", "lxdbr", "podman", "cni")


def reachable_address(host: str) -> str:
    """The address at which others find a service that was told to listen on `host`.

    For 0.0.0.0 it is that of the machine's name. Debian and Ubuntu resolve that name to 127.0.1.1, so then it is the
    address of the interface that leads to other machines, and loopback only if there is none.
    """
    if host != _EVERY_ADDRESS:
        return socket.gethostbyname(host)
    with contextlib.suppress(OSError):
        if not _is_loopback(named := socket.gethostbyname(socket.gethostname())):
            return named
    addresses = _interface_addresses()
    outward = [*_default_route_interfaces(), *(name for name in addresses if not name.startswith(_LOCAL_BRIDGES))]
    return next((addresses[name] for name in outward if name in addresses and name != "lo"), "127.0.0.1")


def meeting_address(host: str) -> str:
    """Returns the rendezvous address of a multi-node learner. It is loopback only if `host` explicitly is."""
    address = reachable_address(host)
    if _is_loopback(address) and host not in (address, "localhost"):
        why = "this machine has no other address" if host == _EVERY_ADDRESS else f"{host} resolves to it here"
        raise InputError(
            f"The learner's nodes would meet at {address}, which no other machine can reach: {why}. Give each node's "
            "own address with --host, such as the first from `hostname -I`, or 127.0.0.1 if all are on one machine."
        )
    return address


def interface_of(host: str) -> str:
    """The name of the interface that has `host`'s address, which is what gloo and NCCL ask for."""
    if _is_loopback(address := reachable_address(host)):
        return "lo"
    for name, own in _interface_addresses().items():
        if own == address:
            return name
    raise InputError(f"No network interface has {address} as its first address. Give one that does with --host.")


def free_port(host: str = "127.0.0.1") -> int:
    """Returns a port that is free now, for a server that binds it later, or binds it again after a restart.

    It is below Linux's ephemeral ports, any of which the kernel may give to another process's socket meanwhile.
    """
    for port in itertools.islice(_ports_to_try(), 100):
        with contextlib.suppress(OSError), socket.create_server((host, port)):
            return port
    raise InputError(f"Cannot listen on {host} at ports {_PORTS[0]} to {_PORTS[-1]}. Is the address this machine's?")


@functools.cache
def _ports_to_try() -> Iterator[int]:
    """Returns the ports in an order of this process's own, so that it does not pick one twice."""
    return itertools.cycle(random.SystemRandom().sample(_PORTS, len(_PORTS)))


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _interface_addresses() -> dict[str, str]:
    """Returns the first IPv4 address of each interface that is up, by interface name."""
    addresses = {}
    with socket.socket() as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                request = struct.pack("256s", name.encode())
                [flags] = struct.unpack_from("H", fcntl.ioctl(probe, _SIOCGIFFLAGS, request), 16)
                if flags & _UP_AND_RUNNING == _UP_AND_RUNNING:
                    addresses[name] = socket.inet_ntoa(fcntl.ioctl(probe, _SIOCGIFADDR, request)[20:24])
    return addresses


def _default_route_interfaces() -> list[str]:
    """The interfaces that have a default route, the kernel's first choice first."""
    try:
        header, *lines = (line.split() for line in Path("/proc/net/route").read_text().splitlines())
    except (OSError, ValueError):
        return []
    routes = [dict(zip(header, line, strict=False)) for line in lines]
    defaults = [route for route in routes if route["Destination"] == route["Mask"] == "00000000"]
    return [route["Iface"] for route in sorted(defaults, key=lambda route: int(route["Metric"]))]
