"""Where a server may listen without a token."""

import ipaddress

from featurestore.errors import InputError


def is_loopback(host: str | None) -> bool:
    """Whether a host is this machine by its very spelling. Another name may resolve to anything."""
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def check_access(host: str, token: str | None) -> None:
    """Refuse to open the server to other machines without a token."""
    if token is not None and not (token and token.isascii() and token.isprintable() and " " not in token):
        raise InputError("A token is printable ASCII with no spaces. Make one with `openssl rand -hex 32`.")
    if not token and not is_loopback(host):
        raise InputError(
            f"Other machines could reach {host!r}, so it needs a bearer token. Set FSTORE_TOKEN, or leave out --host."
        )
