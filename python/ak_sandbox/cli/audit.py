"""`ak-sandbox audit`."""

import asyncio
import sys
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path
from typing import cast

import click
from agentkernel.sandbox import SandboxPolicy

from ak_sandbox import _native
from ak_sandbox._calls import call
from ak_sandbox.cli import common
from ak_sandbox.cli.history import History, Install, Release, read, with_rotated
from ak_sandbox.deployment import profiles
from ak_sandbox.errors import SandboxConfigError
from ak_sandbox.host import stock
from ak_sandbox.host.types import Policy, SandboxConfig
from ak_sandbox.providers.base import NativeProvider


@click.command()
@click.argument(
    "logs", metavar="[LOG]...", nargs=-1, type=click.Path(exists=True, dir_okay=False, allow_dash=True)
)
@common.options
def audit(logs: tuple[str, ...], path: Path | None, profile: str | None, as_json: bool) -> None:
    """List who installed what today's advisories and deny would block.

    It reads sandbox.audit_log and its rotated files, or each LOG, which may end in .gz or be - for
    standard input. It exits with 1 if anything is now blocked, or if a log, an install's line or the
    source of advisories cannot be read.
    """
    config = common.load(path, profile, as_json)
    if not logs and config.audit_log in (None, "stderr"):
        common.fail(["name a LOG, since sandbox.audit_log is not a file"], as_json, common.BAD_USAGE)
    try:
        installs = read(logs or with_rotated(str(config.audit_log)), profile)
    except ValueError as error:
        common.fail([str(error)], as_json, common.PROBLEM_FOUND)
    warnings, errors = installs.warnings(), list[str]()
    if installs.damaged:
        errors.append(f"{installs.damaged} installs' lines are damaged")
    blocked = asyncio.run(_review(config, installs, warnings, errors))
    found = [
        (release, blocked[release], install)
        for release in sorted(blocked)
        for install in installs.of(release)
    ]
    if as_json:
        rows = [
            release._asdict()
            | {"rule": verdict["rule"], "reason": verdict["hidden"], "advisories": verdict["advisories"]}
            | asdict(install)
            for release, verdict, install in found
        ]
        summary = {"ok": not (found or errors), "checked": len(installs.releases), "period": installs.period}
        common.print_json(summary | {"blocked": rows, "warnings": warnings, "errors": errors})
    else:
        _print(found, installs, warnings, errors)
    sys.exit(common.PROBLEM_FOUND if found or errors else 0)


async def _review(
    config: SandboxConfig, installs: History, warnings: list[str], errors: list[str]
) -> dict[Release, "_native.Verdict"]:
    """The releases that their profiles would now block."""
    groups, blocked = defaultdict[tuple[str, str], list[Release]](list), dict[Release, "_native.Verdict"]()
    for release in installs.releases:
        groups[release.profile, release.ecosystem].append(release)
    for (logged, ecosystem), all_releases in groups.items():
        name = logged if logged in config.profiles else config.default_profile
        label = f"profile '{_native.printable(logged)}', {_native.printable(ecosystem)}"
        common.progress(f"{label}: checking {len(all_releases)} releases")
        releases = [release for release in all_releases if release.version]
        try:
            policy = stock.policy_of(profiles.named(config, name))
            verdicts = await _review_releases(name, ecosystem, releases, policy) if releases else []
        except Exception as error:
            errors.append(f"{label}: {error}")
            continue
        if name != logged:
            warnings.append(f"{label}: the profile is gone, so the rules of '{name}' were used")
        reviewed = dict(zip(releases, verdicts, strict=True))
        install = cast(Policy, policy).package_install
        if unasked := sorted(
            {
                _native.printable(release.name)
                for release, one in reviewed.items()
                if not one["has_advisories"]
            }
        ):
            is_on = install and install.advisories
            why = (
                f"names that are pinned to an index: {', '.join(unasked)}"
                if is_on
                else "all, since package_install.advisories is not set"
            )
            warnings.append(f"{label}: only deny was checked for {why}")
        blocked |= {release: one for release, one in reviewed.items() if one["rule"]}
        only_deny = SandboxPolicy.model_validate(
            {"package_install": {"ecosystems": [ecosystem], "deny": install and install.deny}}
        )
        for spec in (release for release in all_releases if not release.version):
            if _native.authorize(
                "install_packages", {"packages": [spec.name], "ecosystem": ecosystem}, only_deny
            ).refusal:
                blocked[spec] = {
                    "version": "",
                    "rule": "deny",
                    "hidden": "package_install.deny",
                    "advisories": [],
                    "has_advisories": False,
                }
    return blocked


async def _review_releases(
    name: str, ecosystem: str, releases: list[Release], policy: SandboxPolicy
) -> list["_native.Verdict"]:
    if not isinstance(provider := profiles.provider(name), NativeProvider):
        raise SandboxConfigError("its provider is not one of ak-sandbox's, so nothing can be checked")
    return await call(
        provider._native.review, ecosystem, [(one.name, one.version) for one in releases], policy
    )


def _print(
    found: list[tuple[Release, "_native.Verdict", Install]],
    installs: History,
    warnings: list[str],
    errors: list[str],
) -> None:
    last = None
    for release, verdict, install in found:
        if release != last:
            name, version, ecosystem, profile = map(
                _native.printable, (release.name, release.version, release.ecosystem, release.profile)
            )
            title = f"{name} {version}" if release.version else name
            click.secho(f"{title} ({ecosystem}, profile {profile}): {verdict['hidden']}", bold=True)
            last = release
        fields = asdict(install)
        how, fate = fields.pop("how"), " (since removed)" if fields.pop("is_removed") else ""
        said = " ".join(f"{key}={_native.printable(value)}" for key, value in fields.items() if value)
        common.print_row(how, said + fate, "red")
    for label, colour, texts in (("warning", "yellow", warnings), ("error", "red", errors)):
        for text in texts:
            common.print_row(label, text, colour)
    count = len({release for release, _, _ in found})
    period = " from " + " to ".join(map(_native.printable, installs.period)) if installs.period else ""
    ending = ", and some were not checked" if errors else ""
    click.echo(
        f"{count} of {len(installs.releases)} releases installed{period} would now be blocked{ending}."
    )
