"""`ak-sandbox ps` and `ak-sandbox gc`."""

import asyncio
import sys
from pathlib import Path
from typing import Any, cast

import click

from ak_sandbox import _native
from ak_sandbox.cli import common
from ak_sandbox.deployment import profiles
from ak_sandbox.host import stock
from ak_sandbox.host.types import SandboxConfig
from ak_sandbox.providers.container import ContainerProvider
from ak_sandbox.rules import provider_key


@click.command()
@common.options
def ps(path: Path | None, profile: str | None, as_json: bool) -> None:
    """List this deployment's containers, pods and bubblewrap sandboxes."""
    config = common.load(path, profile, as_json)
    _finish(config, *asyncio.run(_find(config, profile)), as_json)


@click.command()
@click.option("--dry-run", is_flag=True, help="Only say what would be removed.")
@common.options
def gc(dry_run: bool, path: Path | None, profile: str | None, as_json: bool) -> None:
    """Remove sandboxes that are idle past their profile's limit, and save their work under `retain`.

    It also removes those of a profile that is gone, and of a deployment with no name, once they are
    past the limit that they carry. It leaves alone a sandbox that is in use or whose idle time is not
    known, an attach_to target, and those of every other named deployment.
    """
    config = common.load(path, profile, as_json)
    _finish(config, *asyncio.run(_collect(config, profile, dry_run)), as_json)


async def _find(config: SandboxConfig, only: str | None) -> tuple[list[dict[str, Any]], list[str]]:
    targets = [
        str(target) for profile in config.profiles.values() if (target := provider_key(profile, "attach_to"))
    ]
    sandboxes: dict[str, dict[str, Any]] = {}
    errors = []
    for name, profile in config.profiles.items():
        kind = profiles.provider_class(profile)
        if (
            only not in (None, name)
            or profile.environment == "attached"
            or not (kind and issubclass(kind, ContainerProvider))
        ):
            continue
        common.progress(f"{name}: looking for sandboxes")
        try:
            provider = cast(ContainerProvider, profiles.provider(name))
            found = await provider.find_sandboxes(stock.policy_of(profile), list(config.profiles))
        except Exception as error:
            errors.append(f"profile '{name}': {error}")
            continue
        for sandbox in found:
            is_target = any(
                sandbox["id"].startswith(target) or sandbox["name"] == target for target in targets
            )
            limit = sandbox["stray"]["idle_timeout"] if sandbox["stray"] else profile.idle_timeout
            is_expired = not is_target and _native.is_idle(limit, sandbox["idle_seconds"] or 0)
            # Another deployment may still be using a stray that has not expired.
            if is_expired or not sandbox["stray"]:
                sandboxes.setdefault(sandbox["id"], sandbox | {"profile": name, "expired": is_expired})
    return list(sandboxes.values()), errors


async def _collect(
    config: SandboxConfig, only: str | None, dry_run: bool
) -> tuple[list[dict[str, Any]], list[str]]:
    sandboxes, errors = await _find(config, only)
    expired = [sandbox | {"state": "would be removed"} for sandbox in sandboxes if sandbox["expired"]]
    for sandbox in () if dry_run else expired:
        common.progress(f"removing {sandbox['name']}")
        try:
            provider = cast(ContainerProvider, profiles.provider(sandbox["profile"]))
            if provider._retain is None and not sandbox["stray"]:
                await provider.destroy(sandbox["id"])
            elif not await provider._retire(sandbox["id"], bool(sandbox["stray"])):
                sandbox["state"] = "kept"
                continue
            sandbox["state"] = "removed"
        except Exception as error:
            sandbox["state"] = "not removed"
            errors.append(f"{sandbox['name']}: {error}")
    return expired, errors


def _finish(config: SandboxConfig, sandboxes: list[dict[str, Any]], errors: list[str], as_json: bool) -> None:
    deployment = profiles.deployment(config)
    if as_json:
        common.print_json(
            {"ok": not errors, "deployment": deployment, "sandboxes": sandboxes, "errors": errors}
        )
        sys.exit(common.PROBLEM_FOUND if errors else 0)
    line = "{:<24} {:<16} {:<17} {}".format
    click.secho(
        line("NAME", "PROFILE", "STATE", "IDLE") if sandboxes else f"None in deployment '{deployment}'.",
        bold=bool(sandboxes),
    )
    for sandbox in sandboxes:
        idle = "unknown" if sandbox["idle_seconds"] is None else f"{sandbox['idle_seconds']:.0f} s"
        click.echo(
            line(
                sandbox["name"], "(stray)" if sandbox["stray"] else sandbox["profile"], sandbox["state"], idle
            )
        )
    if errors:
        common.fail(errors, as_json, common.PROBLEM_FOUND)
