"""What install_project refuses: bad manifests, bad requests, and profiles with no gateway."""

import test_python_projects
from agentkernel.sandbox import tools
from test_installs import receipt

from lab.projects import output, put, refusal

hashes = test_python_projects.hashes
ANOTHER_INDEX = "the index at mirror.example.com is not one of the operator's"
REQUIREMENTS = {
    "--index-url https://user:s3cret@mirror.example.com/": ANOTHER_INDEX,
    "-ihttps://mirror.example.com/": ANOTHER_INDEX,
    "lab-b --find-links=.": "--find-links: packages come only from",
    "--index-u https://mirror.example.com/": ANOTHER_INDEX,
    "git+https://user:s3cret@mirror.example.com/x.git#egg=x": "a URL, a repository or an archive",
    "-e git+ssh://git@mirror.example.com/x.git": "a URL, a repository or an archive",
    "lab-b @ https://mirror.example.com/x.whl": "a URL, a repository or an archive",
    "./wheels/lab_b-1.0-py3-none-any.whl": "a URL, a repository or an archive",
    "lab_b-1.0-py3-none-any.whl": "an archive suffix",
    "-e ../../..": "a path must be a folder in the workspace",
    "-r https://mirror.example.com/r.txt": "must be in the workspace",
    "-r /etc/passwd": "must be in the workspace",
    "-r absent.txt": "there is no file at 'absent.txt'",
    "-r ./r.txt": "r.txt includes itself",
    "-c": "-c needs a value",
    "lab-b 1.0": "that is not a requirement",
    "lab-b=1.0": "the version is not a PEP 440 specifier",
    "<<<<<<< HEAD": "that is not a requirement",
    "lab-b; pyton_version > '3'": "its marker cannot be read",
    "lab-b==1.0 --hash=sha256:abc": "a hash is written",
    "lab-bad": "is not permitted by package_install.deny (lab-bad)",
    "other": "only lab packages are approved",
}
NAMED = '[project]\nname = "app"\n'
PYPROJECTS = {
    "dependencies = [oops]": "line 3: it cannot be read",
    'dependencies = "lab-a"': "line 3: it cannot be read",
    'dependencies = [\n"lab-a",\n"b @ git+https://mirror.example.com/b"]': "line 5: a URL",
    'requires-python = ">=4"': "line 3: it needs Python",
    '[[tool.uv.index]]\nurl = "https://mirror.example.com/"': f"line 3: {ANOTHER_INDEX}",
    'dependencies = ["b"]\n[tool.uv.sources]\nb = {git = "https://mirror.example.com/b"}': "line 5: a URL",
    '[build-system]\nrequires = ["b @ https://mirror.example.com/b.whl"]': "line 4: a URL",
    f"x = [{'{a=1},' * 300_000}]": "it has too many entries",
    f"x = {'[' * 100_000}": "it cannot be read",
}


async def test_a_bad_manifest_is_refused_with_its_place_and_installs_nothing(gateway, upstream, hashes, logs):
    manager = gateway({"deny": {"python": ["lab-bad"]}}, package_rules={"python": "lab.plugins.OnlyLab"})

    for line, cause in REQUIREMENTS.items():
        error = await refusal(manager, {"r.txt": f"# first\nlab-a \\\n  >=1\n{line}\n".encode()}, "r.txt")
        assert "r.txt line 4" in error and cause in error and "s3cret" not in error, line
    for text, cause in PYPROJECTS.items():
        error = await refusal(manager, {"p/pyproject.toml": NAMED + text}, "p")
        assert error.startswith("ValueError: p/pyproject.toml") and cause in error, text[:80]

    extras = "".join(f'e{number} = ["p"]\n' for number in range(1000))
    poetry = f'[tool.poetry.dependencies]\np = {{optional = true, markers = "{"x" * 600_000}"}}\n[tool.poetry.extras]\n{extras}'
    assert "line 2: its marker cannot be read" in await refusal(
        manager, {"p/pyproject.toml": poetry}, "p", groups=["e7"]
    )

    assert upstream.requests == []
    (denial,) = logs("ak.sandbox.broker")
    assert "operation=install_project" in denial and "r.txt line 4" in denial


async def test_a_bad_request_names_its_cause(gateway, upstream):
    manager = gateway()
    await put(manager, {"empty/notes.md": "", "both/requirements.txt": "", "both/package.json": {}})
    await output(manager, "ln -s /etc/passwd link.txt && mkfifo pipe.txt")
    loop = {
        "g/pyproject.toml": '[dependency-groups]\na = [{include-group = "b"}]\nb = [{include-group = "a"}]'
    }

    for files, path, options, cause in [
        ({}, "absent", {}, "FileNotFoundError: no file at 'absent'"),
        ({}, "empty", {}, "FileNotFoundError: 'empty' is not a manifest, or a folder that has one"),
        ({}, "../x", {}, "SandboxPolicyError: path '../x' escapes"),
        ({}, "link.txt", {}, "SandboxPolicyError: 'link.txt' is a link that leaves the workspace"),
        ({}, "pipe.txt", {}, "not a regular file"),
        ({"big.txt": b"#" * (2 * 2**20 + 1)}, "big.txt", {}, "over the limit of 2 MiB"),
        ({"many.txt": "a\n" * 2001}, "many.txt", {}, "many.txt line 2001: the project has over 2000"),
        ({}, "both", {}, "has a project for both python and node; give ecosystem"),
        ({}, "both", {"ecosystem": "ruby"}, "SandboxPermissionDeniedError"),
        ({}, None, {}, "ValueError: path must be a string"),
        ({}, "both", {"groups": "dev"}, "ValueError: groups must be a list"),
        (loop, "g", {"groups": ["a"]}, "line 3: the dependency group 'a' includes itself"),
        ({}, "g", {"groups": ["c"]}, "no extra or group 'c' (it has: a, b)"),
        ({"u/uv.lock": "version = 1"}, "u", {}, "u/uv.lock has no pyproject.toml beside it"),
    ]:
        assert cause in await refusal(manager, files, path, **options)

    assert receipt(await manager.install_project("both", ecosystem="pip")) == [] == upstream.requests


async def test_the_tool_is_offered_and_served_only_with_the_gateway(app, gateway, local):
    def offered():
        return "install_project" in [tool.name for tool in tools.get_sandbox_tools()]

    gateway()
    assert offered()
    manager = app.start(
        local.profile({"package_install": {}}, package_installers={"python": ["pip", "install"]})
    )
    assert not offered() and "has no package_registries.python" in await refusal(manager, {}, ".")
    assert "installs are not permitted" in await refusal(app.start(local.profile()), {}, ".")
