"""Filters on the host's loggers, which write every failure's text as it is."""

import logging

from ak_sandbox import _native
from ak_sandbox.errors import SandboxPermissionDeniedError

_MAX_ERROR_CHARS = 2000


def _is_not_a_repeated_denial(record: logging.LogRecord) -> bool:
    """A denial already has its audit record."""
    return not any(isinstance(argument, SandboxPermissionDeniedError) for argument in record.args or ())


def _keep_on_one_line(record: logging.LogRecord) -> bool:
    """An error can quote a request, which could otherwise forge a record."""
    if isinstance(record.args, tuple):
        record.args = tuple(
            _escaped(value) if isinstance(value, Exception) else value for value in record.args
        )
    return True


def _escaped(error: Exception) -> str:
    text = _native.clip(str(error), _MAX_ERROR_CHARS)
    return text if text.isprintable() else repr(text)


def hook() -> None:
    """Add the filters."""
    logging.getLogger("ak.sandbox.broker").addFilter(_is_not_a_repeated_denial)
    for name in ("ak.sandbox", "ak.sandbox.broker", "ak.sandbox.tools"):
        logging.getLogger(name).addFilter(_keep_on_one_line)
