"""Listening, and passing descriptors from one process to another."""

from __future__ import annotations

import _socket as socket
import sys

# The link that holds the egress proxy's port listens at this abstract address.
LINK_ADDRESS = "\0ak-sandbox-link-1"


def listen_at(address: str | tuple[str, int], family: int = socket.AF_INET) -> socket.socket | None:
    """A listening socket, or None if `address` cannot be had."""
    listener = socket.socket(family)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen(256)
    except OSError:
        listener.close()
        return None
    listener.setblocking(False)
    return listener


def accept(listener: socket.socket) -> socket.socket:
    return socket.socket(fileno=listener._accept()[0])  # type: ignore[attr-defined]


def send_descriptors(connection: socket.socket, message: bytes, descriptors: list[int]) -> None:
    rights = b"".join(descriptor.to_bytes(4, sys.byteorder) for descriptor in descriptors)
    connection.sendmsg([message], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, rights)] if rights else [])


def receive_descriptors(connection: socket.socket, size: int) -> tuple[bytes, list[int]]:
    """A message of up to `size` bytes, and the three descriptors at most that came with it."""
    message, rights, _, _ = connection.recvmsg(size, socket.CMSG_SPACE(12))
    return message, [descriptor for _, _, data in rights for descriptor in memoryview(data).cast("i")]


def displace_link(rules: bytes) -> list[socket.socket]:
    """Ask the link that listens now for its sockets. It exits unless it serves the same `rules`."""
    caller = socket.socket(socket.AF_UNIX)
    try:
        caller.settimeout(1)
        caller.connect(LINK_ADDRESS)
        caller.send(rules)
        return [socket.socket(fileno=held) for held in receive_descriptors(caller, 1)[1]]
    except OSError:
        return []
    finally:
        caller.close()
