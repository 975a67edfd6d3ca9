"""The reply to an install that succeeded, which the model needs little of."""

import bisect
import json
import re
from collections.abc import Callable

from ak_sandbox import _native
from ak_sandbox.host.broker import reply_text
from ak_sandbox.host.types import Result

MAX_REPLY_CHARS = 3000
# The room that the receipt leaves for the installer's output.
_MIN_OUTPUT_CHARS = 200
_MAX_NOTICE_CHARS = 1800
_PROGRESS_BAR = re.compile(r"(?m)^.*[━█\r].*\n?")


def is_success(result: Result | None) -> bool:
    """Whether `result` is of an install, and that succeeded."""
    return result is not None and result.requested is not None and result.exit_code == 0


def fit(
    result: Result, render: Callable[[Result], dict[str, object]], stream_limit: int
) -> dict[str, object]:
    """What `render` makes of `result`, with as much of its receipt and its output as fits the reply."""
    requested = set(result.requested or ())
    receipt = sorted(result.installed or (), key=lambda line: line.name not in requested)
    streams = {
        name: _PROGRESS_BAR.sub("", _native.clip(text, 4 * MAX_REPLY_CHARS).replace("\r\n", "\n"))
        for name, text in (("stdout", result.stdout), ("stderr", result.stderr))
    }
    notice = result.notice and _native.clip(result.notice, _MAX_NOTICE_CHARS)

    def reply(lines: int, chars: int) -> dict[str, object]:
        clipped = {name: reply_text.clip(text, min(chars, stream_limit)) for name, text in streams.items()}
        fields = render(result.model_copy(update=clipped | {"notice": notice}))
        if result.installed is not None:
            fields["installed"] = [line.model_dump() for line in receipt[:lines]]
        return fields | ({"installed_count": len(receipt)} if lines < len(receipt) else {})

    def most(limit: int, build: Callable[[int], dict[str, object]]) -> int:
        too_many = bisect.bisect_left(
            range(limit + 1), True, key=lambda n: len(json.dumps(build(n))) > MAX_REPLY_CHARS
        )
        return max(too_many - 1, 0)

    lines = most(min(len(receipt), MAX_REPLY_CHARS // 100), lambda lines: reply(lines, _MIN_OUTPUT_CHARS))
    return reply(lines, most(MAX_REPLY_CHARS, lambda chars: reply(lines, chars)))
