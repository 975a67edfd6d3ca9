"""The `local_subprocess` provider."""

import logging
import sys
from pathlib import Path

from pydantic import BaseModel

from ak_sandbox.host.provider_config import LocalBlock
from ak_sandbox.providers.base import NativeProvider, NativeSandbox, declared

_log = logging.getLogger("ak.sandbox.provider")


class LocalSubprocessSandbox(NativeSandbox):
    """A directory on this machine, whose path is the sandbox's id."""


class LocalSubprocessSandboxProvider(NativeProvider):
    """Runs code as the application's own user, on its own machine. It isolates nothing."""

    type_name = "local_subprocess"
    config_model = LocalBlock
    _lists_sandboxes = True
    sandbox_class = LocalSubprocessSandbox
    capabilities = declared(type_name)

    def __init__(
        self, config: BaseModel, *, labels: dict[str, str] | None = None, idle_timeout: int = 0
    ) -> None:
        super().__init__(
            config,
            interpreter=sys.executable,
            git_config=str(Path(__file__).with_name("gitconfig")),
            identity_labels=labels or {},
            idle_timeout=int(idle_timeout),
        )
        _log.warning("local_subprocess provides NO isolation: use it only for development and tests")
