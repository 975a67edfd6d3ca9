"""What the subcommands share: their options, loading the config, and how they print."""

import json
import logging
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NoReturn

import click
from pydantic import ValidationError

from ak_sandbox import _native
from ak_sandbox.cli import application
from ak_sandbox.deployment import profiles
from ak_sandbox.host.provider_config import config_path
from ak_sandbox.host.types import SandboxConfig

PROBLEM_FOUND = 1
BAD_USAGE = 2
BAD_CONFIG = 3
_PLAIN = re.compile(r"[ -~]{0,128}")


def options[Command: Callable[..., object]](command: Command) -> Command:
    """Add `--config`, `--profile` and `--json`."""
    file = click.Path(exists=True, dir_okay=False, path_type=Path)
    for option in (
        click.option("--json", "as_json", is_flag=True, help="Print one JSON document."),
        click.option("--profile", "-p", metavar="NAME", help="Use this sandbox profile."),
        click.option("--config", "path", type=file, help="Read this file in place of config.yaml."),
    ):
        command = option(command)
    return command


def load(
    path: Path | None, profile: str | None, as_json: bool, *, fallback: Callable[[], object] | None = None
) -> SandboxConfig:
    """The `sandbox` block, which has `profile` if one is named. Otherwise say why not, and exit."""
    try:
        config = application.load(path, fallback=fallback)
        if profile is not None:
            profiles.named(config, profile)
    except ValidationError as error:
        problems = [
            f"{'.'.join(map(str, found['loc']))}: {found['msg'].removeprefix('Value error, ')}"
            for found in error.errors()
        ]
        fail(problems, as_json, BAD_CONFIG)
    except UnicodeDecodeError:
        fail(
            [f"{path or config_path()}, or a .env file beside it, is not UTF-8; save it as UTF-8"],
            as_json,
            BAD_CONFIG,
        )
    except Exception as error:
        fail([_without_source(error)], as_json, BAD_CONFIG)
    # Each command reports for itself what the application would log.
    logging.getLogger("ak.sandbox").setLevel(logging.CRITICAL)
    return config


def state_dir(config: SandboxConfig, as_json: bool) -> Path:
    """The folder that the workers keep their records in. If there is none, say so and exit."""
    folder = Path(config.state_dir) if config.state_dir else _native.default_state_dir()
    if folder is None:
        fail(["this user has no home folder, so set sandbox.state_dir"], as_json, BAD_CONFIG)
    return folder


def _without_source(error: Exception) -> str:
    """A YAML error quotes its line, which may hold a password."""
    mark = getattr(error, "problem_mark", None)
    if mark is None:
        return str(error)
    return (
        f"{config_path()}, line {mark.line + 1}: {getattr(error, 'problem', '')}; check the "
        "indentation, and look for tabs, non-breaking spaces and pasted Markdown fences"
    )


def fail(problems: list[str], as_json: bool, exit_code: int) -> NoReturn:
    """Report `problems` and exit."""
    if as_json:
        print_json({"ok": False, "errors": problems})
    for problem in () if as_json else problems:
        click.echo(f"{click.style('error', fg='red', bold=True)}: {problem}", err=True)
    sys.exit(exit_code)


def remark(advice: list[str], warnings: list[str]) -> None:
    """Print both on stderr, with the warnings last, where they are seen."""
    for line in advice:
        click.echo(line, err=True)
    for line in warnings:
        click.echo(f"{click.style('WARNING', fg='yellow', bold=True)}: {line}", err=True)


def print_json(document: object) -> None:
    """Print the command's one document."""
    click.echo(json.dumps(document, indent=2))


def print_row(label: str, text: str, colour: str | None = None) -> None:
    """Print one labelled line. Click leaves the colour out unless it prints to a terminal."""
    click.echo(f"  {click.style(label.ljust(10), fg=colour)} {text}")


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print `rows` in columns that fit them. A cell may come from a request, so one that is not plain text is quoted."""
    lines = [
        headings,
        *([cell if _PLAIN.fullmatch(cell) else _native.printable(cell) for cell in row] for row in rows),
    ]
    line = "  ".join(f"{{:<{max(map(len, column))}}}" for column in zip(*lines, strict=True)).format
    click.secho(line(*headings).rstrip(), bold=True)
    click.echo("".join(f"{line(*row).rstrip()}\n" for row in lines[1:]), nl=False)


def progress(message: str) -> None:
    """Say on stderr what is about to take a while."""
    click.secho(f"{message}...", dim=True, err=True)
