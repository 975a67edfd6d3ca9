"""Which registries a sandbox's own settings name for npm, pnpm and Yarn, and where those keep files."""

from __future__ import annotations

import hashlib
import os
import re
import shutil

from ak_guest.node_packages import read
from ak_guest.places import OWN

OWN_STORE = f"{OWN}/pnpm-store"


def node_prefix() -> str:
    node = shutil.which("node")
    return os.path.dirname(os.path.dirname(os.path.realpath(node))) if node else "/usr/local"


def node_headers() -> str:
    return node_prefix() if os.path.isfile(f"{node_prefix()}/include/node/node.h") else ""


def default_registry() -> str:
    """The address that the sandbox's npm was built with."""
    npm = os.path.dirname(os.path.dirname(os.path.realpath(shutil.which("npm") or "/")))
    definitions = read(f"{npm}/node_modules/@npmcli/config/lib/definitions/definitions.js")
    found = re.search(r"registry: new Definition\('registry', \{\s*default: '(.*?)'", definitions)
    return found[1] if found else ""


def own_registry() -> str:
    """The registry that the project in the working directory names for all packages, if it names one."""
    settings = "\n".join(map(read, (".yarnrc.yml", "pnpm-workspace.yaml", ".yarnrc", ".npmrc")))
    found = re.search(r"""(?m)^(?:registry|npmRegistryServer)\s*[:=\s]\s*["']?([^\s"']+)""", settings)
    return found[1] if found else ""


def scopes_of_image() -> list[str]:
    """The scopes to which the image gives a registry of their own, which would outrank the gateway.

    One that the project gives a registry keeps that, so that it never gets a namesake from another.
    """
    named = [
        value
        for name, value in os.environ.items()
        if re.fullmatch(r"(?i)npm_config_(user|global)config", name)
    ]
    prefix = node_prefix()
    files = [
        "etc/npmrc",
        os.path.expanduser("~/.npmrc"),
        "/etc/npmrc",
        f"{prefix}/etc/npmrc",
        f"{prefix}/lib/node_modules/npm/npmrc",
        *named,
    ]
    line = r"(?m)^\W*?(@[\w.-]+):registry"
    scopes = {scope for path in files for scope in re.findall(line, read(path))}
    return sorted(scopes - set(re.findall(line, read(".npmrc"))))[:100]


def registry_variables(scopes: list[str]) -> list[str]:
    inherited = [name for name in os.environ if re.fullmatch(r"(?i)npm_config_@[\w.-]+:registry", name)]
    return inherited + [f"{tool}_config_{scope}:registry" for scope in scopes for tool in ("npm", "pnpm")]


def pnpm_store() -> str:
    """Ours, unless pnpm would refuse it for not being the one that node_modules came from."""
    current = re.search(r"storeDir\W+(/[^\"'\n]*)/v\d+", read("node_modules/.modules.yaml"))
    return current[1] if current else OWN_STORE


def yarn_folder() -> str:
    """A cache for this project alone, since Yarn runs packages from there, and would take another's without the rules."""
    return f"{OWN}/yarn-1/{hashlib.sha256(os.fsencode(os.getcwd())).hexdigest()[:16]}"


def for_pnpm() -> dict[str, str]:
    """The variables with which a later pnpm command takes the node_modules of an install as it is."""
    stores = dict.fromkeys(("npm_config_store_dir", "pnpm_config_store_dir"), pnpm_store())
    return {**stores, "pnpm_config_verify_deps_before_run": "false"}
