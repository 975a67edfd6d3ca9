"""`check --live`: installs a tiny package of our own through the gateway, from a registry on the loopback."""

import contextlib
import http.server
import os
import tempfile
import threading
from collections.abc import Iterator
from typing import Any, cast

from agentkernel.sandbox import SandboxPolicy, SandboxPrincipal, SandboxResult

from ak_sandbox import _native
from ak_sandbox.config import RegistryConfig
from ak_sandbox.errors import SandboxError
from ak_sandbox.host.types import Policy, Result
from ak_sandbox.model import PackageInstallPolicy
from ak_sandbox.providers.base import NativeProvider, NativeSandbox

PRINCIPAL = SandboxPrincipal(subject="ak-sandbox-check")


@contextlib.contextmanager
def _loopback_unproxied() -> Iterator[None]:
    """The worker's proxy could not reach this process's loopback."""
    before = {name: os.environ.get(name) for name in ("NO_PROXY", "no_proxy")}
    exempt = before["NO_PROXY"] or before["no_proxy"]
    os.environ.update(dict.fromkeys(before, ",".join(filter(None, (exempt, "127.0.0.1")))))
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def _registries(block: Any, ecosystem: str, url: str, name: str) -> list[RegistryConfig]:
    """The sample's registry, and the real ones too if the installer itself comes from those."""
    if ecosystem in block.package_installers:
        return [RegistryConfig(url=url)]
    real = block.package_registries[ecosystem]
    return [RegistryConfig(url=url, packages=[name]), *(real if isinstance(real, list) else [real])]


async def install_sample(
    provider: NativeProvider, sandbox_id: str, ecosystem: str, policy: SandboxPolicy
) -> SandboxResult:
    """Install the package into a sandbox and load it. Return the step that failed, or else the last."""
    files: dict[str, bytes] = {}

    class Registry(http.server.BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.send_response(200 if self.path in files else 404)
            self.end_headers()
            self.wfile.write(files.get(self.path, b""))

        def log_message(self, format: str, *arguments: object) -> None:
            pass

    with (
        _loopback_unproxied(),
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), Registry) as server,
        tempfile.TemporaryDirectory() as cache,
    ):
        url = f"http://127.0.0.1:{server.server_port}"
        name, code, served = _native.sample_registry(ecosystem, url)
        files.update(served)
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            # The profile's rules are about real packages, and would refuse this one.
            keys = {
                "package_registries": {ecosystem: _registries(provider._block, ecosystem, url, name)},
                "package_rules": {},
                "package_cache_dir": cache,
            }
            twin = provider._built_in()(provider._block.model_copy(update=keys))
            own = cast(Policy, policy).package_install or PackageInstallPolicy()
            install = PackageInstallPolicy(
                ecosystems=[ecosystem], timeout=own.timeout, install_scripts=own.install_scripts
            )
            sandbox = await twin.attach(
                sandbox_id, principal=PRINCIPAL, policy=policy.model_copy(update={"package_install": install})
            )
            result = cast(Result, await cast(NativeSandbox, sandbox).install_packages([name], ecosystem))
        finally:
            server.shutdown()
    if result.exit_code != 0:
        return result
    if [line.name for line in result.installed or ()] != [name]:
        raise SandboxError(result.notice or "the receipt does not list it")
    return await sandbox.execute_code(code, ecosystem) if ecosystem in twin.capabilities.languages else result
