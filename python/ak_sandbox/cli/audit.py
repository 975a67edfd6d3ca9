"""`ak-sandbox audit`."""

import asyncio
import sys
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path

import click

from ak_sandbox import _native
from ak_sandbox._calls import call
from ak_sandbox.cli import common
from ak_sandbox.cli.history import History, Install, Release, read
from ak_sandbox.errors import SandboxConfigError
from ak_sandbox.host import operator
from ak_sandbox.host.types import SandboxConfig
from ak_sandbox.providers.base import NativeProvider


@click.command()
@click.argument(
    "logs", metavar="[LOG]...", nargs=-1, type=click.Path(exists=True, dir_okay=False, allow_dash=True)
)
@common.options
def audit(logs: tuple[str, ...], path: Path | None, profile: str | None, as_json: bool) -> None:
    """List who installed what today's advisories and deny would block.

    It reads sandbox.audit_log, or each LOG, which may end in .gz or be - for standard input. It exits
    with 1 if anything is now blocked, or could not be checked.
    """
    config = common.load(path, profile, as_json)
    if not logs and config.audit_log in (None, "stderr"):
        common.fail(["name a LOG, since sandbox.audit_log is not a file"], as_json, common.BAD_USAGE)
    try:
        installs = read(logs or (str(config.audit_log),), profile)
    except ValueError as error:
        common.fail([str(error)], as_json, common.PROBLEM_FOUND)
    warnings, errors = installs.warnings(), list[str]()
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
        summary = {"ok": not (found or errors), "checked": len(installs.releases)}
        common.print_json(summary | {"blocked": rows, "warnings": warnings, "errors": errors})
    else:
        _print(found, len(installs.releases), warnings, errors)
    sys.exit(common.PROBLEM_FOUND if found or errors else 0)


async def _review(
    config: SandboxConfig, installs: History, warnings: list[str], errors: list[str]
) -> dict[Release, "_native.Verdict"]:
    """The releases that their profiles would now block."""
    groups, blocked = defaultdict[tuple[str, str], list[Release]](list), dict[Release, "_native.Verdict"]()
    for release in installs.releases:
        groups[release.profile, release.ecosystem].append(release)
    for (logged, ecosystem), releases in groups.items():
        name = logged if logged in config.profiles else config.default_profile
        label = f"profile '{_native.printable(logged)}', {_native.printable(ecosystem)}"
        common.progress(f"{label}: checking {len(releases)} releases")
        try:
            provider, profile = operator.provider(name), config.profiles[name]
            if not isinstance(provider, NativeProvider):
                raise SandboxConfigError("its provider is not one of ak-sandbox's, so nothing can be checked")
            pairs = [(release.name, release.version) for release in releases]
            verdicts = await call(provider._native.review, ecosystem, pairs, operator.policy(profile))
        except Exception as error:
            errors.append(f"{label}: {error}")
            continue
        if name != logged:
            warnings.append(f"{label}: the profile is gone, so the rules of '{name}' were used")
        if not (profile.policy.package_install and profile.policy.package_install.advisories):
            warnings.append(f"{label}: package_install.advisories is not set, so only deny was checked")
        elif unasked := sorted(
            {r.name for r, v in zip(releases, verdicts, strict=True) if not v["has_advisories"]}
        ):
            warnings.append(
                f"{label}: only deny was checked for names that are pinned to an index: {', '.join(map(_native.printable, unasked))}"
            )
        blocked |= {release: one for release, one in zip(releases, verdicts, strict=True) if one["rule"]}
    return blocked


def _print(
    found: list[tuple[Release, "_native.Verdict", Install]],
    checked: int,
    warnings: list[str],
    errors: list[str],
) -> None:
    last = None
    for release, verdict, install in found:
        if release != last:
            name, version, ecosystem, profile = map(
                _native.printable, (release.name, release.version, release.ecosystem, release.profile)
            )
            click.secho(f"{name} {version} ({ecosystem}, profile {profile}): {verdict['hidden']}", bold=True)
            last = release
        fields = asdict(install)
        how, fate = fields.pop("how"), " (since removed)" if fields.pop("is_removed") else ""
        said = " ".join(f"{key}={_native.printable(value)}" for key, value in fields.items() if value)
        common.print_row(how, said + fate, "red")
    for label, colour, texts in (("warning", "yellow", warnings), ("error", "red", errors)):
        for text in texts:
            common.print_row(label, text, colour)
    count = len({release for release, _, _ in found})
    click.echo(
        f"{count} of {checked} installed releases would now be blocked"
        + (", and some were not checked." if errors else ".")
    )
