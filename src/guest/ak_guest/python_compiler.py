"""Compiles one wheel for the store. It runs with -I -S, and runs none of the wheel's code."""

from __future__ import annotations

import contextlib
import marshal
import warnings
import zipfile
from importlib.util import MAGIC_NUMBER

from ak_guest.handover import handover
from ak_guest.python_folders import is_worth_compiling


def main() -> None:
    warnings.simplefilter("ignore")
    with handover() as (given, result), zipfile.ZipFile(given) as wheel:
        bytecode = zipfile.ZipFile(result, "w", zipfile.ZIP_DEFLATED, compresslevel=1)
        bytecode.comment = MAGIC_NUMBER
        for name in dict.fromkeys(wheel.namelist()):
            code = None
            if is_worth_compiling(name, wheel.getinfo(name).file_size):
                # As for pip, a file that does not compile is no error.
                with contextlib.suppress(Exception):
                    code = marshal.dumps(compile(wheel.read(name), name, "exec", dont_inherit=True))
            if code:
                bytecode.writestr(name, code)
        bytecode.close()
