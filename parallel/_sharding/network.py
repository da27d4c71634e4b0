"""The network interface on which gloo listens.

gloo takes the address of the host's name. Debian and many containers map that name to 127.0.1.1, which no other host
can reach. NCCL looks at the interfaces instead, so it is not affected.
"""

import ipaddress
import os
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress

_GET_ADDRESS = 0x8915  # Linux's SIOCGIFADDR


def address_towards(host: str) -> str:
    """This host's IPv4 address on its route to another, or "" if there is none. Nothing is sent."""
    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 1))
        return probe.getsockname()[0]
    return ""


def choose_interface(addresses: Sequence[str], rank: int) -> None:
    """Set GLOO_SOCKET_IFNAME if gloo would be out of reach. `addresses` are the ranks' own, towards rank 0's host."""
    if "GLOO_SOCKET_IFNAME" in os.environ or sys.platform != "linux" or len(set(addresses)) == 1:
        return
    with suppress(OSError):
        if _is_outward(socket.getaddrinfo(socket.gethostname(), None)[0][4][0]):
            return
    # On rank 0's host, the route to that host is the loopback too. The route to any other rank serves there.
    peer = next(filter(_is_outward, (addresses[rank], *addresses)), None)
    if peer and (name := _interface_with(address_towards(peer))):
        os.environ["GLOO_SOCKET_IFNAME"] = name


def _is_outward(address: object) -> bool:
    return bool(address) and not ipaddress.ip_address(str(address)).is_loopback


def _interface_with(address: str) -> str | None:
    import fcntl

    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # it has no address
                if socket.inet_ntoa(fcntl.ioctl(probe, _GET_ADDRESS, name.encode().ljust(40, b"\0"))[20:24]) == address:
                    return name
    return None
