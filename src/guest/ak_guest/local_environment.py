"""Makes a local sandbox's virtual environment, at the path given as the argument."""

from __future__ import annotations

import sys
import sysconfig
import venv
import zipfile
from pathlib import Path


def main() -> None:
    target = Path(sys.argv[1])
    # npm installs into the nearest directory that has this, which could else be the application's.
    (target.parent / "node_modules").mkdir(exist_ok=True)

    bundled = Path(sysconfig.get_path("stdlib"), "ensurepip", "_bundled")
    shared = Path(sysconfig.get_config_var("WHEEL_PKG_DIR") or bundled)
    wheel = next((wheel for folder in (shared, bundled) for wheel in folder.glob("pip-*.whl")), None)
    venv.create(target, symlinks=True)
    # The workspace may be a repository.
    (target / ".gitignore").write_text("*\n")
    if wheel is not None:
        # ensurepip takes seconds to do the same, most of them compiling.
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(sysconfig.get_path("purelib", "venv", {"base": str(target)}))
    # Written last, since `pip` marks the environment as whole.
    for name in ("pip3", "pip"):
        script = target / "bin" / name
        script.write_text('#!/bin/sh\nexec "$(dirname "$0")/python" -I -m pip "$@"\n')
        script.chmod(0o755)
