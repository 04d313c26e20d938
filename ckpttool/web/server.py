"""`PageServer`: taking a port, and serving a run's page on it."""

import errno
import ipaddress
import logging
import re
import secrets
import socket
from typing import Self

from ckpttool.engines.cluster import is_chief
from ckpttool.errors import InputError
from ckpttool.web.connections import ServerThread
from ckpttool.web.routes import Routes
from ckpttool.web.subject import Subject

_ADDRESS = re.compile(r"(?:(?:\[(?P<ipv6>[^\]]+)\]|(?P<host>[^:\[\]]+)):)?(?P<port>[0-9]{1,5})")
_LOOPBACK = {socket.AF_INET: "127.0.0.1", socket.AF_INET6: "::1"}

log = logging.getLogger(__name__)


class PageServer:
    """A server for the page that shows a run. Give it to `Session.train` or to `watch`, and close it afterwards.

    It takes its port at once, and answers from when it is first given to one of those. It is a context manager.

    Args:
        address: "[HOST:]PORT", or the port as a number. HOST is 127.0.0.1 unless given, and port 0 takes a free one.
            An IPv6 address goes in brackets. A warning is logged if other machines can connect.

    Attributes:
        url: The page's address, with the token that every request needs. With several workers only the chief serves,
            and the others have None.

    Raises:
        InputError: If the address is malformed, is not this machine's, or is in use.
    """

    def __init__(self, address: str | int = 0) -> None:
        host, port = _parse(str(address))
        self.url: str | None = None
        self._thread: ServerThread | None = None
        self._routes = Routes(token := secrets.token_hex(16))  # terminals leave a final dash out of a link
        if is_chief():
            listener = _listen(host, port)
            self.url = f"http://{_authority(listener)}/?token={token}"
            self._thread = ServerThread(listener, self._routes, self._routes.close)
            if not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
                log.warning(
                    "Other machines can reach the page on %s, and nothing is encrypted. Whoever has the token, or "
                    "reads the traffic, sees the faces and can stop the run. An SSH tunnel to 127.0.0.1 is safer.",
                    host,
                )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()

    def show(self, subject: Subject) -> None:
        """Serve the page of this run from now on. This is for ckpt's own use."""
        self._routes.subject = subject
        if self._thread:
            self._thread.start_once()

    def close(self) -> None:
        """Tell the open pages that the run has ended, and free the port."""
        if self._thread:
            self._thread.close()


def _parse(address: str) -> tuple[str, int]:
    if not (match := _ADDRESS.fullmatch(address)) or int(match["port"]) > 65535:
        raise InputError(
            f"Cannot serve on {address!r}. Give a port from 0 to 65535, alone or as in 0.0.0.0:8080 or [::1]:8080."
        )
    return match["ipv6"] or match["host"] or _LOOPBACK[socket.AF_INET], int(match["port"])


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, place = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 sorts first
        return socket.create_server(place, family=family)
    except (OSError, UnicodeError) as error:
        causes = {errno.EADDRINUSE: "is in use", errno.EACCES: "is reserved"}
        if cause := causes.get(getattr(error, "errno", 0)):
            raise InputError(f"Port {port} {cause} on {host}. Give another, or 0 for a free one.") from error
        raise InputError(f"Cannot serve on {host}: it is no address of this machine. Give the port alone.") from error


def _authority(listener: socket.socket) -> str:
    """Return the host and the port as a URL has them. A browser cannot open 0.0.0.0, so that becomes loopback."""
    host, port, *_ = listener.getsockname()
    if ipaddress.ip_address(host).is_unspecified:
        host = _LOOPBACK[listener.family]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
