"""Composes a secure config for this machine, which `init` writes and `run` uses where there is none."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from agentkernel.sandbox import SandboxPolicy

from ak_sandbox import _native
from ak_sandbox._calls import call
from ak_sandbox.cli import common, indexes
from ak_sandbox.cli.machine import find_machine
from ak_sandbox.errors import SandboxError
from ak_sandbox.host.provider_config import DockerBlock
from ak_sandbox.providers import DockerSandboxProvider

ADVISORIES_VARIABLE = "AK_SANDBOX_INIT_ADVISORIES"
CONDA_VARIABLE = "AK_SANDBOX_INIT_CONDA"

_PUBLIC_ADVISORIES = "https://api.osv.dev"
_INSTALLERS = {"python": ["pip", "install"], "node": ["npm", "install"]}
_AGE_RULE = "min_release_age: 7d  # most malware is found within days"

type Entry = dict[str, object]


@dataclass
class Remarks:
    """What the operator should know beside the config. A warning is of a protection that it lacks."""

    advice: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


async def compose(
    advisories: str | None, deployment: list[str], remarks: Remarks, conda: str | None = None
) -> str:
    """The config's text. `advisories` is a URL, a path or `none`, `conda` is a channel's URL or `none`, and `deployment` is more lines for `sandbox`."""
    machine = await find_machine(remarks.advice)
    found = {"python": indexes.of_pip(), "node": indexes.of_npm() if machine.has_npm else []}
    found["conda"] = [] if conda == "none" else [indexes.Index.at(conda)] if conda else indexes.of_conda()
    if not found["python"]:
        raise SandboxError("pip names no index; install pip, or set PIP_INDEX_URL")
    registries = {
        name: usable for name, listed in found.items() if (usable := entries(name, listed, remarks))
    }
    if "python" not in registries:
        raise SandboxError("\n".join(remarks.warnings))
    install = [
        f"ecosystems: [{', '.join(registries)}]",
        "timeout: 300",
        "commands: true  # pip, uv and npm work in commands too, under these rules",
        await _age_rule(registries, remarks),
        *_against_namesakes({name: found[name] for name in registries}),
        "build_from_source: true  # in a throw-away sandbox, away from the agent's files",
    ]
    source = await _advisory_source(advisories, registries, remarks)
    install += ["advisories: {block: high}  # and all known malware"] if source else []
    installers = ", ".join(
        f"{ecosystem}: [{', '.join(_INSTALLERS[ecosystem])}]"
        for ecosystem in registries
        if ecosystem in _INSTALLERS
    )
    block = [
        *machine.block,
        "hardened: true  # not root, no capabilities, a read-only root",
        f"package_installers: {{{installers}}}",
        *([f"package_advisories: {_flow(source)}"] if source else []),
        "package_registries:  # the first that has a name serves it",
    ]
    for ecosystem, listed in registries.items():
        block += [f"  {ecosystem}:", *(f"    - {_flow(entry)}" for entry in listed)]
    policy = [
        "network_egress: deny  # packages come in only through the worker's gateway",
        "memory_mb: 2048"
        if machine.can_limit_memory
        else "# memory_mb: 2048  # this user has no control group for it",
        *_nested("package_install", install),
    ]
    retain = "retain: 7d  # an idle sandbox's files and packages are kept for this long; after a restart, if the host's session store outlasts that"
    profile = [
        f"type: {machine.provider}",
        retain,
        *_nested("policy", policy),
        *_nested(machine.provider, block),
    ]
    version = _native.VERSION.rpartition(".")[0]
    enabled = (
        f"enabled: requires-ak-sandbox>={version}  # means true, and stops a host that lacks this release"
    )
    return (
        "\n".join(
            _nested("sandbox", [enabled, *deployment, *_nested("profiles", _nested("default", profile))])
        )
        + "\n"
    )


def _nested(key: str, lines: list[str]) -> list[str]:
    return [f"{key}:", *(f"  {line}" for line in lines)]


def _flow(entry: Entry) -> str:
    """JSON's strings and lists are YAML's too."""
    if entry.keys() == {"url"}:
        return json.dumps(entry["url"])
    return "{" + ", ".join(f"{key}: {json.dumps(value)}" for key, value in entry.items()) + "}"


def _entry(index: indexes.Index, variable: str, remarks: Remarks) -> Entry:
    """An index as the config has it. A login that is known is put in this process's `variable`."""
    entry: Entry = {"url": index.url} | ({"packages": index.packages} if index.packages else {})
    entry |= {"mirror_of": [index.mirror_of]} if index.mirror_of else {}
    if index.login is not None:
        entry["credentials_env"] = variable
        os.environ.setdefault(variable, index.login)
        remarks.advice.append(f"set {variable} to the user:password or the token of {index.url}")
    return entry


