"""`check --live`: tries a profile in a sandbox that is then destroyed."""

import shlex
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial

from agentkernel.sandbox import Sandbox, SandboxPrincipal, SandboxResult

from ak_sandbox import _native
from ak_sandbox.cli.common import progress
from ak_sandbox.host import operator
from ak_sandbox.host.types import ProfileConfig
from ak_sandbox.providers.base import NativeProvider

_RUN_WITHOUT_SHELL = "import os; os.execvp({0!r}[0], {0!r})"


async def try_profile(name: str, profile: ProfileConfig) -> AsyncIterator[tuple[str, str | None]]:
    """Each thing tried, and what was wrong with it, if anything."""
    provider = operator.provider(name)
    block = provider._block if isinstance(provider, NativeProvider) else None
    if isinstance(provider, NativeProvider):
        for ecosystem in getattr(block, "package_registries", ()):
            yield await _attempt(
                f"the {ecosystem} registry answers", partial(provider.probe_registry, ecosystem)
            )

    progress(f"{name}: starting a sandbox, which may pull its image")
    try:
        sandbox = await provider.create(
            principal=SandboxPrincipal(subject="ak-sandbox-check"), policy=operator.policy(profile)
        )
    except Exception as error:
        yield "a sandbox starts", str(error)
        return
    try:
        yield "a sandbox starts", None
        for language in provider.capabilities.languages:
            yield await _attempt(f"{language} runs", partial(sandbox.execute_code, "", language))
        for ecosystem, prefix in getattr(block, "package_installers", {}).items():
            ask = partial(_ask_for_help, sandbox, prefix, has_shell=provider.capabilities.shell)
            yield await _attempt(f"the {ecosystem} installer is there", ask)
    finally:
        if profile.environment != "attached":
            await provider.destroy(sandbox.id)


async def _ask_for_help(sandbox: Sandbox, prefix: list[str], *, has_shell: bool) -> SandboxResult:
    argv = [*prefix, "--help"]
    if has_shell:
        return await sandbox.execute_command(shlex.join(argv))
    return await sandbox.execute_code(_RUN_WITHOUT_SHELL.format(argv))


async def _attempt(
    what: str, action: Callable[[], Awaitable[SandboxResult | None]]
) -> tuple[str, str | None]:
    progress(f"checking that {what}")
    try:
        result = await action()
    except Exception as error:
        return what, str(error)
    if result is None or result.exit_code == 0:
        return what, None
    return (
        what,
        f"exit code {result.exit_code}: {_native.clip(result.stderr.strip() or result.stdout.strip(), 300)!r}",
    )
