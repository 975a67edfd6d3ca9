"""The gateway's receipt, in the log and in replies."""

import logging
from typing import Any

from agentkernel.sandbox.broker.base import ExecutionRequest

from ak_sandbox import _native
from ak_sandbox.host.admission import kind_of

_log = logging.getLogger("ak.sandbox.installs")

# About what one line takes as JSON, less its hash, which a reply's limit is not spent on.
_CHARS_A_LINE = 50


def log(request: ExecutionRequest, result: Any) -> None:
    """Write the one record of an install that succeeded through the gateway."""
    if getattr(result, "installed", None) is None or result.exit_code != 0:
        return
    asked = {
        "profile": request.profile,
        "agent": request.agent,
        "subject": request.principal.subject,
        "ak_session_id": request.ak_session_id,
        "sandbox_session_id": request.sandbox_session.sandbox_session_id,
        "ecosystem": kind_of(request.payload, "ecosystem"),
    }
    _log.info(
        "Sandbox packages installed: %s installed=%s",
        " ".join(f"{key}={_native.printable(value)}" for key, value in asked.items()),
        result.model_dump_json(include={"installed"}).removeprefix('{"installed":').removesuffix("}"),
    )


def shorten[Result](result: Result, limit: int) -> Result:
    """`result` with no more of its receipt than suits `limit` characters of output."""
    whole: Any = result
    count = max(limit, 0) // _CHARS_A_LINE
    if len(getattr(whole, "installed", None) or ()) <= count:
        return result
    note = f"the receipt lists {count} of {len(whole.installed)} packages; the operator's log has them all"
    notice = "; ".join(filter(None, (whole.notice, note)))
    shortened: Result = whole.model_copy(update={"installed": whole.installed[:count], "notice": notice})
    return shortened


def as_fields(result: Any) -> dict[str, Any]:
    """The receipt as a field of a reply, if there is one."""
    has_receipt = getattr(result, "installed", None) is not None
    return result.model_dump(include={"installed"}) if has_receipt else {}
