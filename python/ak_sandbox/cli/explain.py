"""`ak-sandbox explain`."""

import asyncio
import sys
from pathlib import Path

import click

from ak_sandbox import _native, spelling
from ak_sandbox._checks import RuleInput, run_rule
from ak_sandbox.cli import common
from ak_sandbox.errors import SandboxError
from ak_sandbox.host import operator
from ak_sandbox.host.config import profiles
from ak_sandbox.host.types import ProfileConfig


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("specs", metavar="SPEC...", nargs=-1, required=True)
@click.option("--ecosystem", default="python", show_default=True, help="Where the packages come from.")
@common.options
def explain(
    specs: tuple[str, ...], ecosystem: str, path: Path | None, profile: str | None, as_json: bool
) -> None:
    """Say whether a profile accepts each spec, and which rule decides.

    No registry is asked, so dependencies and release dates are not checked. It exits with 1 if any
    spec is refused.
    """
    config = common.load(path, profile, as_json, falls_back_to_local=True)
    name = profile or config.default_profile
    try:
        operator.provider(name)
    except Exception as error:
        common.fail([str(error)], as_json, common.BAD_CONFIG)
    verdicts = [_explain(spec, spelling.ecosystem(ecosystem), name, config.profiles[name]) for spec in specs]
    is_ok = all(verdict["accepted"] for verdict in verdicts)
    if as_json:
        common.print_json({"ok": is_ok, "profile": name, "specs": verdicts})
    for verdict in () if as_json else verdicts:
        label, colour = ("accepted", "green") if verdict["accepted"] else ("refused", "red")
        by_rule = f" by {verdict['rule']}:" if verdict["rule"] else ":"
        common.print_row(label, f"{verdict['spec']!r}{by_rule} {verdict['reason']}", colour)
    sys.exit(0 if is_ok else common.PROBLEM_FOUND)


def _explain(spec: str, ecosystem: str, name: str, profile: ProfileConfig) -> dict[str, object]:
    """Decide as the worker would."""
    provider, payload = operator.provider(name), {"packages": [spec], "ecosystem": ecosystem}
    target = (type(provider).__name__, provider.capabilities)
    decision = _native.authorize(
        "install_packages", payload, operator.policy(profile), profiles.native(profile, provider), target
    )
    refusal = decision.refusal
    try:
        asyncio.run(run_rule(RuleInput.of(decision, payload), decision.timeout))
    except (SandboxError, ValueError) as rejection:
        refusal = (str(decision.rule), str(rejection))
    if refusal is not None:
        return {"spec": spec, "accepted": False, "rule": refusal[0], "reason": refusal[1]}
    reason = "it passes the guard and the spec rules" + (f", with {decision.rule}" if decision.rule else "")
    return {"spec": spec, "accepted": True, "rule": None, "reason": reason}
