"""The gateway on a whole index installs what a plain installer does on one without the forbidden files.

AK_ORACLE_SEEDS=100:400 runs those seeds instead of the usual ones. A seed decides the installer too.
"""

import os
from pathlib import Path

import pytest
from agentkernel.sandbox.errors import SandboxPolicyError

from lab import installers
from lab.graphs import NodeGraph, PythonGraph
from lab.oracle import Index, Outcome, Workspace, handler, installed_in
from lab.servers import serve
from lab.upstream import Upstream

# These take about three minutes of CPU, and several of them have found faults.
USUAL = [*range(6, 27), 153, 163, 166]
SEEDS = range(*map(int, chosen.split(":"))) if (chosen := os.environ.get("AK_ORACLE_SEEDS")) else USUAL
# uv comes twice, since it costs the least.
ROTATION = [*installers.PYTHON, *installers.NODE, "uv"]
CASES = [(seed, ROTATION[seed % len(ROTATION)]) for seed in SEEDS]


@pytest.fixture
def upstream():
    upstream = Upstream()
    with serve(handler(upstream)) as upstream.url:
        yield upstream


def plain_outcomes(graph, index, workspace):
    """Yields each step's outcome, and whether the forbidden files would have changed it."""
    for number, step in enumerate(graph.steps):
        unruled = None
        if graph.flawed_within_reach(graph.steps[: number + 1]):
            unruled = workspace.copy(workspace.directory.with_name(f"whole-{number}")).take(step)
        with index.without_forbidden_files():
            outcome = workspace.take(step)
        print(f"plain step {number}: {summary(outcome)}; on the whole index: {unruled and summary(unruled)}")
        yield outcome, unruled is not None and summary(unruled) != summary(outcome)


def summary(outcome):
    return outcome.succeeded, sorted(outcome.installed)


def releases(installed):
    return {(name, version) for _, name, version in installed}


async def install(manager, ecosystem, step, directory):
    """Gives the outcome, the receipt and the notice. A request that the rules refuse is a failed install."""
    try:
        result = await manager.install_packages(step.specs, ecosystem=ecosystem)
    except SandboxPolicyError as refusal:
        return Outcome(False, installed_in(directory), str(refusal)), [], str(refusal)
    outcome = Outcome(result.exit_code == 0, installed_in(directory), result.stdout + result.stderr)
    return outcome, result.installed, result.notice


@pytest.mark.parametrize(("seed", "installer"), CASES)
async def test_the_gateway_agrees_with_a_plain_installer(gateway, upstream, tmp_path, seed, installer):
    graph = (NodeGraph if installer in installers.NODE else PythonGraph)(seed)
    print(f"AK_ORACLE_SEEDS={seed}:{seed + 1}, with {installer}\n{graph}")
    argv, index = installers.argv(installer), Index(upstream, graph)
    plain = Workspace(tmp_path / "plain", argv, upstream.registries).create()
    expectations = list(plain_outcomes(graph, index, plain))
    asked = sorted({name for step in graph.steps for name in step.names})

    for allow in ({}, {"allow": {graph.ecosystem: asked}}):
        manager = gateway(graph.rules() | allow, **installers.block(**{graph.ecosystem: argv}))
        await manager.execute(command="true")
        directory = Path(manager.list_sessions()[0].sandbox_id)
        for number, (step, (expected, was_changed)) in enumerate(zip(graph.steps, expectations, strict=True)):
            if step.before:
                assert (await manager.execute(command=step.before)).exit_code == 0
            before = installed_in(directory)

            actual, receipt, notice = await install(manager, graph.ecosystem, step, directory)

            story = (
                f"step {number} {allow}\nnotice: {notice}\nplain: {expected.output}\ngateway: {actual.output}"
            )
            print(f"gateway step {number} {allow}: notice: {notice}")
            assert summary(actual) == summary(expected), story
            # npm may move a package, or unpack it again, and the receipt is then free to list it.
            listed = {(line.name, line.version) for line in receipt}
            assert releases(actual.installed) - releases(before) <= listed, story
            written = [key for key, _ in actual.installed.items() - before.items()]
            assert listed <= releases(written), story
            assert [line.hash for line in receipt] == [index.hashes[r.name, r.version] for r in receipt], (
                story
            )
            flawed = graph.flawed_within_reach(graph.steps[: number + 1])
            if was_changed:
                assert notice and any(name in notice.lower().replace("_", "-") for name in flawed), story
            elif not flawed:
                assert notice is None, story
