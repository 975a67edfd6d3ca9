"""`ak-sandbox check`."""

import asyncio
import os
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, cast
from urllib.parse import urlsplit

import click
from agentkernel.core.config import AKConfig

from ak_sandbox import _native
from ak_sandbox.cli import common
from ak_sandbox.cli.live import try_profile
from ak_sandbox.deployment import loading, profiles, startup
from ak_sandbox.errors import SandboxConfigError
from ak_sandbox.guidance import permissions
from ak_sandbox.host import compat_check, stock
from ak_sandbox.host.broker.worker import check_enforceable
from ak_sandbox.host.types import SandboxConfig
from ak_sandbox.providers.base import NativeProvider
from ak_sandbox.rules import PackageSpecRuleFactory, provider_key

_ROWS = {
    "permitted": ("permitted", None),
    "enforced": ("enforced", "green"),
    "advice": ("advice", "cyan"),
    "registries": ("registry", None),
    "open": ("open", "yellow"),
    "live": ("live", "green"),
    "warnings": ("warning", "yellow"),
    "errors": ("error", "red"),
}


@dataclass
class _ProfileReport:
    provider: str
    permitted: list[str] = field(default_factory=list)
    enforced: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)
    registries: list[str] = field(default_factory=list)
    open: list[str] = field(default_factory=list)
    live: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)


@click.command()
@click.option("--live", is_flag=True, help="Also try each profile's engine, image and registries.")
@common.options
def check(live: bool, path: Path | None, profile: str | None, as_json: bool) -> None:
    """Say what each profile permits and enforces.

    It loads the config as the application would. Without --live it touches no sandbox.
    """
    config = common.load(path, profile, as_json)
    reports = {
        name: asdict(asyncio.run(_examine(config, name, live)))
        for name in ([profile] if profile else config.profiles)
    }
    overall: dict[str, list[str]] = {"warnings": list(filter(None, [compat_check.warning()])), "errors": []}
    try:
        overall["warnings"] += loading.stale_keys(config)
    except SandboxConfigError as error:
        overall["errors"].append(str(error))
    open_settings = {
        "nothing records who ran or installed what; set sandbox.audit_log": config.audit_log,
        "ps and gc know this deployment only by its host name and its config's path; set sandbox.deployment": config.deployment,
    }
    overall["open"] = [text for text, is_set in open_settings.items() if not is_set]
    _report_state(config, overall)
    if config.audit_log:
        is_writable = config.audit_log == "stderr" or _is_writable(Path(config.audit_log))
        overall["errors"] += (
            [] if is_writable else [f"audit_log {config.audit_log} cannot be written by this user"]
        )
        overall["enforced"] += [f"audit_log: {config.audit_log}"] if is_writable else []
    if not config.profiles:
        overall["errors"].append("the sandbox is enabled but has no profiles; add one under sandbox.profiles")
    elif "default_profile" in config.model_fields_set and config.default_profile not in config.profiles:
        overall["errors"].append(
            f"default_profile is {config.default_profile!r}, which is no profile; write one of {sorted(config.profiles)}"
        )
    is_ok = not any(report["errors"] for report in (overall, *reports.values()))
    if as_json:
        common.print_json({"ok": is_ok, **overall, "profiles": reports})
    else:
        for name, report in reports.items():
            _print(f"Profile '{name}' ({report['provider']})", report)
        if any(overall.values()):
            _print("Config", overall)
    sys.exit(0 if is_ok else common.PROBLEM_FOUND)


def _report_state(config: SandboxConfig, overall: dict[str, list[str]]) -> None:
    """Say where the records of sandboxes go, and what is lacking where workers do not share them."""
    lacks = "an approval, a notice that waits and the list of a sandbox's packages"
    if config.attachments or any(profile.retain for profile in config.profiles.values()):
        lacks = f"saved work, a shared file, {lacks}"
    folder = Path(config.state_dir) if config.state_dir else _native.default_state_dir()
    overall["enforced"] = []
    if folder is None or not _can_be_made(folder / "records-1"):
        effect = "the start-up will fail" if config.state_dir else f"{lacks} last only as long as the worker"
        problem = f"state_dir is full, or cannot be written by this user, so {effect}; name another folder"
        overall["errors" if config.state_dir else "open"].append(problem)
    elif config.broker.flavor == "queue":
        advice = (
            f"every worker must have the same folder at {folder}"
            if config.state_dir
            else "set sandbox.state_dir to a folder that they share"
        )
        overall["open"].append(
            f"unless workers share their state_dir, {lacks} are known only to the worker that had the call; {advice}"
        )
    else:
        overall["enforced"].append(f"state_dir: {folder}")
    if AKConfig.get().session.type == "in_memory" and any(one.retain for one in config.profiles.values()):
        overall["open"].append(
            "the host's session store is in_memory, so after a restart no conversation finds its sandbox or its saved work; set session.type"
        )
    if config.attachments:
        overall["enforced"].append(
            "attachments: a request's files go to uploads/, and agents can share files by link"
        )


