"""Which provider can isolate a sandbox on this machine."""

import json
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from agentkernel.sandbox import SandboxPolicy

from ak_sandbox.cli import common
from ak_sandbox.cli.sample import PRINCIPAL
from ak_sandbox.errors import SandboxError
from ak_sandbox.host.provider_config import BubblewrapBlock, DockerBlock
from ak_sandbox.providers import BubblewrapSandboxProvider, DockerSandboxProvider

_PROBE = SandboxPolicy(network_egress="deny", timeout=30)


@dataclass
class Machine:
    """What works here."""

    provider: str
    # Further keys of the provider's block, as lines of YAML.
    block: list[str] = field(default_factory=list)
    can_limit_memory: bool = True
    has_npm: bool = False


async def try_bubblewrap() -> Machine:
    """Raise unless a bubblewrap sandbox starts."""
    keys: dict[str, object] = {}
    programs = [Path(found) for name in ("node", "npm") if (found := shutil.which(name))]
    if len(programs) == 2 and not all(program.resolve().is_relative_to("/usr") for program in programs):
        # As nvm installs them. Nothing else in their folder is shown.
        package = programs[1].resolve().parents[1]
        shown = [*programs, *([package] if package.name == "npm" else [])]
        path = [
            *dict.fromkeys(str(program.parent) for program in programs),
            "/usr/local/bin",
            "/usr/bin",
            "/bin",
        ]
        keys = {"read_only_paths": list(map(str, shown)), "env": {"PATH": ":".join(path)}}
    provider = BubblewrapSandboxProvider(BubblewrapBlock.model_validate(keys))
    sandbox = await provider.create(principal=PRINCIPAL, policy=_PROBE)
    try:
        has_npm = (await sandbox.execute_command("npm --version")).exit_code == 0
    finally:
        await provider.destroy(sandbox.id)
    lines = [f"{key}: {json.dumps(value)}" for key, value in keys.items() if has_npm]
    if has_npm:
        lines.append("language_runtimes: {python: [python, -c], node: [node, -e]}")
    return Machine("bubblewrap", lines, provider.capabilities.policy_resources, has_npm)


async def find_machine(advice: list[str]) -> Machine:
    """Bubblewrap or else Docker. Raise if neither works."""
    common.progress("trying bubblewrap")
    try:
        return await try_bubblewrap()
    except SandboxError as error:
        advice.append(str(error))
    common.progress("trying Docker")
    try:
        await DockerSandboxProvider(DockerBlock()).find_sandboxes(_PROBE)
    except SandboxError as error:
        raise SandboxError(
            f"nothing here can isolate a sandbox.\n  {advice[-1]}\n  Docker: {error}"
        ) from error
    return Machine("docker", [f"image: {DockerBlock().image}  # it is pulled on first use"])
