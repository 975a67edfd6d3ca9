"""Activates ak-sandbox when `agentkernel` is imported.

A `.pth` file runs this in every interpreter of the environment, so it imports nothing that
start-up has not already loaded.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

SWITCH = "AK_SANDBOX_AUTO_ACTIVATE"
SUPPORTED_HOSTS = "agentkernel 0.9 and 0.10"
ENABLED_WITH_US = "requires-ak-sandbox"


class _AfterImport:
    """A finder that finds nothing itself, but calls back once a module has run."""

    def __init__(self, name: str, callback: "Callable[[ModuleType], None]") -> None:
        self.name = name
        self._callback = callback

    def find_spec(
        self, name: str, path: "Sequence[str] | None", target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name != self.name:
            return None
        finders: list[Any] = sys.meta_path
        for finder in finders[finders.index(self) + 1 :]:
            spec: Any = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if spec.loader is not None:
                    spec.loader = _CallingLoader(spec.loader, self._callback)
                return spec  # type: ignore[no-any-return]
        return None


class _CallingLoader:
    def __init__(self, loader: "Any", callback: "Callable[[ModuleType], None]") -> None:
        self._loader = loader
        self._callback = callback

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "Any") -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._callback(module)


def when_imported(name: str, callback: "Callable[[ModuleType], None]") -> None:
    """Call `callback` with module `name`: now if it is loaded, otherwise once it is."""
    if name in sys.modules:
        callback(sys.modules[name])
    elif not any(isinstance(finder, _AfterImport) and finder.name == name for finder in sys.meta_path):
        sys.meta_path.insert(0, _AfterImport(name, callback))


def install() -> None:
    """Watch for the host's import."""
    when_imported("agentkernel", _activate)


def _activate(host: "ModuleType") -> None:
    if os.environ.get(SWITCH, "").strip().lower() in ("0", "false", "no", "off"):
        return
    try:
        from ak_sandbox.host.activation import activate_fresh_host

        activate_fresh_host()
    except Exception as failure:
        _refuse_sandboxes(host, failure)


def _refuse_sandboxes(host: "ModuleType", failure: Exception) -> None:
    """Fail when a config that enables the sandbox loads. Other applications run on."""
    config_class: Any = getattr(host, "Config", None)
    load: Any = getattr(config_class, "get", None)
    problem = (
        f"ak-sandbox could not be activated: {failure}. It supports {SUPPORTED_HOSTS}; "
        f"install such a version, or set {SWITCH}=0 to run without its protections"
    )
    if load is None:
        print(problem, file=sys.stderr)
        return

    def get() -> "Any":
        refusal = getattr(sys.modules.get("agentkernel.sandbox.errors"), "SandboxConfigError", RuntimeError)
        try:
            config = load()
        except ValueError as error:
            details: list[dict[str, object]] = getattr(error, "errors", list)()
            if any(str(detail.get("input")).startswith(ENABLED_WITH_US) for detail in details):
                raise refusal(problem) from failure
            raise
        if getattr(getattr(config, "sandbox", None), "enabled", False):
            raise refusal(problem) from failure
        return config

    config_class.get = staticmethod(get)
