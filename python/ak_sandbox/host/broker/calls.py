"""The calls that a worker has in hand for each sandbox session, so that a destroy can void them."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(eq=False)
class Ticket:
    """One call. It is void once its sandbox session has been destroyed."""

    is_destroy: bool
    is_void: bool = False


class Calls:
    """Usable from any thread. A session with no call takes no memory."""

    def __init__(self) -> None:
        self._guard = threading.Lock()
        self._tickets: dict[str, set[Ticket]] = {}

    @contextlib.contextmanager
    def enter(self, key: str, *, is_destroy: bool) -> Iterator[Ticket]:
        """Hold a ticket for session `key`. A destroy voids those that are held at any time while it runs."""
        ticket = Ticket(is_destroy)
        with self._guard:
            tickets = self._tickets.setdefault(key, set())
            tickets.add(ticket)
            if any(held.is_destroy for held in tickets):
                for held in tickets:
                    held.is_void = True
        try:
            yield ticket
        finally:
            with self._guard:
                tickets.discard(ticket)
                if not tickets:
                    del self._tickets[key]
