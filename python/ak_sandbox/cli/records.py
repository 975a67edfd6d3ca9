"""Reads the workers' records of sandboxes, for the commands that list them."""

from dataclasses import dataclass
from pathlib import Path

from ak_sandbox import _native
from ak_sandbox.deployment import profiles
from ak_sandbox.host.types import SandboxConfig


@dataclass(frozen=True)
class Records:
    """This deployment's sandboxes, how many of others' are beside them, and how many records could not be read."""

    sandboxes: list["_native.ListedSandbox"]
    others: int
    unreadable: int


def read(config: SandboxConfig, state_dir: Path, profile: str | None, package: str | None = None) -> Records:
    """The sandboxes of `profile`, or of all, in a fixed order. With a `package`, each lists only that."""
    found, unreadable = _native.inventory(state_dir, package)
    own = profiles.deployment(config)
    # The workers of a deployment with no name each make one up, so there the folder is all that they share.
    shares_folder = bool(config.state_dir) and not config.deployment
    ours = [
        one
        for one in found
        if one["deployment"] == own or (shares_folder and one["deployment"].startswith("auto-"))
    ]
    listed = [one for one in ours if profile in (None, one["profile"])]
    return Records(
        sorted(listed, key=lambda one: (one["profile"], one["id"])), len(found) - len(ours), unreadable
    )


def name_of(owner: "_native.Owner | None") -> str:
    """The one name that says most about whose a sandbox is."""
    if owner is None:
        return "-"
    is_agents = owner["subject"] == owner["agent"]
    return f"{owner['acting_user']} (acting)" if is_agents and "acting_user" in owner else owner["subject"]


def short_id(sandbox_id: str) -> str:
    """As Docker shortens one. `rm` takes it."""
    return sandbox_id[:12] if len(sandbox_id) == 64 and sandbox_id.isalnum() else sandbox_id
