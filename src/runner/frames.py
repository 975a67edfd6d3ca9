"""The frames of frame.rs, on the standard streams. Every resident program has this part."""

import _signal as signal
import _socket as socket
import posix as os
import select

CHUNK = 65536
# Every stream may post in one round, and the sandbox may have little memory.
MAX_QUEUED_BODY = 4096
# So that `pkill python` in a command does not end the program.
IGNORED = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
# The link that holds the egress proxy's port listens at this abstract address.
LINK_ADDRESS = "\0ak-sandbox-link-1"

outbox = []


def post(kind, body):
    """Queue a small frame until the next `send` or wait, since an engine's cost is by the write."""
    outbox.extend((kind, len(body).to_bytes(4, "big"), body))
    if len(body) > MAX_QUEUED_BODY:
        flush()


def flush():
    unsent = memoryview(b"".join(outbox))
    outbox.clear()
    while unsent:
        unsent = unsent[os.write(1, unsent) :]


def send(kind, body=b""):
    post(kind, body)
    flush()


def receive(size):
    """Never reads ahead, since the next frame may be for another process."""
    data = b""
    while len(data) < size:
        chunk = os.read(0, size - len(data))
        if not chunk:
            raise EOFError
        data += chunk
    return data


def ready(watched, milliseconds=None):
    """Wait for the `watched` events. Return each descriptor that has one, with its action."""
    flush()
    poll, actions = select.poll(), {}
    for descriptor, events, action in watched:
        poll.register(descriptor, events)
        actions[descriptor] = action
    return [(descriptor, actions[descriptor]) for descriptor, _ in poll.poll(milliseconds)]


def greet(name):
    for number in IGNORED:
        signal.signal(number, signal.SIG_IGN)
    write_file("/proc/self/comm", name)
    send(b"H", b"ak-sandbox runner 2")


def write_file(path, content):
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NONBLOCK, 0o666)
        try:
            os.write(descriptor, content)
        finally:
            os.close(descriptor)
    except OSError:
        pass


def displace_link(rules):
    """Ask the link that listens now for its sockets. It exits unless it serves the same `rules`."""
    caller = socket.socket(socket.AF_UNIX)
    try:
        caller.settimeout(1)
        caller.connect(LINK_ADDRESS)
        caller.send(rules)
        rights = caller.recvmsg(1, socket.CMSG_SPACE(8))[1]
        return [socket.socket(fileno=held) for _, _, data in rights for held in memoryview(data).cast("i")]
    except OSError:
        return []
    finally:
        caller.close()
