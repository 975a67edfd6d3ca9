"""Requests to E2B."""

from typing import Any

from e2b import CommandExitException
from e2b_code_interpreter import AsyncSandbox

from ak_sandbox.providers.adapters.base import Adapter, Call


class E2BAdapter(Adapter):
    """Over `e2b-code-interpreter`."""

    async def create(
        self, call: Call, api_key: str, template: str, timeout: int, egress: dict[str, Any]
    ) -> object:
        """Make a sandbox."""
        call.sandbox = await AsyncSandbox.create(template, timeout, api_key=api_key, **egress)
        return {"id": call.sandbox.sandbox_id}

    async def connect(self, call: Call, api_key: str, sandbox_id: str, timeout: int) -> object:
        """Find a sandbox, and resume it if it is paused."""
        call.sandbox = await AsyncSandbox.connect(sandbox_id, timeout=timeout, api_key=api_key)
        return {"id": call.sandbox.sandbox_id}

    async def network(self, call: Call, api_key: str, sandbox_id: str) -> object:
        """Read a sandbox's egress rules."""
        info = await AsyncSandbox.get_info(sandbox_id, api_key=api_key)
        return {"allow_internet_access": info.allow_internet_access, **(info.network or {})}

    async def update_network(self, call: Call, api_key: str, sandbox_id: str, network: Any) -> None:
        """Replace a sandbox's egress rules."""
        await AsyncSandbox.update_network(sandbox_id, network, api_key=api_key)

    async def set_timeout(self, call: Call, api_key: str, sandbox_id: str, timeout: int) -> None:
        """Set a sandbox's time to live."""
        await AsyncSandbox.set_timeout(sandbox_id, timeout, api_key=api_key)

    async def kill(self, call: Call, api_key: str, sandbox_id: str) -> None:
        """Remove a sandbox."""
        await AsyncSandbox.kill(sandbox_id, api_key=api_key)

    async def run_command(self, call: Call, command: str, env: dict[str, str], timeout: int) -> object:
        """Run a command, reporting its output as it comes."""
        try:
            await call.sandbox.commands.run(
                command,
                envs=env,
                timeout=timeout,
                retain_output=False,
                on_stdout=lambda text: call.answers.stdout(_encode(text)),
                on_stderr=lambda text: call.answers.stderr(_encode(text)),
            )
        except CommandExitException as ending:
            return {"exit_code": ending.exit_code}
        return {"exit_code": 0}

    async def run_code(self, call: Call, code: str, timeout: int) -> object:
        """Run code in the kernel, reporting its output and any traceback as they come."""
        execution = await call.sandbox.run_code(
            code,
            timeout=timeout,
            on_stdout=lambda message: call.answers.stdout(_encode(message.line)),
            on_stderr=lambda message: call.answers.stderr(_encode(message.line)),
            on_error=lambda error: call.answers.stderr(
                _encode(f"{error.traceback}\n{error.name}: {error.value}")
            ),
        )
        return {"exit_code": int(execution.error is not None)}

    async def restart_kernel(self, call: Call) -> None:
        """Restart the Python kernel."""
        for context in await call.sandbox.list_code_contexts():
            if context.language == "python":
                await call.sandbox.restart_code_context(context)

    async def write_file(self, call: Call, path: str, timeout: int) -> None:
        """Write a file."""
        await call.sandbox.files.write(path, call.content, request_timeout=timeout)

    async def read_file(self, call: Call, path: str, timeout: int) -> None:
        """Report a file as it comes."""
        async with await call.sandbox.files.read(path, format="stream", request_timeout=timeout) as chunks:
            async for chunk in chunks:
                call.answers.stdout(bytes(chunk))


def _encode(text: str) -> bytes:
    return text.encode(errors="replace")
