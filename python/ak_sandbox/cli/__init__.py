"""The `ak-sandbox` command."""

import click

from ak_sandbox.cli.advisories import advisories
from ak_sandbox.cli.audit import audit
from ak_sandbox.cli.check import check
from ak_sandbox.cli.explain import explain
from ak_sandbox.cli.init import init
from ak_sandbox.cli.inventory import inventory
from ak_sandbox.cli.revoke import revoke
from ak_sandbox.cli.run import run
from ak_sandbox.cli.sandboxes import gc, ps, rm


@click.group(
    commands=[init, check, explain, run, ps, gc, rm, inventory, revoke, audit, advisories],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="ak-sandbox")
def main() -> None:
    """Check, try and tidy the sandboxes of an Agent Kernel deployment.

    Run it where the application runs, so that it reads the same config.yaml and AK_ variables.

    Exit codes: 0 success, 1 a problem was found, 2 bad usage, 3 the config does not load.
    `run` has its own.
    """
