"""`ak-sandbox init`."""

import asyncio
import json
import os
import re
import secrets
from pathlib import Path

import click

from ak_sandbox.cli import common
from ak_sandbox.cli.compose import ADVISORIES_VARIABLE, CONDA_VARIABLE, Remarks, compose
from ak_sandbox.errors import SandboxError
from ak_sandbox.host.activation import activate
from ak_sandbox.host.provider_config import config_path


@click.command()
@click.option("--print", "only_prints", is_flag=True, help="Print the config, and write no file.")
@click.option(
    "--config",
    "path",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write this file in place of config.yaml.",
)
@click.option(
    "--advisories",
    metavar="URL|PATH|none",
    envvar=ADVISORIES_VARIABLE,
    show_envvar=True,
    help="An OSV API, or a folder of OSV exports. The default is OSV's public API, if it answers.",
)
@click.option(
    "--conda",
    metavar="URL|none",
    envvar=CONDA_VARIABLE,
    show_envvar=True,
    help="A conda channel, for programs and libraries. The default is the one that conda or mamba uses here, if any.",
)
def init(only_prints: bool, path: Path | None, advisories: str | None, conda: str | None) -> None:
    """Write a secure config for this machine.

    It uses bubblewrap or Docker, whichever works, and the indexes that pip, npm and conda use here. It blocks
    known malware and keeps an audit log. No password is copied. It never overwrites a file, and prints
    the block to add to one.
    """
    activate()
    path, remarks = path or config_path(), Remarks()
    try:
        text = asyncio.run(compose(advisories, _deployment(path.absolute().parent), remarks, conda))
    except (SandboxError, ValueError) as error:
        common.fail([str(error)], False, common.PROBLEM_FOUND)
    if only_prints or os.path.lexists(path):
        click.echo(text, nl=False)
        remarks.advice += (
            [] if only_prints else [f"{path} exists and was left as it is; add the block above to it"]
        )
    else:
        try:
            with path.open("x") as file:
                file.write(text)
        except OSError as error:
            common.fail([f"{path} cannot be written: {error.strerror}"], False, common.PROBLEM_FOUND)
        remarks.advice.append(
            f"wrote {path}; try: ak-sandbox run --install humanize --code 'import humanize'"
        )
    common.remark(remarks.advice, remarks.warnings)


def _deployment(folder: Path) -> list[str]:
    """The lines that name the deployment and its audit log, which is kept where a new release's folder does not move it."""
    name = "-".join([*re.findall(r"[a-z0-9]+", folder.name.lower()[:40]), secrets.token_hex(3)])
    state = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state") / "ak-sandbox"
    try:
        state.expanduser().mkdir(mode=0o700, parents=True, exist_ok=True)
    except (OSError, RuntimeError):
        state = folder
    return [
        f"deployment: {json.dumps(name)}  # the label of this deployment's sandboxes",
        f"audit_log: {json.dumps(str(state / f'{name}.audit.jsonl'), ensure_ascii=False)}",
    ]
