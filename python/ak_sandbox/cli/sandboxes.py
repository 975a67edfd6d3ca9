"""`ak-sandbox ps`, `gc` and `rm`."""

import asyncio
import contextlib
import sys
from pathlib import Path
from typing import Any, cast

import click

from ak_sandbox import _native
from ak_sandbox.cli import common, records
from ak_sandbox.deployment import profiles
from ak_sandbox.errors import SandboxError
from ak_sandbox.host import stock
from ak_sandbox.host.types import SandboxConfig
from ak_sandbox.providers.container import ContainerProvider
from ak_sandbox.rules import provider_key

_MIN_PREFIX_CHARS = 4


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


@click.command()
@click.argument("ids", metavar="ID...", nargs=-1, required=True)
@common.options
def rm(ids: tuple[str, ...], path: Path | None, profile: str | None, as_json: bool) -> None:
    """Remove sandboxes, with their processes and retained files.

    An ID is one that ps or inventory shows, or its first characters if no other starts so. The
    conversation's next call gets an empty sandbox, and a notice.
    """
    config = common.load(path, profile, as_json)
    _finish(config, *asyncio.run(_remove(config, profile, ids)), as_json)


def _recorded(config: SandboxConfig, only: str | None) -> dict[str, "_native.ListedSandbox"]:
    """The records that can be read, by id. The engine's own list does without them."""
    folder = Path(config.state_dir) if config.state_dir else _native.default_state_dir()
    with contextlib.suppress(SandboxError):
        return {one["id"]: one for one in records.read(config, folder, only).sandboxes} if folder else {}
    return {}


def _matching(written: str, sandboxes: list[dict[str, Any]]) -> list[dict[str, Any]]:
    exact = [one for one in sandboxes if written in (one["id"], one["name"], one["id"].rpartition("/")[2])]
    # A profile's ids may all start alike, and end with a part of their own.
    begun = [
        one
        for one in sandboxes
        if any(name.startswith(written) for name in (one["id"], one["name"], one["name"].rpartition("-")[2]))
    ]
    return exact or (begun if len(written) >= _MIN_PREFIX_CHARS else [])


async def _remove(
    config: SandboxConfig, only: str | None, ids: tuple[str, ...]
) -> tuple[list[dict[str, Any]], list[str]]:
    listed, unlisted = await _find(config, only)
    known: dict[str, dict[str, Any]] = {
        one["id"]: {
            "id": one["id"],
            "name": records.short_id(one["id"]),
            "profile": one["profile"],
            "idle_seconds": None,
            "stray": None,
        }
        for one in _recorded(config, only).values()
        if one["profile"] in config.profiles
    } | {one["id"]: one for one in listed}
    removed, errors = [], []
    for written in dict.fromkeys(ids):
        label, found = _native.printable(written), _matching(written, list(known.values()))
        if len(found) != 1:
            many = f"{len(found)} sandboxes start with {label}; write more of the id"
            errors += (
                [many]
                if found
                else [f"this deployment has no sandbox {label}; see ps and inventory", *unlisted]
            )
            continue
        sandbox: dict[str, Any] = found[0] | {"owner": found[0].get("owner"), "state": "removed"}
        profile = config.profiles[sandbox["profile"]]
        try:
            if profile.environment == "attached" or provider_key(profile, "attach_to"):
                raise SandboxError("it is an attach_to target, which is never removed")
            common.progress(f"removing {sandbox['name']}")
            await profiles.provider(sandbox["profile"]).destroy(sandbox["id"])
            removed.append(sandbox)
        except Exception as error:
            errors.append(f"{label}: {error}")
    return removed, list(dict.fromkeys(errors))


async def _find(config: SandboxConfig, only: str | None) -> tuple[list[dict[str, Any]], list[str]]:
    targets = [
        str(target) for profile in config.profiles.values() if (target := provider_key(profile, "attach_to"))
    ]
    sandboxes: dict[str, dict[str, Any]] = {}
    errors, owners = [], {one["id"]: one["owner"] for one in _recorded(config, only).values()}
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
                sandboxes.setdefault(
                    sandbox["id"],
                    sandbox | {"profile": name, "expired": is_expired, "owner": owners.get(sandbox["id"])},
                )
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
    if sandboxes:
        common.print_table(
            ("NAME", "PROFILE", "STATE", "IDLE", "OWNER", "CONVERSATION"), map(_row, sandboxes)
        )
    else:
        click.echo(f"None in deployment '{deployment}'.")
    if errors:
        common.fail(errors, as_json, common.PROBLEM_FOUND)


def _row(sandbox: dict[str, Any]) -> tuple[str, ...]:
    owner, seconds = sandbox["owner"], sandbox["idle_seconds"]
    return (
        sandbox["name"],
        "(stray)" if sandbox["stray"] else sandbox["profile"],
        sandbox["state"],
        "unknown" if seconds is None else f"{seconds:.0f} s",
        records.name_of(owner),
        (owner and owner["ak_session_id"]) or "-",
    )
