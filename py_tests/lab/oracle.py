"""What an installer does with a graph when there is no gateway."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import venv
from dataclasses import dataclass

from lab import packages
from lab.graphs import SOURCE_ONLY, YOUNG
from lab.upstream import BACKEND

# The backend is in the archive, so that a build installs nothing first.
PYPROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]'


@dataclass
class Outcome:
    succeeded: bool
    installed: dict
    output: str


def installed_in(directory):
    """Maps each (place, name, version) to when it was unpacked."""
    found = {}
    for path in directory.glob(".venv/lib/*/site-packages/lab_*.dist-info"):
        name, version = path.stem.split("-")
        found["", name.replace("_", "-"), version] = path.stat().st_ctime_ns
    for path in directory.glob("node_modules/**/package.json"):
        manifest = json.loads(path.read_text())
        place = str(path.parent.relative_to(directory))
        found[place, manifest["name"], manifest["version"]] = path.stat().st_ctime_ns
    return found


def handler(upstream):
    """Adds what plain installers need: uv sends HEAD, and npm 12 takes tarballs only from under its registry."""

    class Request(upstream.handler()):
        def do_GET(self):
            self.path = re.sub("^/npm/.*/-/", "/files/", self.path)
            super().do_GET()

        do_HEAD = do_GET

    return Request


class Index:
    """Publishes a graph on `upstream`. `hashes` has the hash of each wheel and npm tarball."""

    def __init__(self, upstream, graph):
        self.upstream, self.graph, self.hashes, self.permitted_files = upstream, graph, {}, set()
        add = self.add_python if graph.ecosystem == "python" else self.add_node
        for release in graph.releases:
            self.hashes[release.name, release.version] = add(release, 1 if release.flaw == YOUNG else 100)
        for name, document in upstream.documents.items():
            document["dist-tags"] = graph.tags_of(name)
            for dist in (manifest["dist"] for manifest in document["versions"].values()):
                dist["tarball"] = dist["tarball"].replace("/files/", f"/npm/{name}/-/")

    def add_node(self, release, age):
        return self.upstream.add_npm(release.name, release.version, age=age, **release.fields)

    def add_python(self, release, age):
        name, version, fields = release.name, release.version, release.fields | {"age": age}
        requires, with_metadata = fields.pop("requires"), fields.pop("with_metadata", False)
        filename, wheel = packages.wheel(name, version, requires)
        if fields.pop("with_source", False) or release.flaw == SOURCE_ONLY:
            root = filename.removesuffix("-py3-none-any.whl")
            metadata = packages.python_metadata(name, version, requires)
            files = {
                "pyproject.toml": PYPROJECT,
                "backend.py": BACKEND,
                "PKG-INFO": metadata,
                filename: wheel,
            }
            archive = packages.tarball({f"{root}/{path}": content for path, content in files.items()})
            self.upstream.list_file(name, f"{root}.tar.gz", archive, **fields)
        if release.flaw == SOURCE_ONLY:
            return None
        if not release.flaw:
            self.permitted_files.add(filename)
        return self.upstream.add_wheel(name, version, requires, with_metadata=with_metadata, **fields)

    @contextlib.contextmanager
    def without_forbidden_files(self):
        """The address stays the same, so a lock file is good for both forms of the index."""
        upstream = self.upstream
        projects, documents = upstream.projects, upstream.documents
        upstream.projects = {
            name: kept
            for name, files in projects.items()
            if (kept := [file for file in files if file["filename"] in self.permitted_files])
        }
        upstream.documents = {
            name: kept for name, whole in documents.items() if (kept := self.pruned(whole))["versions"]
        }
        try:
            yield
        finally:
            upstream.projects, upstream.documents = projects, documents

    def pruned(self, document):
        """A tag on a release that is taken out moves down, but not from a stable one to a pre-release."""
        releases = [release for release in self.graph.releases if release.name == document["name"]]
        order, tags = [release.version for release in releases], {}
        kept = {r.version: document["versions"][r.version] for r in releases if not r.flaw}
        for tag, tagged in document["dist-tags"].items():
            lower = [v for v in order[: order.index(tagged)] if v in kept and ("-" in tagged or "-" not in v)]
            current = [version for version in lower if "deprecated" not in kept[version]]
            if choices := [tagged] if tagged in kept else current or lower:
                tags[tag] = choices[-1]
        return document | {"versions": kept, "dist-tags": tags}


class Workspace:
    """A directory laid out as a local sandbox is, in which `installer` knows only `registries`."""

    def __init__(self, directory, installer, registries):
        self.directory, self.installer, self.registries = directory, installer, registries

    def create(self):
        venv.create(self.directory / ".venv", symlinks=True)
        return self

    def copy(self, directory):
        shutil.copytree(self.directory, directory, symlinks=True)
        return Workspace(directory, self.installer, self.registries)

    def take(self, step):
        subprocess.run(step.before, shell=True, cwd=self.directory, check=True)
        # Without this, npm would look for a project further up.
        (self.directory / "node_modules").mkdir(exist_ok=True)
        environment = {
            "PATH": f"{self.directory}/.venv/bin:{os.environ['PATH']}",
            "HOME": str(self.directory),
            "VIRTUAL_ENV": f"{self.directory}/.venv",
            "PIP_INDEX_URL": self.registries["python"],
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_NO_CACHE_DIR": "1",
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
            "UV_DEFAULT_INDEX": self.registries["python"],
            "UV_NO_CONFIG": "1",
            "UV_NO_CACHE": "1",
            "npm_config_registry": self.registries["node"],
            "npm_config_audit": "false",
            "npm_config_update_notifier": "false",
        }
        # A cached page would carry one form of the index into a run on the other.
        shutil.rmtree(self.directory / ".npm", ignore_errors=True)
        done = subprocess.run(
            [*self.installer, *step.specs],
            cwd=self.directory,
            env=environment,
            capture_output=True,
            text=True,
            timeout=60,
        )
        return Outcome(done.returncode == 0, installed_in(self.directory), done.stdout + done.stderr)
