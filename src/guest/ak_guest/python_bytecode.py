"""Compiles the modules that an install has added and that the store had no bytecode of. It runs none of them."""

from __future__ import annotations

import contextlib
import os
import py_compile
import warnings
from importlib.util import cache_from_source

from ak_guest import python_journal
from ak_guest.python_folders import is_worth_compiling
from ak_guest.spare_room import has_spare_room


def main() -> None:
    warnings.simplefilter("ignore")
    for folder, module in python_journal.new_modules():
        # As for pip, a file that does not compile is no error.
        with contextlib.suppress(Exception):
            is_wanted = is_worth_compiling(module[len(folder) :], os.path.getsize(module))
            if is_wanted and has_spare_room(module) and not os.path.exists(cache_from_source(module)):
                py_compile.compile(module, doraise=True)
