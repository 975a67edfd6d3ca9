"""Whatever the rules accept is a registry spec to pip's and npm's own parsers."""

import json
import random
import shlex
import shutil
import subprocess
from functools import cache
from pathlib import Path

import pytest
from pip._internal.req.constructors import parse_req_from_line

from ak_sandbox import PackageInstaller
from lab.servers import unavailable

INSTALLER = PackageInstaller({"python": ["printf", "%s\\n"], "node": ["printf", "%s\\n"]})
NAMES = [
    "a",
    "B9",
    "foo",
    "x_y",
    "x-y",
    "x.y",
    ".zip",
    ".TAR",
    ".gz",
    ".tgz",
    "-gz",
    ".whl",
    ".lz",
    "/",
    "@",
    "@s/",
    "file:",
    "git+",
    "npm:",
    ".",
    "-",
    "_",
    "é",
]
VERSIONS = [
    "0",
    "1",
    "01",
    "2.0",
    ".3",
    ".*",
    "*",
    ".x",
    "x",
    "v",
    "a1",
    ".post1",
    ".dev0",
    "rc",
    "-rc.1",
    "+l.1",
    "+x.zip",
    "1!",
    "99999999999999999999",
    "-",
    ".",
    ",",
]
OPERATORS = {
    "python": [
        "==",
        "===",
        "!=",
        "~=",
        ">=",
        "<=",
        ">",
        "<",
        "[a]",
        "[a,b]",
        "[a]==",
        "[",
        "]",
        "(",
        ";",
        "@",
        "=",
        ",>=",
    ],
    "node": [
        "@",
        "@^",
        "@~",
        "@~>",
        "@>=",
        "@<",
        "@=",
        "@1.2.3",
        "@^1.2.3",
        "@1||",
        "||",
        "|",
        "@.",
        "@latest",
        "#",
    ],
}


@cache
def accepted_specs(ecosystem):
    generator, accepted = random.Random(1), set()
    for _ in range(300_000):
        parts = [generator.choice(NAMES[:6] + NAMES), *generator.choices(NAMES, k=generator.randint(0, 2))]
        for _ in range(generator.randint(0, 2)):
            parts += [
                generator.choice(OPERATORS[ecosystem]),
                *generator.choices(VERSIONS, k=generator.randint(1, 3)),
            ]
        try:
            INSTALLER.validate(["".join(parts)], ecosystem)
        except ValueError:
            continue
        accepted.add("".join(parts))
    assert len(accepted) > 2000
    return sorted(accepted)


@pytest.mark.installer
def test_pip_reads_every_accepted_spec_as_a_registry_requirement():
    for spec in accepted_specs("python"):
        parsed = parse_req_from_line(spec, None)
        assert (parsed.link, parsed.requirement.url, parsed.markers) == (None, None, None), spec


@pytest.mark.installer
def test_npm_reads_every_accepted_spec_as_a_registry_package():
    npm = shutil.which("npm") or unavailable("npm is not installed")
    script = """
        const parse = require(process.argv[1])
        const isRegistry = spec => {
            try { const { type, name } = parse(spec); return name && ['version', 'range', 'tag'].includes(type) } catch {}
        }
        console.log(JSON.stringify(JSON.parse(require('fs').readFileSync(0)).filter(spec => !isRegistry(spec))))
    """
    parser = Path(npm).resolve().parents[1] / "node_modules/npm-package-arg"

    misread = subprocess.check_output(
        ["node", "-e", script, parser], input=json.dumps(accepted_specs("node")), text=True
    )

    assert json.loads(misread) == []


def test_a_real_shell_splits_the_command_back_into_its_argv():
    for ecosystem in OPERATORS:
        specs = random.Random(1).sample(accepted_specs(ecosystem), 256)
        command = INSTALLER.command(specs, ecosystem)
        assert shlex.split(command) == INSTALLER.argv(specs, ecosystem)
        assert subprocess.check_output(["sh", "-c", command], text=True).splitlines() == specs
