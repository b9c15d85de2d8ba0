"""This machine's IPv4 addresses and ports."""

import contextlib
import fcntl
import ipaddress
import socket
import struct

from oarlock_common.errors import InputError

_SIOCGIFADDR = 0x8915


def reachable_address(host: str) -> str:
    """At which others find a service that was told to listen on `host`."""
    return socket.gethostbyname(socket.gethostname() if host == "0.0.0.0" else host)


def interface_of(host: str) -> str:
    """Its name, which is what gloo and NCCL ask for."""
    if ipaddress.ip_address(address := reachable_address(host)).is_loopback:
        return "lo"
    with socket.socket() as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
                if socket.inet_ntoa(reply[20:24]) == address:
                    return name
    raise InputError(f"No network interface has {address} as its first address. Give one that does with --host.")


def free_port(host: str) -> int:
    with socket.create_server((host, 0)) as probe:
        return probe.getsockname()[1]
