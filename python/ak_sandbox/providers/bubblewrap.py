"""The `bubblewrap` provider."""

import functools
import importlib.util
import marshal
import os
import site
import sys
import sysconfig
from pathlib import Path
from types import CodeType
from typing import Any, cast

from pydantic import BaseModel

from ak_sandbox import _native
from ak_sandbox.host.provider_config import DEFAULT_IDLE_TIMEOUT, BubblewrapBlock, config_path
from ak_sandbox.providers.base import NativeSandbox, declared
from ak_sandbox.providers.container import ContainerProvider


class BubblewrapSandbox(NativeSandbox):
    """A directory on this machine, whose name is the sandbox's id, and the processes that are confined to it."""


class BubblewrapSandboxProvider(ContainerProvider):
    """Confines each sandbox with the system's `bwrap`. It needs no daemon and no image."""

    type_name = "bubblewrap"
    config_model = BubblewrapBlock
    sandbox_class = BubblewrapSandbox
    capabilities = declared(type_name)

    def __init__(
        self,
        config: BaseModel,
        idle_timeout: int = DEFAULT_IDLE_TIMEOUT,
        *,
        labels: dict[str, str] | None = None,
    ) -> None:
        prefix, library = Path(sys.base_prefix).resolve(), Path(os.__file__).resolve().parent
        packages = [Path(folder) for folder in site.getsitepackages([str(prefix)]) if os.path.isdir(folder)]
        python = {
            "executable": os.path.realpath(getattr(sys, "_base_executable", sys.executable)),
            "prefix": str(prefix),
            "library": str(library),
            "packages": str(packages[0].resolve()) if packages else None,
            "pip": list(map(str, find_pip())),
            **_bytecode(),
        }
        own = [
            os.getcwd(),
            config_path().parent,
            sys.prefix,
            getattr(config, "package_cache_dir", None),
            *sys.path,
        ]
        private = [Path(folder).resolve() for folder in own if folder]
        private_paths = [str(folder) for folder in private if not folder.is_relative_to(library)]
        super().__init__(
            config,
            python=python,
            private_paths=private_paths,
            idle_timeout=int(idle_timeout),
            identity_labels=labels or {},
        )


@functools.cache
def _bytecode() -> dict[str, str]:
    def compiled(source: str) -> CodeType:
        return compile(source, "<ak-sandbox>", "exec", dont_inherit=True, optimize=2)

    def with_code(constant: object) -> object:
        """A program has its modules in one constant, as pairs of a name and a source. Its loader takes code too."""
        is_modules = isinstance(constant, tuple) and constant[:1] == (("ak_guest", ""),)
        return (
            tuple((name, compiled(source)) for name, source in cast(Any, constant))
            if is_modules
            else constant
        )

    def marshalled(program: CodeType) -> bytes:
        return marshal.dumps(program.replace(co_consts=tuple(map(with_code, program.co_consts))))

    programs = _native.bubblewrap_programs()
    return {
        name: (importlib.util.MAGIC_NUMBER + marshalled(compiled(source))).hex() for name, source in programs
    }


def find_pip() -> list[Path]:
    """The folders of a pip that this Python can run, or else its wheel, which starts more slowly."""
    for folder in map(Path, [*site.getsitepackages(), *site.getsitepackages([sys.base_prefix])]):
        if (folder / "pip/__main__.py").is_file():
            return [folder / "pip", *folder.glob("pip-*.dist-info")]
    bundled = Path(os.__file__).parent / "ensurepip/_bundled"
    shared = Path(sysconfig.get_config_var("WHEEL_PKG_DIR") or bundled)
    return [wheel for folder in (shared, bundled) for wheel in folder.glob("pip-*.whl")][:1]
