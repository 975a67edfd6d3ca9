"""Requests to Daytona."""

import os
from typing import Any

from daytona import (
    AsyncDaytona,
    CodeRunParams,
    CreateSandboxFromImageParams,
    CreateSandboxFromSnapshotParams,
    DaytonaConfig,
)

from ak_sandbox.providers.adapters.base import Adapter, Call, close_at_exit


class DaytonaAdapter(Adapter):
    """Over `daytona`."""

    def __init__(self, target: str | None) -> None:
        self._target = target
        self._clients: dict[tuple[int, str], AsyncDaytona] = {}

    def _client(self, api_key: str) -> AsyncDaytona:
        key = (os.getpid(), api_key)
        if key not in self._clients:
            self._clients[key] = AsyncDaytona(DaytonaConfig(api_key=api_key, target=self._target))
            close_at_exit(self._clients[key].close)
        return self._clients[key]

    async def create(self, call: Call, api_key: str, parameters: dict[str, Any], timeout: int) -> object:
        """Make a sandbox, and wait until it has started."""
        given = {name: value for name, value in parameters.items() if value is not None}
        model: Any = CreateSandboxFromImageParams if "image" in given else CreateSandboxFromSnapshotParams
        call.sandbox = await self._client(api_key).create(model(**given), timeout=timeout)
        return {"id": call.sandbox.id}

    async def get(self, call: Call, api_key: str, sandbox_id: str) -> object:
        """Find a sandbox by its id or name."""
        call.sandbox = await self._client(api_key).get(sandbox_id)
        fields = ("id", "cpu", "memory", "network_block_all", "network_allow_list", "domain_allow_list")
        state = getattr(call.sandbox.state, "value", None)
        return {"state": state} | {name: getattr(call.sandbox, name) for name in fields}

    async def update_network(self, call: Call, rules: dict[str, object]) -> None:
        """Replace a sandbox's egress rules."""
        await call.sandbox.update_network_settings(**rules)

    async def start(self, call: Call, timeout: int) -> None:
        """Start a sandbox, and wait until it has."""
        await call.sandbox.start(timeout=timeout)

    async def delete(self, call: Call) -> None:
        """Remove a sandbox."""
        await call.sandbox.delete()

    async def run_command(self, call: Call, command: str, env: dict[str, str], timeout: int) -> object:
        """Run a command."""
        return _outcome(await call.sandbox.process.exec(command, env=env, timeout=timeout))

    async def run_code(self, call: Call, code: str, env: dict[str, str], timeout: int) -> object:
        """Run Python source."""
        return _outcome(await call.sandbox.process.code_run(code, CodeRunParams(env=env), timeout))

    async def write_file(self, call: Call, path: str, timeout: int) -> None:
        """Write a file."""
        await call.sandbox.fs.upload_file(call.content, path, timeout)

    async def read_file(self, call: Call, path: str, timeout: int) -> None:
        """Report a file as it comes."""
        # The SDK's stream takes an empty file for a failure.
        if (await call.sandbox.fs.get_file_info(path)).size:
            async for chunk in await call.sandbox.fs.download_file_stream(path, timeout):
                call.answers.stdout(chunk)


def _outcome(response: Any) -> object:
    return {"exit_code": response.exit_code, "merged_output": response.result}