def entries(ecosystem: str, found: list[indexes.Index], remarks: Remarks) -> list[Entry]:
    """The entries of `package_registries`."""
    listed = []
    for number, index in enumerate(found, 1):
        if not index.has_token:
            listed.append(
                _entry(index, f"{ecosystem.upper()}_INDEX_LOGIN{number if number > 1 else ''}", remarks)
            )
            continue
        effect = (
            f"{', '.join(index.packages)} is denied"
            if index.packages
            else f"no {ecosystem} package is permitted"
        )
        remarks.warnings.append(
            f"the address of the {ecosystem} index at {urlsplit(index.url).hostname} may hold a token, which init does not copy, so "
            f"{effect}; add that index to package_registries, with credentials_env or by an AK_ variable"
        )
    return listed


def _against_namesakes(found: dict[str, list[indexes.Index]]) -> list[str]:
    """The rules that keep another index from serving its own packages under the names of one that is left out."""
    rules: dict[str, dict[str, list[str]]] = {"allow": {}, "deny": {}}
    for ecosystem, listed in found.items():
        for index in filter(lambda index: index.has_token, listed):
            rules["deny" if index.packages else "allow"].setdefault(ecosystem, []).extend(
                index.packages or ()
            )
    return [
        f"{key}: {json.dumps(rule)}  # until the index whose address has a token is listed below"
        for key, rule in rules.items()
        if rule
    ]


def _gateway(**block: object) -> DockerSandboxProvider:
    """A provider that is used only for its gateway, which needs no engine."""
    return DockerSandboxProvider(DockerBlock.model_validate({"package_installers": _INSTALLERS} | block))


async def _probe(ecosystem: str, entry: Entry, **rules: str) -> list[str]:
    """Raise unless an index can serve installs under `rules`. Return what could not be checked."""
    policy = SandboxPolicy.model_validate({"package_install": rules})
    return await _gateway(package_registries={ecosystem: entry}).probe_registry(ecosystem, policy)


async def _lack_of_dates(ecosystem: str, entry: Entry) -> str | None:
    """Why an index that works is not known to give dates, if it is not. Raise if it does not work."""
    try:
        return next(iter(await _probe(ecosystem, entry, min_release_age="7d")), None)
    except SandboxError as error:
        await _probe(ecosystem, entry)
        return str(error)


async def _age_rule(registries: dict[str, list[Entry]], remarks: Remarks) -> str:
    """The rule is left out only for a main index that works, and gives no dates. It would hide every release there."""
    rule = _AGE_RULE
    for ecosystem, listed in registries.items():
        for entry in listed:
            common.progress(f"asking {entry['url']} for dates")
            try:
                lack = await _lack_of_dates(ecosystem, entry)
            except SandboxError as error:
                remarks.warnings.append(
                    f"the {ecosystem} index could not be tried, so run check --live once it can: {error}"
                )
                if entry is listed[-1]:
                    continue
                lack = str(error)
            if lack and entry is listed[-1]:
                remarks.warnings.append(
                    f"there is no age rule, since the {ecosystem} index is not known to give dates: {lack}"
                )
                rule = "# min_release_age: 7d  # it needs an index that gives dates"
            elif lack:
                remarks.advice.append(
                    f"if {entry['url']} gives no dates, list its packages under min_release_age_exempt"
                )
    return rule


async def _advisory_source(
    named: str | None, registries: dict[str, list[Entry]], remarks: Remarks
) -> Entry | None:
    """`package_advisories`. A source that the operator named is written even if it does not work yet."""
    unprotected = "no advisories are checked, and known malware installs; set package_advisories, or run init again with --advisories"
    if named == "none":
        remarks.warnings.append(unprotected)
        return None
    if named and "://" not in named:
        folder = Path(named).expanduser().absolute()
        for name in filter(_native.OSV_ECOSYSTEMS.__contains__, registries):
            if not (folder / _native.OSV_ECOSYSTEMS[name] / "all.zip").is_file():
                remarks.warnings.append(
                    f"{folder} lacks an export for {name}, so those installs stop until you run: ak-sandbox advisories update"
                )
        return {"path": str(folder)}
    source = _entry(indexes.Index.at(named or _PUBLIC_ADVISORIES), "ADVISORIES_LOGIN", remarks)
    common.progress(f"asking {source['url']} for advisories")
    gateway = _gateway(package_registries={"python": registries["python"]}, package_advisories=source)
    policy = SandboxPolicy.model_validate({"package_install": {"advisories": {}}})
    try:
        await call(gateway._native.review, "python", [("ak-sandbox-check", "1.0.0")], policy)
    except SandboxError as error:
        effect = "installs stop until it does" if named else unprotected
        remarks.warnings.append(f"{source['url']} does not answer, so {effect} ({error})")
        return source if named else None
    return source
