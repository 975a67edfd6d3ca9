"""Calls into the C library. To import ctypes itself would add a twentieth to a bubblewrap sandbox's start."""


def c_function(name):
    """It takes integers and bytes, and returns an integer: always -1 where Python has no ctypes."""
    try:
        import _ctypes

        class Function(_ctypes.CFuncPtr):
            _flags_ = _ctypes.FUNCFLAG_CDECL

        return Function(_ctypes.dlsym(_ctypes.dlopen(None), name))
    except (ImportError, OSError, AttributeError):
        return lambda *_: -1
