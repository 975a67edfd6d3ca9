"""The parts of a result that we add to: its notice and its receipt."""

from agentkernel.sandbox import SandboxResult, SandboxTask

from ak_sandbox.host.types import Result

# About what one line takes as JSON, less its hash, which a queue's limit is not spent on.
_CHARS_A_LINE = 50


def add_notice(outcome: SandboxResult | SandboxTask, notice: str | None) -> None:
    """Add `notice` to whatever `outcome` already says."""
    outcome.notice = "; ".join(filter(None, (outcome.notice, notice))) or None


def shorten(result: Result, limit: int) -> Result:
    """`result` with no more of its receipt than suits `limit` characters of output."""
    count = max(limit, 0) // _CHARS_A_LINE
    if not result.installed or len(result.installed) <= count:
        return result
    shortened = result.model_copy(update={"installed": result.installed[:count]})
    add_notice(
        shortened,
        f"the receipt lists {count} of {len(result.installed)} packages; the operator's log has them all",
    )
    return shortened


def as_fields(result: Result | None) -> dict[str, object]:
    """The receipt and the figures as fields of a reply, if there are any."""
    present = {name for name in ("installed", "files") if getattr(result, name, None) is not None}
    return result.model_dump(include=present) if result else {}
