"""install_project on a whole index installs what the project's own tool does on one without the forbidden files.

AK_PROJECT_SEEDS=100:400 runs those seeds instead of the usual ones. A seed decides the tool too.
"""

import os
import re
from pathlib import Path

import pytest
from agentkernel.sandbox.errors import SandboxPolicyError

from lab import managers
from lab.graphs import NodeGraph, PythonGraph
from lab.oracle import Index, handler, installed_in
from lab.projects import put
from lab.servers import serve
from lab.upstream import Upstream

TOOLS = [*managers.PYTHON, *managers.NODE]
SEEDS = range(*map(int, os.environ.get("AK_PROJECT_SEEDS", f"0:{2 * len(TOOLS)}").split(":")))


@pytest.fixture
def upstream():
    upstream = Upstream()
    with serve(handler(upstream)) as upstream.url:
        yield upstream


def releases(directory):
    return sorted({(name, version) for _, name, version in installed_in(directory)})


def manifest(tool, graph, index):
    """The project's files, and the names that it asks for."""
    wanted = {
        name: spec for step in graph.steps[:2] for name, spec in zip(step.names, step.specs, strict=False)
    }
    if tool in managers.PYTHON:
        return managers.python_manifest(tool, list(wanted.values()), index), list(wanted)
    ranges = {name: re.sub(f"^{name}@?", "", spec) or "*" for name, spec in wanted.items()}
    first, *rest = ranges.items()
    return managers.node_manifest(tool, {"dependencies": dict([first]), "devDependencies": dict(rest)}), list(
        wanted
    )


@pytest.mark.parametrize(("seed", "tool"), [(seed, TOOLS[seed % len(TOOLS)]) for seed in SEEDS])
async def test_a_project_installs_as_its_own_tool_installs_it(gateway, upstream, checkout, seed, tool):
    graph = (PythonGraph if tool in managers.PYTHON else NodeGraph)(seed)
    index = Index(upstream, graph)
    files, names = manifest(tool, graph, upstream.registries["python"])
    plain = checkout(tool).write(files)
    with index.without_forbidden_files():
        done = plain.run(managers.COMMANDS[tool][1])
    expected = releases(plain.directory) if done.returncode == 0 else None
    is_locked = seed // len(TOOLS) % 2 == 0
    files |= plain.lock_files() if is_locked else {}
    print(f"AK_PROJECT_SEEDS={seed}:{seed + 1}\n{graph}\n{files}\n{done.stdout}{done.stderr}")

    for allow in ({}, {"allow": {graph.ecosystem: names}}):
        manager = gateway(graph.rules() | allow)
        await put(manager, {f"app/{path}": content for path, content in files.items()})
        directory = Path(manager.list_sessions()[0].sandbox_id, "app")
        before = {path: (directory / path).read_bytes() for path in files}
        try:
            result = await manager.install_project("app")
        except SandboxPolicyError:
            assert expected is None
            continue
        if "groups were left out" in (result.notice or ""):
            assert expected is None, result
            continue

        assert (releases(directory) if result.exit_code == 0 else None) == expected, (allow, result)
        if expected is not None:
            assert sorted({(line.name, line.version) for line in result.installed}) == expected, result
        kept = {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}
        assert set(kept) - set(before) == (
            {"yarn.lock"} if tool == "yarn-later" and not is_locked and expected else set()
        )
        assert before.items() <= kept.items()
