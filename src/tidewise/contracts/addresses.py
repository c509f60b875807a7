"""Whether an address can be reached from other machines, and whether it is one of this machine's."""

import ipaddress
import socket

LOOPBACK = "127.0.0.1"


def names_loopback(host: str) -> bool:
    """By the text alone, for what a user typed. Any name but localhost may lead to another machine later."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def is_loopback(host: str) -> bool:
    """A name counts only if all of its addresses do."""
    try:
        found = [ipaddress.ip_address(each[4][0]) for each in socket.getaddrinfo(host, None)]
    except (OSError, ValueError):
        return False
    return all((getattr(address, "ipv4_mapped", None) or address).is_loopback for address in found)


def is_this_machine(host: str) -> bool:
    """The route to an address of this machine starts at that address. Connecting a datagram socket sends nothing."""
    if is_loopback(host):
        return True
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)
            return bool(probe.getsockname()[0] == address[0])
    except (OSError, ValueError):
        return False
