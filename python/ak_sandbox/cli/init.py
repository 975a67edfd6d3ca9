"""`ak-sandbox init`."""

import asyncio
import json
import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

import click
from agentkernel.sandbox import SandboxPolicy

from ak_sandbox.cli import common, indexes
from ak_sandbox.cli.sample import PRINCIPAL
from ak_sandbox.errors import SandboxError
from ak_sandbox.host.activation import activate
from ak_sandbox.host.provider_config import BubblewrapBlock, DockerBlock, config_path
from ak_sandbox.providers import BubblewrapSandboxProvider, DockerSandboxProvider

_INSTALLERS = {"python": ["pip", "install"], "node": ["npm", "install"]}
_PROBE = SandboxPolicy(network_egress="deny", timeout=30)


@dataclass
class Machine:
    """What works here."""

    provider: str
    # Further keys of the provider's block, as lines of YAML.
    block: list[str] = field(default_factory=list)
    can_limit_memory: bool = True
    has_npm: bool = False


@click.command()
@click.option("--print", "only_prints", is_flag=True, help="Print the config, and write no file.")
@click.option(
    "--config",
    "path",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write this file in place of config.yaml.",
)
def init(only_prints: bool, path: Path | None) -> None:
    """Write a secure config for this machine.

    It uses bubblewrap or Docker, whichever works, and the indexes that pip and npm use here. No
    password is copied. It never overwrites a file, and prints the block to add to one.
    """
    activate()
    path = path or config_path()
    try:
        text, advice = asyncio.run(_compose())
    except SandboxError as error:
        common.fail([str(error)], False, common.PROBLEM_FOUND)
    if only_prints or os.path.lexists(path):
        click.echo(text, nl=False)
        advice += [] if only_prints else [f"{path} exists and was left as it is; add the block above to it"]
    else:
        try:
            with path.open("x") as file:
                file.write(text)
        except OSError as error:
            common.fail([f"{path} cannot be written: {error.strerror}"], False, common.PROBLEM_FOUND)
        advice.append(f"wrote {path}; try: ak-sandbox run --install humanize --code 'import humanize'")
    click.echo("\n".join(advice), err=True, nl=bool(advice))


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
    lines += ["language_runtimes: {python: [python, -c], node: [node, -e]}"] * has_npm
    return Machine("bubblewrap", lines, provider.capabilities.policy_resources, has_npm)


async def _find_machine(advice: list[str]) -> Machine:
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


def entries(ecosystem: str, found: list[indexes.Index], advice: list[str]) -> list[dict[str, object]]:
    """The entries of `package_registries`. A login that is known is put in this process's variables."""
    listed = []
    for number, index in enumerate(found, 1):
        if index.has_token:
            advice.append(
                f"the {ecosystem} index at {urlsplit(index.url).hostname} was left out, since its address may hold a token; give package_registries by an AK_ variable"
            )
            continue
        entry: dict[str, object] = {"url": index.url} | (
            {"packages": index.packages} if index.packages else {}
        )
        if index.login is not None:
            variable = entry["credentials_env"] = (
                f"{ecosystem.upper()}_INDEX_LOGIN{number if number > 1 else ''}"
            )
            os.environ.setdefault(variable, index.login)
            advice.append(f"set {variable} to the user:password or the token of {index.url}")
        listed.append(entry)
    return listed


async def _lack_of_dates(ecosystem: str, entry: dict[str, object]) -> str | None:
    """Why an index is not known to give dates, if it is not."""
    common.progress(f"asking {entry['url']} for dates")
    block = {"package_registries": {ecosystem: entry}, "package_installers": _INSTALLERS}
    provider = DockerSandboxProvider(DockerBlock.model_validate(block))  # Its gateway needs no engine.
    policy = SandboxPolicy.model_validate({"package_install": {"min_release_age": "7d"}})
    try:
        return next(iter(await provider.probe_registry(ecosystem, policy)), None)
    except SandboxError as error:
        return str(error)


async def _age_rule(registries: dict[str, list[dict[str, object]]], advice: list[str]) -> str:
    """The main indexes decide, since a private one seldom has a package to ask about."""
    for ecosystem, listed in registries.items():
        if lack := await _lack_of_dates(ecosystem, listed[-1]):
            advice.append(
                f"there is no age rule, since the {ecosystem} index is not known to give dates: {lack}"
            )
            return "# min_release_age: 7d  # it needs an index that gives dates"
    for ecosystem, entry in ((name, entry) for name, listed in registries.items() for entry in listed[:-1]):
        if await _lack_of_dates(ecosystem, entry):
            advice.append(f"if {entry['url']} gives no dates, list its packages under min_release_age_exempt")
    return "min_release_age: 7d  # most malware is found within days"


async def _compose() -> tuple[str, list[str]]:
    """The config's text, and what else the operator should know."""
    advice: list[str] = []
    machine, found = await _find_machine(advice), {"python": indexes.of_pip()}
    found["node"] = indexes.of_npm() if machine.has_npm else []
    registries = {name: usable for name, listed in found.items() if (usable := entries(name, listed, advice))}
    if "python" not in registries:
        raise SandboxError(
            "\n".join(
                [*advice, "pip names no index that can be written down; install pip, or set PIP_INDEX_URL"]
            )
        )
    age = await _age_rule(registries, advice)
    memory = (
        "memory_mb: 2048"
        if machine.can_limit_memory
        else "# memory_mb: 2048  # this user has no control group for it"
    )
    installers = ", ".join(f"{ecosystem}: [{', '.join(_INSTALLERS[ecosystem])}]" for ecosystem in registries)
    block = [
        *machine.block,
        "hardened: true  # not root, no capabilities, a read-only root",
        f"package_installers: {{{installers}}}",
        "package_registries:  # the first that has a name serves it",
        *(
            line
            for ecosystem, listed in registries.items()
            for line in (f"  {ecosystem}:", *(f"    - {_flow(entry)}" for entry in listed))
        ),
    ]
    head = f"""\
sandbox:
  enabled: requires-ak-sandbox  # means true, and stops a host that lacks ak-sandbox
  profiles:
    default:
      type: {machine.provider}
      policy:
        network_egress: deny  # packages come in only through the worker's gateway
        {memory}
        package_install:
          ecosystems: [{", ".join(registries)}]
          timeout: 300
          {age}
          build_from_source: true  # in a throw-away sandbox, away from the agent's files
      {machine.provider}:
"""
    return head + "".join(f"        {line}\n" for line in block), advice


def _flow(entry: dict[str, object]) -> str:
    """JSON's strings and lists are YAML's too."""
    if entry.keys() == {"url"}:
        return json.dumps(entry["url"])
    return "{" + ", ".join(f"{key}: {json.dumps(value)}" for key, value in entry.items()) + "}"
