"""`check --live`: tries a profile in a sandbox that is then destroyed."""

import shlex
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import partial
from typing import NamedTuple, cast

from agentkernel.sandbox import Sandbox, SandboxPolicy, SandboxResult

from ak_sandbox import _native
from ak_sandbox._calls import call
from ak_sandbox.cli.common import progress
from ak_sandbox.cli.sample import PRINCIPAL, install_sample
from ak_sandbox.deployment import profiles
from ak_sandbox.host import stock
from ak_sandbox.host.types import ProfileConfig
from ak_sandbox.providers.base import NativeProvider

_RUN_WITHOUT_SHELL = "import os; os.execvp({0!r}[0], {0!r})"


class Trial(NamedTuple):
    """One thing that was tried, what was wrong with it, and what could not be checked."""

    what: str
    problem: str | None = None
    doubts: Sequence[str] = ()


async def try_profile(name: str, profile: ProfileConfig) -> AsyncIterator[Trial]:
    """Try the profile's registries, its sandbox, its runtimes and its installers."""
    provider, policy = profiles.provider(name), stock.policy_of(profile)
    policy = policy.model_copy(update={"languages": None})  # So that every runtime is tried.
    block = provider._block if isinstance(provider, NativeProvider) else None
    registries = getattr(block, "package_registries", ())
    for ecosystem in registries:
        probe = partial(cast(NativeProvider, provider).probe_registry, ecosystem, policy)
        yield await _attempt(f"the {ecosystem} registry answers", probe)
        install = profile.policy.package_install
        if install and install.advisories and ecosystem in _native.OSV_ECOSYSTEMS:
            ask_source = partial(_ask_advisories, cast(NativeProvider, provider), ecosystem, policy)
            yield await _attempt(f"the {ecosystem} advisories can be read", ask_source)

    for secret in getattr(block, "secrets", ()):
        progress(f"reading the secret {secret}")
        problem = await call(cast(NativeProvider, provider)._native.probe_secret, secret)
        yield Trial(f"the secret {secret} can be read", problem)

    progress(f"{name}: starting a sandbox, which may pull its image")
    try:
        sandbox = await provider.create(principal=PRINCIPAL, policy=policy)
    except Exception as error:
        yield Trial("a sandbox starts", str(error))
        return
    try:
        yield Trial("a sandbox starts")
        for language in provider.capabilities.languages:
            yield await _attempt(f"{language} runs", partial(sandbox.execute_code, "", language))
        installers = getattr(block, "package_installers", {})
        for ecosystem in dict.fromkeys([*installers, *registries]):
            if prefix := installers.get(ecosystem):
                ask = partial(_ask_for_help, sandbox, prefix, has_shell=provider.capabilities.shell)
                yield (trial := await _attempt(f"the {ecosystem} installer is there", ask))
                if trial.problem:
                    continue
            if ecosystem in registries and profile.environment != "attached":
                sample = partial(
                    install_sample, cast(NativeProvider, provider), sandbox.id, ecosystem, policy
                )
                yield await _attempt(f"a {ecosystem} package installs through the gateway", sample)
    finally:
        if profile.environment != "attached":
            await provider.destroy(sandbox.id)


async def _ask_advisories(provider: NativeProvider, ecosystem: str, policy: SandboxPolicy) -> list[str]:
    (verdict,) = await call(provider._native.review, ecosystem, [("ak-sandbox-check", "1.0.0")], policy)
    return [] if verdict["has_advisories"] else ["the API was not asked, since names are pinned to an index"]


async def _ask_for_help(sandbox: Sandbox, prefix: list[str], *, has_shell: bool) -> SandboxResult:
    argv = [*prefix, "--help"]
    if has_shell:
        return await sandbox.execute_command(shlex.join(argv))
    return await sandbox.execute_code(_RUN_WITHOUT_SHELL.format(argv))


async def _attempt(what: str, action: Callable[[], Awaitable[SandboxResult | list[str]]]) -> Trial:
    progress(f"checking that {what}")
    try:
        result = await action()
    except Exception as error:
        return Trial(what, str(error))
    if isinstance(result, list):
        return Trial(what, doubts=result)
    if result.exit_code == 0:
        return Trial(what)
    said = _native.clip(result.stderr.strip() or result.stdout.strip(), 300)
    return Trial(what, "; ".join(filter(None, (f"exit code {result.exit_code}: {said!r}", result.notice))))
