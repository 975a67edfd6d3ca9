"""`ak-sandbox revoke`."""

import re
from pathlib import Path

import click

from ak_sandbox import _native
from ak_sandbox.cli import common, records
from ak_sandbox.cli.inventory import unlisted
from ak_sandbox.errors import SandboxError

_VERSION = re.compile(r"v?\d+(\.\d+)+[\w.+-]*")


@click.command()
@click.argument("specs", metavar="[SPEC]...", nargs=-1)
@click.option(
    "--ecosystem",
    "-e",
    default="python",
    show_default=True,
    metavar="NAME",
    help="Where the packages come from.",
)
@click.option("--list", "lists", is_flag=True, help="List what is revoked.")
@click.option("--undo", is_flag=True, help="Let these releases be installed again.")
@common.options
def revoke(
    specs: tuple[str, ...],
    ecosystem: str,
    lists: bool,
    undo: bool,
    path: Path | None,
    profile: str | None,
    as_json: bool,
) -> None:
    """Block releases on every worker that shares state_dir, and recall them.

    A SPEC is written as under deny: name, name==1.2.3 or 'name<2' for python, and name@1.2.3 for node.
    Once this returns, no worker installs it, a sandbox that has it can connect to nothing, and it is
    removed before that sandbox's next call.
    """
    if bool(specs) == lists or (lists and undo):
        raise click.UsageError("name a SPEC, or give --list alone")
    if version := next(filter(_VERSION.fullmatch, specs), None):
        raise click.UsageError(
            f"{version} is a version; join it to its name, as in name=={version} or name@{version}"
        )
    if profile is not None:
        raise click.UsageError("a release is revoked for every profile, so leave out --profile")
    config = common.load(path, None, as_json)
    folder = common.state_dir(config, as_json)
    warnings = [] if lists or undo else unlisted(config, None)
    if not (folder / "records-1").is_dir():
        warnings.append(
            f"no worker has used {folder} yet; check that this is the workers' state_dir, and their user"
        )
    try:
        if specs:
            _native.revoke(folder, ecosystem, [spec.strip() for spec in specs], undo)
        revoked = _native.revocations(folder)
    except (SandboxError, ValueError) as error:
        is_of_the_folder = getattr(error, "code", None) == "state_dir"
        hint = "" if is_of_the_folder else "; --ecosystem says which kind it is"
        common.fail(
            [f"{error}{hint}"], as_json, common.PROBLEM_FOUND if is_of_the_folder else common.BAD_USAGE
        )
    try:
        sandboxes = records.read(config, folder, None).sandboxes
        holders = [one["id"] for one in sandboxes if any(line["revoked"] for line in one["packages"])]
        warnings += [] if undo else _namesakes(specs, ecosystem, sandboxes)
    except SandboxError as error:
        holders = []
        warnings.append(f"who has it cannot be told: {error}")
    if as_json:
        common.print_json(
            {
                "ok": True,
                "state_dir": str(folder),
                "revoked": revoked,
                "sandboxes": holders,
                "warnings": warnings,
            }
        )
        return
    if not lists:
        click.echo(
            f"{'No longer revoked' if undo else 'Revoked'} for {ecosystem}, in {folder}: {', '.join(specs)}"
        )
    elif revoked:
        common.print_table(
            ("SPEC", "ECOSYSTEM", "SINCE"),
            [(one["spec"], one["ecosystem"], f"{one['at'][:19]}Z") for one in revoked],
        )
    else:
        click.echo(f"Nothing is revoked in {folder}.")
    if holders:
        click.echo(
            f"Sandboxes that still have a revoked release: {len(holders)}. ak-sandbox inventory lists them."
        )
    common.remark([], warnings)


def _namesakes(specs: tuple[str, ...], ecosystem: str, sandboxes: list["_native.ListedSandbox"]) -> list[str]:
    """A warning for each bare name that is installed from another ecosystem, and still permitted there."""
    lines = (line for sandbox in sandboxes for line in sandbox["packages"])
    found = {
        (line["name"], line["ecosystem"]) for line in lines if line["name"] in specs and not line["revoked"]
    }
    return [
        f"{name} is installed from {other}, and only the {ecosystem} package is revoked; add --ecosystem {other} if you meant that one"
        for name, other in sorted(found)
    ]
