"""`ak-sandbox inventory`."""

import sys
from pathlib import Path

import click

from ak_sandbox import _native
from ak_sandbox.cli import common, cyclonedx, records
from ak_sandbox.deployment import profiles
from ak_sandbox.errors import SandboxError
from ak_sandbox.host.types import SandboxConfig
from ak_sandbox.rules import provider_key

_HEADINGS = (
    "PACKAGE",
    "VERSION",
    "ECOSYSTEM",
    "SANDBOX",
    "FOLDER",
    "PROFILE",
    "OWNER",
    "CONVERSATION",
    "STATE",
)


@click.command()
@click.option(
    "--package", metavar="NAME", help="List only this one. It may have * and versions, as under deny."
)
@click.option(
    "--format",
    "form",
    type=click.Choice(["table", "json", "cyclonedx"]),
    default="table",
    help="Print it in this form.",
)
@common.options
def inventory(package: str | None, form: str, path: Path | None, profile: str | None, as_json: bool) -> None:
    """List what is installed in which sandbox now, and for whom.

    It reads the workers' records in sandbox.state_dir, and reaches no sandbox. It exits with 1 if a record
    cannot be read.
    """
    form = "json" if as_json and form == "table" else form
    as_json = form == "json"
    config = common.load(path, profile, as_json)
    try:
        found = records.read(config, common.state_dir(config, as_json), profile, package)
    except (SandboxError, ValueError) as error:
        common.fail(
            [str(error)], as_json, common.BAD_USAGE if isinstance(error, ValueError) else common.PROBLEM_FOUND
        )
    sandboxes = [one for one in found.sandboxes if one["packages"] or not package]
    errors = (
        [f"{found.unreadable} records cannot be read, so the list is not whole"] if found.unreadable else []
    )
    warnings = unlisted(config, profile)
    if found.others:
        warnings.append(
            f"{found.others} sandboxes of other deployments have records there too, and are left out"
        )
    deployment = profiles.deployment(config)
    if as_json:
        common.print_json(
            {
                "ok": not errors,
                "deployment": deployment,
                "sandboxes": sandboxes,
                "warnings": warnings,
                "errors": errors,
            }
        )
        sys.exit(common.PROBLEM_FOUND if errors else 0)
    if form == "cyclonedx":
        common.print_json(cyclonedx.document(deployment, sandboxes))
    elif rows := sorted(_row(one, line) for one in sandboxes for line in one["packages"]):
        common.print_table(_HEADINGS, rows)
    else:
        click.echo(f"None in the {len(found.sandboxes)} sandboxes of deployment '{deployment}'.")
    common.remark([], warnings)
    if errors:
        common.fail(errors, as_json, common.PROBLEM_FOUND)


def unlisted(config: SandboxConfig, only: str | None) -> list[str]:
    """A warning for each profile that installs with no gateway, since no record has what that installs."""
    warnings = []
    for name, profile in config.profiles.items():
        install, registries = profile.policy.package_install, provider_key(profile, "package_registries")
        lacking = [
            one
            for one in (install.ecosystems if install else ())
            if not isinstance(registries, dict) or one not in registries
        ]
        if lacking and only in (None, name):
            warnings.append(
                f"profile '{name}' installs {', '.join(lacking)} packages with no gateway, so those can be "
                "neither listed nor recalled; set package_registries"
            )
    return warnings


def _row(sandbox: "_native.ListedSandbox", line: "_native.ListedPackage") -> tuple[str, ...]:
    owner = sandbox["owner"]
    return (
        line["name"],
        line["version"],
        line["ecosystem"],
        records.short_id(sandbox["id"]),
        "(by a command)" if line["by_command"] else line["folder"] or ".",
        sandbox["profile"],
        records.name_of(owner),
        (owner and owner["ak_session_id"]) or "-",
        sandbox["state"] + (", revoked" if line["revoked"] else ""),
    )
