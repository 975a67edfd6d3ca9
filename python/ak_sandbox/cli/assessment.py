"""Sorts a profile's settings into those that are enforced and those that are only advice."""

from collections.abc import Iterator
from typing import Any

from agentkernel.sandbox import IsolationTier, SandboxCapabilities

from ak_sandbox.host import profiles


def assess(profile: Any, capabilities: SandboxCapabilities) -> Iterator[tuple[bool, str]]:
    """Each setting in words, and whether an agent cannot get round it."""
    policy = profile.policy
    is_isolated = capabilities.isolation != IsolationTier.NONE
    yield (
        is_isolated,
        f"isolation: {capabilities.isolation.value}"
        + ("" if is_isolated else ", so code can reach all that its user can"),
    )
    is_ours = profiles.provider_class(profile) is not None
    yield (
        is_ours,
        f"calls end after {policy.timeout:g} s" + ("" if is_ours else ", if the provider stops them"),
    )

    # With strict off, a provider may widen an allowlist that it cannot enforce.
    holds_egress = capabilities.policy_network and (policy.strict or policy.network_egress == "deny")
    for is_set, is_held, text in (
        (policy.network_egress != "allow", holds_egress, f"network_egress: {policy.network_egress}"),
        (
            policy.fs_allow_read or policy.fs_allow_write,
            capabilities.policy_filesystem,
            "a read-only root; reads are not limited",
        ),
        (policy.cpu is not None, capabilities.policy_resources, f"cpu: {policy.cpu}"),
        (policy.memory_mb is not None, capabilities.policy_resources, f"memory_mb: {policy.memory_mb}"),
    ):
        if is_set:
            yield is_held, text
    if policy.languages is not None:
        yield False, "languages holds for run_code, but a command can start any interpreter in the sandbox"

    is_sealed = holds_egress and policy.network_egress == "deny"
    way_round = "" if is_sealed else ", but a command can run an installer over the network"
    if policy.package_install is None:
        yield is_sealed, f"installs are denied{way_round}"
        return
    install = policy.package_install
    registries = getattr(profiles.block(profile), "package_registries", {})
    for ecosystem in install.ecosystems:
        rules = [
            f"{key}: [{', '.join(listed[ecosystem])}]"
            for key in ("allow", "deny")
            if ecosystem in (listed := getattr(install, key) or {})
        ]
        if ecosystem in registries:
            rules += [f"min_release_age: {install.min_release_age}"] if install.min_release_age else []
            rules += [f"install_scripts: {str(bool(install.install_scripts)).lower()}"]
            yield is_sealed, f"{ecosystem} installs go through the gateway ({'; '.join(rules)}){way_round}"
        else:
            yield (
                False,
                f"{ecosystem} specs are checked ({'; '.join(rules) or 'by the spec rules'}), but not their dependencies",
            )
