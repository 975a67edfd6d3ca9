"""The sandbox's end of a link: a relay that stays between calls. link.rs is the other end.

Each worker starts its own. They hand one listening socket on to the worker that has the latest call, so the
port that a background process was given goes on working.
"""

# ruff: noqa: F821 (frames.py and relay.py are sent ahead of this file)
import _signal as signal
import _socket as socket
import posix as os
import select
import sys
import time

PORT, MAX_STREAMS, SILENCE_SECONDS, RULES = *map(int, sys.argv[1:4]), sys.argv[4].encode()
READ_AHEAD = 4096


class Link(Relay):
    refuses_excess = True

    def __init__(self):
        super().__init__(MAX_STREAMS)
        self.control = None
        self.handlers[b"P"] = self.answer_ping

    def listen(self, body):
        if not self.listener:
            self.take_over()
        super().listen(body)

    def take_over(self):
        """If the port cannot be had, as when its holder is stopped, `listen` takes any other."""
        for _ in range(2):
            held = displace_link(RULES)
            if len(held) == 2:
                self.control, self.listener = held
                for listener in held:
                    listener.setblocking(False)
                return
            self.control = listen_at(LINK_ADDRESS, socket.AF_UNIX)
            if self.control:
                self.listener = listen_at(("127.0.0.1", PORT))
                return
            time.sleep(0.05)

    def hand_over(self, _):
        try:
            caller = socket.socket(fileno=self.control._accept()[0])
        except OSError:
            return
        try:
            caller.settimeout(1)
            rules = caller.recv(len(RULES))
            held = b"".join(
                each.fileno().to_bytes(4, sys.byteorder) for each in (self.control, self.listener)
            )
            caller.sendmsg([b"."], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, held)])
        except OSError:
            return
        finally:
            caller.close()
        if rules != RULES:
            os._exit(0)
        self.control.close()
        self.listener.close()
        self.control = self.listener = None

    def answer_ping(self, _):
        if not self.listener and not self.streams:
            os._exit(0)
        send(b"P")

    def take_requests(self, _):
        """No other process reads this stream, so one read can take several small frames."""
        unread = os.read(0, READ_AHEAD)
        if not unread:
            raise EOFError
        while unread:
            unread += receive(5 - len(unread))
            end = 5 + int.from_bytes(unread[1:5], "big")
            self.handlers[unread[:1]](unread[5:end] + receive(end - len(unread)))
            unread = unread[end:]
        signal.alarm(SILENCE_SECONDS)

    def watched(self):
        yield 0, select.POLLIN, self.take_requests
        yield from super().watched()
        # Last, since it closes the listener.
        if self.control and self.listener:
            yield self.control.fileno(), select.POLLIN, self.hand_over

    def serve(self):
        signal.alarm(SILENCE_SECONDS)
        while True:
            for descriptor, action in ready(self.watched()):
                action(descriptor)


os.chdir("/")
greet(b"ak-link")
try:
    Link().serve()
except (EOFError, BrokenPipeError):
    os._exit(0)
