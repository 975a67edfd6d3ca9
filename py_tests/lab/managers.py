"""The tools that projects have, run as their users run them, with no gateway."""

import json
import os
import subprocess
import sys
import venv
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from lab import installers

PYTHON = ["pip", "uv", "poetry", "pdm", "pipenv"]
NODE = ["npm", "pnpm", "yarn", "yarn-later"]
HEAD = '[project]\nname = "app"\nversion = "1"\nrequires-python = ">=3.9"\n'
# Each tool's command that writes its lock file, and the one that installs as `install_project` is meant to.
COMMANDS = {
    "pip": (None, "pip install -r requirements.txt"),
    "uv": ("uv lock", "uv sync"),
    "poetry": ("poetry lock", "poetry install"),
    "pdm": ("pdm lock", "pdm install"),
    "pipenv": ("pipenv lock", "pipenv install --dev"),
    "npm": ("npm install --package-lock-only", "npm install"),
    "pnpm": ("pnpm install --lockfile-only", "pnpm install"),
    "yarn": ("yarn install", "yarn install"),
    "yarn-later": ("yarn install --mode=update-lockfile", "yarn install"),
}
LOCK_FILES = [
    "uv.lock",
    "poetry.lock",
    "pdm.lock",
    "Pipfile.lock",
    "package-lock.json",
    "pnpm-lock.yaml",
    "yarn.lock",
]


def path_with(tool):
    """A `PATH` that has `tool`."""
    own = {"uv": Path(sys.executable).parent, "npm": None, "pip": None}
    folder = own[tool] if tool in own else installers.folder(tool) / "bin"
    return os.pathsep.join(map(str, filter(None, [folder, os.environ["PATH"]])))


def python_manifest(tool, needs, index):
    """The files of a project of `tool` that `needs` those specs. Poetry and Pipenv must be told the `index`."""
    listed = f"{HEAD}dependencies = {json.dumps(needs)}\n"
    if tool == "pip":
        return {"requirements.txt": "\n".join(needs)}
    if tool == "pipenv":
        lines = [
            f'"{spec.name}" = {{version = "{spec.specifier or "*"}", extras = {json.dumps(sorted(spec.extras))}}}'
            for spec in map(Requirement, needs)
        ]
        source = f'[[source]]\nname = "lab"\nurl = "{index}"\nverify_ssl = false\n'
        return {"Pipfile": "\n".join([source, "[packages]", *lines, ""])}
    tables = {
        "uv": "[tool.uv]\npackage = false\n",
        "pdm": "[tool.pdm]\ndistribution = false\n",
        "poetry": f'[tool.poetry]\npackage-mode = false\n[[tool.poetry.source]]\nname = "lab"\nurl = "{index}"\n',
    }
    return {"pyproject.toml": listed + tables[tool]}


def node_manifest(tool, fields):
    version = {"yarn": "yarn@1.22.22", "yarn-later": "yarn@4.9.2"}.get(tool)
    files = {
        "package.json": json.dumps(
            {"name": "app", **fields, **({"packageManager": version} if version else {})}
        )
    }
    settings = {
        "pnpm": {"pnpm-workspace.yaml": "packages: []\n"},
        "yarn-later": {".yarnrc.yml": "nodeLinker: node-modules\n"},
    }
    return files | settings.get(tool, {})


@dataclass
class Checkout:
    """A project in `directory`, whose `tool` knows only `registries`."""

    directory: Path
    tool: str
    registries: dict

    def write(self, files):
        self.directory.mkdir(parents=True, exist_ok=True)
        for path, text in files.items():
            (self.directory / path).parent.mkdir(parents=True, exist_ok=True)
            (self.directory / path).write_text(text if isinstance(text, str) else json.dumps(text))
        if self.tool in PYTHON:
            venv.create(self.directory / ".venv", symlinks=True)
        return self

    def run(self, command):
        home = self.directory.with_name(f"{self.directory.name}-home")
        python, node = self.registries["python"], self.registries["node"]
        pip = installers.folder("pip-oldest") / "bin"
        environment = {
            "PATH": f"{self.directory}/.venv/bin:{pip}:{path_with(self.tool)}",
            "HOME": str(home),
            "VIRTUAL_ENV": f"{self.directory}/.venv",
            "PIP_INDEX_URL": python,
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
            "UV_DEFAULT_INDEX": python,
            "PDM_PYPI_URL": python,
            "PDM_CHECK_UPDATE": "false",
            "POETRY_KEYRING_ENABLED": "false",
            "npm_config_registry": node,
            "npm_config_audit": "false",
            "npm_config_update_notifier": "false",
            "pnpm_config_registry": node,
            "pnpm_config_update_notifier": "false",
            "YARN_REGISTRY": node,
            "YARN_DISABLE_SELF_UPDATE_CHECK": "true",
            "YARN_CACHE_FOLDER": str(home / "yarn"),
        }
        if self.tool == "yarn-later":
            del (
                environment["YARN_REGISTRY"],
                environment["YARN_DISABLE_SELF_UPDATE_CHECK"],
                environment["YARN_CACHE_FOLDER"],
            )
            environment |= {
                "YARN_NPM_REGISTRY_SERVER": node,
                "YARN_UNSAFE_HTTP_WHITELIST": "*",
                "YARN_ENABLE_TELEMETRY": "0",
            }
        home.mkdir(exist_ok=True)
        options = {
            "cwd": self.directory,
            "env": environment,
            "capture_output": True,
            "text": True,
            "timeout": 120,
        }
        return subprocess.run(command, shell=True, **options)

    def lock_files(self):
        return {
            name: (self.directory / name).read_bytes()
            for name in LOCK_FILES
            if (self.directory / name).exists()
        }

    def lock(self, files):
        """`files`, with the lock file that the tool makes for them."""
        done = self.write(files).run(COMMANDS[self.tool][0])
        assert done.returncode == 0, done.stdout + done.stderr
        return files | self.lock_files()


def publish_wheels(upstream, name):
    """Has `upstream` serve the real wheels that installers.sh has fetched under `name`."""
    for path in (installers.folder(f"{name}-files") / "files").iterdir():
        upstream.list_file(canonicalize_name(path.name.partition("-")[0]), path.name, path.read_bytes())
