"""Calls into the C library. To import ctypes itself would add a twentieth to a bubblewrap sandbox's start."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable


def c_function(name: str) -> Callable[..., int]:
    """It takes integers and bytes, and returns an integer: always -1 where Python has no ctypes."""
    try:
        import _ctypes

        class Function(_ctypes.CFuncPtr):
            _flags_ = _ctypes.FUNCFLAG_CDECL

        return Function(_ctypes.dlsym(_ctypes.dlopen(None), name))  # type: ignore[arg-type]
    except (ImportError, OSError, AttributeError):
        return lambda *_: -1