def _can_be_made(folder: Path) -> bool:
    """It makes nothing, which the application's own user might then be unable to write."""
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    return nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK) and os.statvfs(nearest).f_bavail > 0


async def _examine(config: SandboxConfig, name: str, live: bool) -> _ProfileReport:
    profile = config.profiles[name]
    report = _ProfileReport(profile.type)
    try:
        expected = profiles.enforcement(profile)
        report.permitted, report.warnings = [permissions(expected)], startup.warnings(config, expected)
        PackageSpecRuleFactory.validate_config(config.model_copy(update={"profiles": {name: profile}}))
        startup.load_approver(profile)
        provider = profiles.provider(name)
        enforcement = profiles.native(profile, provider).enforcement(provider.capabilities)
        if missing := enforcement.undeclared:
            report.warnings.append(f"the provider {missing}")
        check_enforceable(name, profile)
        enforcement.require()
        if isinstance(provider, NativeProvider):
            provider.check_policy(stock.policy_of(profile))
            report.registries = list(_registries(provider._block))
            for shown in getattr(provider._block, "read_only_paths", ()):
                if os.path.exists(shown):
                    report.open.append(f"sandboxes can read {shown}")
                else:
                    report.warnings.append(f"{shown}, under read_only_paths, does not exist")
            if exports := getattr(getattr(provider._block, "package_advisories", None), "path", None):
                report.warnings += _about_exports(
                    Path(exports),
                    enforcement.project_ecosystems,
                    profiles.native(profile, provider).max_export_age,
                )
        for claim in enforcement.claims:
            getattr(report, claim["standing"]).append(claim["text"])
        _report_callers(config, name, report)
        if live:
            async for what, problem, doubts in try_profile(name, profile):
                (report.errors if problem else report.live).append(
                    f"failed: {what}: {problem}" if problem else what
                )
                report.warnings += [f"{what}: {doubt}" for doubt in doubts]
    except Exception as error:
        report.errors.append(str(error))
    return report


def _report_callers(config: SandboxConfig, name: str, report: _ProfileReport) -> None:
    profile = config.profiles[name]
    if profile.access and (profile.access.users or profile.access.groups) and not config.principal_resolver:
        report.warnings.append(
            "access names users or groups, which match nobody until sandbox.principal_resolver says who is calling"
        )
    if default := config.profiles.get(config.default_profile):
        own, usual = (
            set(cast(list[str], provider_key(one, "read_only_paths") or ())) for one in (profile, default)
        )
        others = ["read_only_paths"] if own - usual else []
        looser = profiles.enforcement(profile).open_beside(
            profiles.enforcement(default), config.default_profile, others
        )
        report.open += [looser] if looser else []


def _about_exports(folder: Path, ecosystems: list[str], max_age: float | None) -> Iterator[str]:
    for name in filter(_native.OSV_ECOSYSTEMS.__contains__, ecosystems):
        export = folder / _native.OSV_ECOSYSTEMS[name] / "all.zip"
        if not export.is_file():
            yield f"{folder} has no export on this machine for {name}, so those installs would stop; run ak-sandbox advisories update"
        elif max_age is not None and time.time() - export.stat().st_mtime > max_age:
            yield f"{export} is older than max_age, so installs that need it would stop; run ak-sandbox advisories update"


def _registries(block: object) -> Iterator[str]:
    """Each index, in order. An address or a command can hold a secret, so only hosts are shown."""
    for ecosystem, listed in getattr(block, "package_registries", {}).items():
        for registry in listed if isinstance(listed, list) else [listed]:
            keys = {
                "packages": ", ".join(registry.packages or ()),
                "require_hashes": "" if registry.require_hashes else "false",
                "dates_from": _host(registry.dates_from or ""),
                "credentials_env": "set" if registry.credentials_env else "",
                "credentials_command": "set" if registry.credentials_command else "",
            }
            shown = [f"{key}: {value}" for key, value in keys.items() if value]
            yield "; ".join([f"{ecosystem} from {_host(registry.url)}", *shown])
    if source := getattr(block, "package_advisories", None):
        age = f"; max_age: {source.max_age}" if source.max_age else ""
        yield f"advisories from {source.path or _host(source.url)}{age}"


def _is_writable(log: Path) -> bool:
    """It makes no file, which the application's own user might then be unable to write."""
    if log.exists():
        return not log.is_dir() and os.access(log, os.W_OK)
    return log.parent.is_dir() and os.access(log.parent, os.W_OK | os.X_OK)


def _host(url: str) -> str:
    return urlsplit(url).netloc.rpartition("@")[2]


def _print(heading: str, report: dict[str, Any]) -> None:
    click.secho(heading, bold=True)
    for key, (label, colour) in _ROWS.items():
        for text in report.get(key, ()):
            common.print_row(label, text, colour)
