"""Replies as the model receives them: JSON in which every script is as it was written."""

import bisect
import json
from collections.abc import Callable

from ak_sandbox import _native


def dumps(fields: object) -> str:
    """`fields` as JSON. Half of a surrogate pair, which no transport could encode, becomes a question mark."""
    return json.dumps(fields, ensure_ascii=False).encode(errors="replace").decode()


def most(limit: int, piece: Callable[[int], str]) -> str:
    """`piece(count)` for the highest count at which that takes at most `limit` characters, escapes included."""

    def overflows(count: int) -> bool:
        return len(dumps(piece(count))) - 2 > limit

    if not overflows(limit := max(limit, 0)):
        return piece(limit)
    return piece(max(bisect.bisect_left(range(limit), True, key=overflows) - 1, 0))


def clip(text: str, limit: int) -> str:
    """The start and the end of `text`, in at most `limit` characters of a reply."""
    return most(limit, lambda count: _native.clip(text, count))
