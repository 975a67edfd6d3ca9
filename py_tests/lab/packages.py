"""Builds small, real Python and npm packages."""

import io
import json
import re
import tarfile
import zipfile


def python_metadata(name, version, requires=()):
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    extras = dict.fromkeys(re.findall('extra == "(.*?)"', " ".join(requires)))
    lines += [f"Provides-Extra: {extra}" for extra in extras]
    return "\n".join([*lines, *(f"Requires-Dist: {requirement}" for requirement in requires), ""])


def wheel(name, version, requires=(), files=None, tag="py3-none-any"):
    """Returns the file name and the bytes of a wheel whose module has a VERSION. `files` may replace any."""
    module = name.lower().replace("-", "_")
    info = f"{module}-{version}.dist-info"
    members = {
        f"{module}.py": f"VERSION = {version!r}\n",
        f"{info}/METADATA": python_metadata(name, version, requires),
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nGenerator: lab\nRoot-Is-Purelib: true\nTag: {tag}\n",
        **(files or {}),
    }
    members[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*members, f"{info}/RECORD"])
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path, content in members.items():
            archive.writestr(path, content)
    return f"{module}-{version}-{tag}.whl", buffer.getvalue()


BACKEND = """
import os, zipfile
FACTS = {}
def write(directory, members):
    members[f"{STEM}.dist-info/METADATA"] = METADATA
    members[f"{STEM}.dist-info/WHEEL"] = "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n"
    members[f"{STEM}.dist-info/RECORD"] = "".join(f"{path},,\\n" for path in members)
    with zipfile.ZipFile(f"{directory}/{STEM}-py3-none-any.whl", "w") as wheel:
        for path, text in members.items():
            wheel.writestr(path, text)
    return os.path.basename(wheel.filename)
def get_requires_for_build_wheel(config_settings=None):
    return LATE_TOOLS
def build_wheel(directory, config_settings=None, metadata_directory=None):
    exec(CODE, globals())
    return write(directory, {f"{STEM.split('-')[0]}.py": f"FACTS = {FACTS!r}"})
def build_editable(directory, config_settings=None, metadata_directory=None):
    exec(CODE, globals())
    return write(directory, {f"{STEM}.pth": os.getcwd()})
"""


def project_with_backend(name, version, code="", tools=(), late_tools=(), requires=()):
    """The files of a project that only its own backend, which needs no package, can describe or build."""
    facts = {
        "STEM": f"{name.replace('-', '_')}-{version}",
        "METADATA": python_metadata(name, version, requires),
        "CODE": code,
        "LATE_TOOLS": list(late_tools),
    }
    system = f'requires = {json.dumps(list(tools))}\nbuild-backend = "backend"\nbackend-path = ["tools"]'
    return {
        "pyproject.toml": f"[build-system]\n{system}\n",
        "tools/backend.py": "".join(f"{key} = {value!r}\n" for key, value in facts.items()) + BACKEND,
    }


def tarball(members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for path, content in members.items():
            entry = tarfile.TarInfo(path)
            content = content.encode() if isinstance(content, str) else content
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


def npm_package(name, version, *, members=None, **fields):
    """Returns the manifest and the tarball of a package that exports its version."""
    manifest = {"name": name, "version": version, **fields}
    files = {
        "package/package.json": json.dumps(manifest),
        "package/index.js": f"module.exports = {version!r}",
    }
    return manifest, tarball(files | {f"package/{path}": text for path, text in (members or {}).items()})


def bundled(name, version, folder=None):
    """The `members` that put a package inside another's tarball."""
    return {f"node_modules/{folder or name}/package.json": json.dumps({"name": name, "version": version})}


def static_index(url):
    """The files of a Python index at `url`/simple/ and an npm registry at `url`/npm/."""
    files = {}
    for name, requires in [("lab-greeter", ["lab-words"]), ("lab-words", [])]:
        filename, content = wheel(name, "1.0", requires)
        files[f"files/{name}/{filename}"] = content
        files[f"simple/{name}/index.html"] = (
            f'<a href="../../files/{name}/{filename}">{filename}</a>'.encode()
        )
    manifest, files["files/lab-pad.tgz"] = npm_package("lab-pad", "1.2.0")
    manifest["dist"] = {"tarball": f"{url}/files/lab-pad.tgz"}
    document = {"name": "lab-pad", "dist-tags": {"latest": "1.2.0"}, "versions": {"1.2.0": manifest}}
    files["npm/lab-pad"] = json.dumps(document).encode()
    return files


def installers(url):
    """Installers that use only the index at `url`."""
    return {
        "python": [
            "pip",
            "install",
            "--no-cache-dir",
            "--disable-pip-version-check",
            f"--index-url={url}/simple/",
        ],
        "node": ["npm", "install", "--no-audit", "--no-update-notifier", f"--registry={url}/npm/"],
    }
