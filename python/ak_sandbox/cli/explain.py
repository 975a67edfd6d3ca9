"""`ak-sandbox explain`."""

import asyncio
import sys
from pathlib import Path
from typing import Any

import click

from ak_sandbox import _native, spelling
from ak_sandbox._calls import call
from ak_sandbox._hooks import Hooks
from ak_sandbox.cli import common
from ak_sandbox.deployment import profiles
from ak_sandbox.errors import SandboxError
from ak_sandbox.host import stock
from ak_sandbox.host.types import ProfileConfig
from ak_sandbox.providers.base import NativeProvider

# With no config, only the built-in rules have a say. Nothing is run under it.
_PROFILE = {
    "type": "local_subprocess",
    "policy": {"package_install": {"ecosystems": ["python", "node"]}},
    "local_subprocess": {"package_installers": {"python": ["pip", "install"], "node": ["npm", "install"]}},
}
_WITHOUT_CONFIG = {"enabled": True, "profiles": {"default": _PROFILE}}


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("specs", metavar="SPEC...", nargs=-1, required=True)
@click.option("--ecosystem", default="python", show_default=True, help="Where the packages come from.")
@click.option("--live", is_flag=True, help="Also ask the registry and the advisories, and list each release.")
@common.options
def explain(
    specs: tuple[str, ...], ecosystem: str, live: bool, path: Path | None, profile: str | None, as_json: bool
) -> None:
    """Say whether a profile accepts each spec, and which rule decides.

    Only --live asks the registry, and it then shows the rule that hides each release. Dependencies are
    not checked, and no approver is asked. It exits with 1 if any spec is refused.
    """
    config = common.load(path, profile, as_json, fallback=lambda: _WITHOUT_CONFIG)
    name = profile or config.default_profile
    try:
        profiles.provider(name)
    except Exception as error:
        common.fail([str(error)], as_json, common.BAD_CONFIG)
    asked = (spelling.ecosystem(ecosystem), name, config.profiles[name])
    verdicts = [_explain(spec, *asked) for spec in specs]
    for verdict in verdicts:
        if live and verdict["accepted"]:
            verdict |= _explain_releases(verdict["spec"], *asked)
    is_ok = all(verdict["accepted"] for verdict in verdicts)
    if as_json:
        common.print_json({"ok": is_ok, "profile": name, "specs": verdicts})
    for verdict in () if as_json else verdicts:
        label, colour = ("accepted", "green") if verdict["accepted"] else ("refused", "red")
        by_rule = f" by {verdict['rule']}:" if verdict["rule"] else ":"
        common.print_row(label, f"{verdict['spec']!r}{by_rule} {verdict['reason']}", colour)
        for release in verdict.get("releases", ()):
            _print_release(release)
    sys.exit(0 if is_ok else common.PROBLEM_FOUND)


def _explain(spec: str, ecosystem: str, name: str, profile: ProfileConfig) -> dict[str, Any]:
    """Decide as the worker would."""
    provider, payload = profiles.provider(name), {"packages": [spec], "ecosystem": ecosystem}
    worker = (profiles.native(profile, provider), type(provider).__name__, provider.capabilities)
    decision = _native.authorize("install_packages", payload, stock.policy_of(profile), worker)
    refusal = decision.refusal
    try:
        if decision.rule and not asyncio.run(
            Hooks.run_rule(decision.rule, ecosystem, [spec], decision.timeout)
        ):
            refusal = (
                decision.rule,
                f"it did not answer within the install's timeout of {decision.timeout:g}s",
            )
    except (SandboxError, ValueError) as rejection:
        refusal = (str(decision.rule), str(rejection))
    if refusal is not None:
        return {"spec": spec, "accepted": False, "rule": refusal[0], "reason": refusal[1]}
    reason = "it passes the guard and the spec rules" + (f", with {decision.rule}" if decision.rule else "")
    if decision.approver:
        reason += f", and {decision.approver[0]} must then approve it"
    return {"spec": spec, "accepted": True, "rule": None, "reason": reason}


def _explain_releases(spec: str, ecosystem: str, name: str, profile: ProfileConfig) -> dict[str, Any]:
    """What the registry and the advisories change of a verdict."""
    common.progress(f"asking about {_native.printable(spec)}")
    try:
        if not isinstance(provider := profiles.provider(name), NativeProvider):
            raise SandboxError("the profile's provider has no registry gateway to ask")
        found = asyncio.run(call(provider._native.explain, ecosystem, spec, stock.policy_of(profile)))
    except (SandboxError, ValueError) as error:
        return {"accepted": False, "reason": str(error), "releases": [], "picked": None}
    releases, picked = found["releases"], found["picked"]
    if picked is not None:
        unasked = "" if releases[0]["has_advisories"] else "; no advisories were checked"
        return {"reason": f"an installer would try {picked} first{unasked}", **found}
    rules = ", ".join(sorted({release["rule"] for release in releases if release["rule"]}))
    reason = "no release that satisfies it is left"
    return {"accepted": False, "rule": rules or None, "reason": reason, **found}


def _print_release(release: "_native.Verdict") -> None:
    others = [
        f"{one['id']} ({one['severity']}{', ignored' if one['ignored'] else ''})"
        for one in release["advisories"]
        if one["id"] not in (release["hidden"] or "")
    ]
    said = (release["hidden"] or "served") + (f"; it has {', '.join(others)}" if others else "")
    common.print_row(
        "", f"{release['version']:<14} {click.style(said, fg='red' if release['hidden'] else None)}"
    )
