from ipaddress import ip_address


def is_loopback(host: str) -> bool:
    """By the text alone. Any name but localhost may lead to another machine."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
