"""`ak-sandbox explain`."""

import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from ak_sandbox import _native, spelling
from ak_sandbox.cli import common
from ak_sandbox.errors import SandboxError
from ak_sandbox.host import operator, profiles
from ak_sandbox.host.admission import require_ecosystem
from ak_sandbox.permission import PermissionAuditContext, SandboxPermissionGuard
from ak_sandbox.rules import check_specs, provider_key


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("specs", metavar="SPEC...", nargs=-1, required=True)
@click.option("--ecosystem", default="python", show_default=True, help="Where the packages come from.")
@common.options
def explain(
    specs: tuple[str, ...], ecosystem: str, path: Path | None, profile: str | None, as_json: bool
) -> None:
    """Say whether a profile accepts each spec, and which rule decides.

    No registry is asked, so dependencies and release dates are not judged. It exits with 1 if any
    spec is refused.
    """
    config = common.load(path, profile, as_json, falls_back_to_local=True)
    name = profile or config.default_profile
    try:
        operator.provider(name)
    except Exception as error:
        common.fail([str(error)], as_json, common.BAD_CONFIG)
    verdicts = [_judge(spec, spelling.ecosystem(ecosystem), name, config.profiles[name]) for spec in specs]
    is_ok = all(verdict["accepted"] for verdict in verdicts)
    if as_json:
        common.print_json({"ok": is_ok, "profile": name, "specs": verdicts})
    for verdict in () if as_json else verdicts:
        label, colour = ("accepted", "green") if verdict["accepted"] else ("refused", "red")
        by_rule = f" by {verdict['rule']}:" if verdict["rule"] else ":"
        common.print_row(label, f"{verdict['spec']!r}{by_rule} {verdict['reason']}", colour)
    sys.exit(0 if is_ok else common.PROBLEM_FOUND)


def _judge(spec: str, ecosystem: str, name: str, profile: Any) -> dict[str, Any]:
    """Run the worker's checks one at a time, in its order."""
    policy, payload = operator.policy(profile), {"packages": [spec], "ecosystem": ecosystem}
    context = PermissionAuditContext(name, "ak-sandbox", "", None)
    operator_rule = (provider_key(profile, "package_rules") or {}).get(ecosystem)
    checks: list[tuple[str, Callable[[], None]]] = [
        (
            "the guard",
            lambda: SandboxPermissionGuard().check_operation("install_packages", payload, policy, context),
        ),
        ("the baseline", lambda: _native.validate_specs([spec], "")),
        (f"the {ecosystem} rule", lambda: _native.validate_specs([spec], ecosystem)),
        (str(operator_rule), lambda: check_specs([spec], ecosystem, profile)),
        ("package_installers", lambda: require_ecosystem(operator.provider(name), ecosystem)),
        (
            "package_install.deny",
            lambda: _native.check_install(
                profiles.to_json(profile), policy.model_dump_json(), [spec], ecosystem
            ),
        ),
    ]
    for rule, passes in checks:
        try:
            passes()
        except (SandboxError, ValueError) as refusal:
            reason = re.sub(
                r"^(sandbox profile .* denied the request: )?(package 0(:| is) )?", "", str(refusal)
            )
            return {"spec": spec, "accepted": False, "rule": rule, "reason": reason}
    reason = "it passes the guard and the spec rules" + (f", with {operator_rule}" if operator_rule else "")
    return {"spec": spec, "accepted": True, "rule": None, "reason": reason}
