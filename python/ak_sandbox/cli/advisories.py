"""`ak-sandbox advisories update`."""

import http.client
import os
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import click

from ak_sandbox import _native
from ak_sandbox.cli import common
from ak_sandbox.deployment import profiles
from ak_sandbox.errors import SandboxError
from ak_sandbox.host.types import ProfileConfig

_PUBLIC_EXPORTS = "https://osv-vulnerabilities.storage.googleapis.com"
_SILENCE_SECONDS = 60
_DOWNLOAD_SECONDS = 3600
# The largest real export is about 220 MB.
_MAX_BYTES = 4 << 30
_CHUNK_BYTES = 1 << 20


@click.group()
def advisories() -> None:
    """Look after the offline exports of advisories."""


@advisories.command()
@click.option(
    "--from",
    "source",
    metavar="URL",
    default=_PUBLIC_EXPORTS,
    envvar="AK_SANDBOX_ADVISORY_EXPORTS",
    show_envvar=True,
    help="A mirror that has <ecosystem>/all.zip below this address. The default is OSV's own.",
)
@common.options
def update(source: str, path: Path | None, profile: str | None, as_json: bool) -> None:
    """Download OSV's exports into each profile's package_advisories.path.

    An export takes the place of the old one only once it is whole and every record can be read, so
    it is safe to run beside workers. They use it from their next install.
    """
    config = common.load(path, profile, as_json)
    chosen = [config.profiles[profile]] if profile else config.profiles.values()
    exports = dict.fromkeys(export for one in chosen for export in _exports(one))
    if not exports:
        problem = "no profile has package_advisories.path; set it to a folder, or keep the url, which needs no update"
        common.fail([problem], as_json, common.BAD_USAGE)
    updated, errors = [], []
    for export in exports:
        common.progress(f"downloading {export.parent.name}/{export.name}")
        try:
            _replace(export, f"{source.rstrip('/')}/{export.parent.name}/{export.name}")
            updated.append(str(export))
        except (OSError, ValueError, http.client.HTTPException, SandboxError) as error:
            errors.append(f"{export} was left as it is, since the new export failed: {error}")
    if as_json:
        common.print_json({"ok": not errors, "updated": updated, "errors": errors})
        sys.exit(common.PROBLEM_FOUND if errors else 0)
    for export_path in updated:
        click.echo(f"updated {export_path}")
    if errors:
        common.fail(errors, as_json, common.PROBLEM_FOUND)


def _exports(profile: ProfileConfig) -> Iterator[Path]:
    """The files that the profile reads."""
    provider = profiles.provider_class(profile)
    block: Any = provider and profiles.block(profile, provider)
    if folder := getattr(getattr(block, "package_advisories", None), "path", None):
        for ecosystem in filter(_native.OSV_ECOSYSTEMS.__contains__, block.package_registries):
            yield Path(folder).absolute() / _native.OSV_ECOSYSTEMS[ecosystem] / "all.zip"


def _replace(export: Path, url: str) -> None:
    export.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=export.parent, prefix=".partial-", delete_on_close=False) as partial:
        _download(url, partial)
        # The workers may run as another user.
        os.fchmod(partial.fileno(), 0o644)
        partial.flush()
        os.fsync(partial.fileno())
        _native.check_export(partial.name, export.parent.name)
        os.replace(partial.name, export)


def _download(url: str, file: IO[bytes]) -> None:
    deadline = time.monotonic() + _DOWNLOAD_SECONDS
    with urllib.request.urlopen(url, timeout=_SILENCE_SECONDS) as response:
        while chunk := response.read1(_CHUNK_BYTES):
            file.write(chunk)
            if file.tell() > _MAX_BYTES or time.monotonic() > deadline:
                raise ValueError("it is over 4 GiB, or took over an hour")
