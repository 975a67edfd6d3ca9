"""The frames that every resident program speaks on its standard streams. `runner/frame.rs` is the other end.

A frame is a byte for its kind, the id of the request or the connection that it belongs to, a length, and that many bytes.
"""

from __future__ import annotations

import _signal as signal
import posix as os
import select

from ak_guest.system import write_file

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

    # What to do when a descriptor is ready. It returns whether it has opened or closed any.
    Action = Callable[[int], object]
    Watch = tuple[int, int, Action]

# To the guest.
PING, RUN, INPUT, KILL, LISTEN, RESET = b"P", b"R", b"I", b"K", b"L", b"Z"
# From it. A ping, a kill and a listen are answered by a frame of the same kind.
HELLO, DIED, STDOUT, STDERR, EXIT = b"H", b"B", b"O", b"E", b"X"
STARVED, LOST, INTERPRETER, OPENED, HANDED_OVER = b"S", b"N", b"V", b"A", b"U"
# Both ways, on a connection.
DATA, DELIVERED, FINISH, CLOSE = b"D", b"W", b"F", b"C"

HEADER_BYTES = 9
CHUNK = 65536
# Every stream may post in one round, and the sandbox may have little memory.
MAX_QUEUED_BODY = 4096
# So that `pkill python` in a command does not end the program.
IGNORED = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)

outbox: list[bytes] = []


def post(kind: bytes, number: int, body: bytes = b"") -> None:
    """Queue a small frame until the next `send` or wait, since an engine's cost is by the write."""
    outbox.extend((kind, number.to_bytes(4, "big"), len(body).to_bytes(4, "big"), body))
    if len(body) > MAX_QUEUED_BODY:
        flush()


def flush() -> None:
    unsent = memoryview(b"".join(outbox))
    outbox.clear()
    while unsent:
        unsent = unsent[os.write(1, unsent) :]


def send(kind: bytes, number: int, body: bytes = b"") -> None:
    post(kind, number, body)
    flush()


def receive(size: int) -> bytes:
    """Never reads ahead, since the next frame may be for another process."""
    data = b""
    while len(data) < size:
        chunk = os.read(0, size - len(data))
        if not chunk:
            raise EOFError
        data += chunk
    return data


def next_frame(unread: bytes = b"") -> tuple[bytes, int, bytes, bytes]:
    """The kind, the id and the body of the frame that `unread` starts with, and what is then left of that."""
    unread += receive(HEADER_BYTES - len(unread))
    end = HEADER_BYTES + int.from_bytes(unread[5:HEADER_BYTES], "big")
    body = unread[HEADER_BYTES:end] + receive(end - len(unread))
    return unread[:1], int.from_bytes(unread[1:5], "big"), body, unread[end:]


def read_fields(body: bytes) -> dict[bytes, list[bytes]]:
    """The values of each name in a body of `name=value` fields, with a NUL between them."""
    fields: dict[bytes, list[bytes]] = {}
    for field in body.split(b"\0"):
        name, _, value = field.partition(b"=")
        fields.setdefault(name, []).append(value)
    return fields


def ready(watched: Iterable[Watch], milliseconds: float | None = None) -> list[tuple[int, Action]]:
    """Wait for the `watched` events. Return each descriptor that has one, with its action."""
    flush()
    poll = select.poll()
    actions = {}
    for descriptor, events, action in watched:
        poll.register(descriptor, events)
        actions[descriptor] = action
    return [(descriptor, actions[descriptor]) for descriptor, _ in poll.poll(milliseconds)]


def greet(name: bytes) -> None:
    for number in IGNORED:
        signal.signal(number, signal.SIG_IGN)
    write_file("/proc/self/comm", name)
    send(HELLO, 0, b"ak-sandbox runner 3")
