"""`ak-sandbox run`."""

import asyncio
import os
import re
import shlex
import signal
import sys
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any, NamedTuple, cast

import click
import yaml
from click.core import ParameterSource

from ak_sandbox import spelling
from ak_sandbox.cli import application, common
from ak_sandbox.cli.compose import ADVISORIES_VARIABLE, CONDA_VARIABLE, Remarks, compose
from ak_sandbox.cli.project import copy_in
from ak_sandbox.deployment import profiles
from ak_sandbox.errors import SandboxTimeoutError
from ak_sandbox.host.types import Manager, Result, SandboxConfig

TIMED_OUT = 124
NOT_RUN = 125

_TERMINAL_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class _Wanted(NamedTuple):
    specs: list[str]
    project: Path | None
    groups: list[str]
    ecosystem: str | None


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1)
@click.option(
    "--install", "-i", "specs", metavar="SPEC", multiple=True, help="Install this first. May be repeated."
)
@click.option(
    "--project",
    type=click.Path(exists=True, path_type=Path),
    help="Copy this folder, or this manifest's, into the workspace and install what it needs.",
)
@click.option(
    "--group",
    "groups",
    metavar="NAME",
    multiple=True,
    help="An extra or group of the project. May be repeated.",
)
@click.option("--ecosystem", default="python", show_default=True, help="Where the packages come from.")
@click.option("--code", "-c", metavar="SOURCE", help="Run this code in place of a command.")
@click.option("--language", default="python", show_default=True, help="The language of the code.")
@common.options
def run(
    command: tuple[str, ...],
    specs: tuple[str, ...],
    project: Path | None,
    groups: tuple[str, ...],
    ecosystem: str,
    code: str | None,
    language: str,
    path: Path | None,
    profile: str | None,
    as_json: bool,
) -> None:
    """Install packages and run code or COMMAND in a throw-away sandbox.

    It goes through the same guard as an agent. With no config it uses the profile that `init` would
    write. A COMMAND of one argument is a shell line.

    It exits with the program's code, or 124 after a timeout, or 125 if the request was refused or
    the install failed.
    """
    if (code is not None and command) or not (specs or project or command or code is not None):
        raise click.UsageError("give --code or a command, not both, or only --install or --project")
    if groups and project is None:
        raise click.UsageError("--group needs --project")
    config = common.load(path, profile, as_json, fallback=_as_init_would_write)
    name = profile or config.default_profile
    work = {"code": code, "language": language} if code is not None else {}
    if command:
        work = {"command": command[0] if len(command) == 1 else shlex.join(command)}
    is_given = click.get_current_context().get_parameter_source("ecosystem") is not ParameterSource.DEFAULT
    wanted = _Wanted(list(specs), project, list(groups), spelling.ecosystem(ecosystem) if is_given else None)
    try:
        document = asyncio.run(_run(config, name, wanted, work, as_json))
    except asyncio.CancelledError:
        sys.exit(128 + signal.SIGTERM)
    except Exception as error:
        common.fail([str(error)], as_json, TIMED_OUT if isinstance(error, SandboxTimeoutError) else NOT_RUN)
    if as_json:
        common.print_json(document)
    sys.exit(document["exit_code"])


def _as_init_would_write() -> object:
    remarks = Remarks()
    advisories, conda = (os.environ.get(name) or None for name in (ADVISORIES_VARIABLE, CONDA_VARIABLE))
    text = asyncio.run(compose(advisories, [], remarks, conda))
    common.remark([], remarks.warnings)
    return yaml.safe_load(text)["sandbox"]


async def _run(
    config: SandboxConfig, name: str, wanted: _Wanted, work: dict[str, str], as_json: bool
) -> dict[str, Any]:
    document: dict[str, Any] = {"ok": True, "exit_code": 0}
    if (task := asyncio.current_task()) is not None:
        for number in (signal.SIGTERM, signal.SIGHUP):
            # So that the sandbox is destroyed on the way out, as it is after Ctrl-C.
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    async with application.throwaway_manager(config, name) as manager:
        capabilities = profiles.provider(name).capabilities
        common.progress(f"using profile '{name}', with isolation: {capabilities.isolation.value}")
        async for key, installed in _installs(manager, name, wanted):
            document[key] = _report(installed, as_json, shows_output=installed.exit_code != 0)
            if installed.exit_code != 0:
                return document | {"ok": False, "exit_code": NOT_RUN}
        if work:
            result = cast(
                Result,
                await manager.execute(
                    code=work.get("code"),
                    command=work.get("command"),
                    language=work.get("language", "python"),
                    profile=name,
                ),
            )
            document["result"] = _report(result, as_json, shows_output=True)
            # The local provider gives a signal as a negative number.
            code = result.exit_code if result.exit_code >= 0 else 128 - result.exit_code
            document |= {"ok": code == 0, "exit_code": min(code, 255)}
    return document


async def _installs(manager: Manager, name: str, wanted: _Wanted) -> AsyncIterator[tuple[str, Result]]:
    """Each install's key in the JSON document, and its result."""
    specs, project, groups, ecosystem = wanted
    if project is not None:
        common.progress(f"installing the project at {_printable(str(project))}")
        folder, path = (project, ".") if project.is_dir() else (project.parent, project.name)
        languages = profiles.named(profiles.sandbox_config(), name).policy.languages
        await copy_in(manager, folder, name, runs_python=languages is None or "python" in languages)
        result = await manager.install_project(path, ecosystem=ecosystem, groups=groups, profile=name)
        yield "project", cast(Result, result)
    if specs:
        common.progress(f"installing {' '.join(map(_printable, specs))}")
        result = await manager.install_packages(specs, ecosystem=ecosystem or "python", profile=name)
        yield "install", cast(Result, result)


def _printable(spec: str) -> str:
    return spec if spec.isprintable() else repr(spec)


def _report(result: Result, as_json: bool, *, shows_output: bool) -> object:
    if not as_json:
        for text, stream in (
            ((result.stdout, sys.stdout), (result.stderr, sys.stderr)) if shows_output else ()
        ):
            # What a sandbox prints must not drive the operator's terminal.
            print(
                _TERMINAL_CONTROLS.sub("", text) if stream.isatty() else text, end="", file=stream, flush=True
            )
        if shows_output and result.stderr and not result.stderr.endswith("\n") and result.notice:
            click.echo(err=True)
        for line in result.installed or ():
            click.secho(
                f"installed {line.name} {line.version} {line.hash}{' (built)' if line.built else ''}",
                fg="green",
                err=True,
            )
        for path in result.files or ():
            click.echo(f"figure: {path}, which goes with the sandbox", err=True)
        if result.notice:
            click.secho(f"notice: {result.notice}", fg="yellow", err=True)
    return result.model_dump(include={"stdout", "stderr", "exit_code", "notice", "installed"})
