"""The gateway on a whole index installs what a plain installer does on one without the forbidden files.

AK_ORACLE_SEEDS=100:400 runs those seeds instead of the usual ones. A seed decides the installer too.
"""

import asyncio
import os
from pathlib import Path

import pytest
from agentkernel.sandbox.errors import SandboxPolicyError
from test_remembered import outcome

from lab import installers
from lab.graphs import NodeGraph, PythonGraph
from lab.oracle import Index, Outcome, Workspace, handler, installed_in
from lab.servers import serve, wait_until
from lab.upstream import Upstream

# One for each installer, and three that have found faults.
USUAL = [*range(6, 12), 153, 163, 166]
FURTHER = range(12, 27)
chosen = os.environ.get("AK_ORACLE_SEEDS")
SEEDS = range(*map(int, chosen.split(":"))) if chosen else [*USUAL, *FURTHER]
# Each of these has an install that can be remembered.
REMEMBERED = [6, 7, 8, 10, 14]
# uv comes twice, since it costs the least.
ROTATION = [*installers.PYTHON, *installers.NODE, "uv"]


def case(seed, *values):
    return pytest.param(seed, *values, marks=pytest.mark.thorough if seed in FURTHER and not chosen else ())


CASES = [case(seed, ROTATION[seed % len(ROTATION)]) for seed in SEEDS]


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
async def test_the_gateway_agrees_with_a_plain_installer(
    gateway, upstream, tmp_path, audit_log, seed, installer
):
    graph = (NodeGraph if installer in installers.NODE else PythonGraph)(seed)
    print(f"AK_ORACLE_SEEDS={seed}:{seed + 1}, with {installer}\n{graph}")
    argv, index = installers.argv(installer), Index(upstream, graph)
    plain = Workspace(tmp_path / "plain", argv, upstream.registries).create()
    expectations = list(plain_outcomes(graph, index, plain))
    asked = sorted({name for step in graph.steps for name in step.names})

    for allow in ({}, {"allow": {graph.ecosystem: asked}}):
        manager = gateway(
            graph.rules() | allow, sandbox=audit_log.keys, **installers.block(**{graph.ecosystem: argv})
        )
        await manager.execute(command="true")
        directory = Path(manager.list_sessions()[0].sandbox_id)
        for number, (step, (expected, was_changed)) in enumerate(zip(graph.steps, expectations, strict=True)):
            if step.before:
                assert (await manager.execute(command=step.before)).exit_code == 0
            before, logged = installed_in(directory), len(audit_log.events("package_blocked"))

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
                # The agent is not told of a dependency that a rule has only held at another release.
                told = (
                    f"{notice} {[event['package'] for event in audit_log.events('package_blocked')[logged:]]}"
                )
                assert any(name in told.lower().replace("_", "-") for name in flawed), story
            elif not flawed:
                assert notice is None, story


@pytest.mark.parametrize(
    ("seed", "ecosystem"),
    [case(seed, ("python", "node")[seed % 3 == 0]) for seed in (SEEDS if chosen else REMEMBERED)],
)
async def test_a_remembered_install_agrees_with_the_installer(
    app, gateway, upstream, bubblewrap, store, seed, ecosystem
):
    graph = (NodeGraph if ecosystem == "node" else PythonGraph)(seed)
    print(f"AK_ORACLE_SEEDS={seed}:{seed + 1}\n{graph}")
    Index(upstream, graph)
    asked = sorted({name for step in graph.steps for name in step.names})
    rules = graph.rules() | (
        {"allow": {"python": ["lab-last"]} | {ecosystem: [*asked, "lab-last"]}} if seed % 2 else {}
    )

    async def history(manager):
        found = []
        for step in graph.steps:
            await manager.execute(command=step.before or "true")
            try:
                found.append(await outcome(manager, step.specs, ecosystem))
            except SandboxPolicyError as refusal:
                found.append(str(refusal))
        return found

    expected = await history(gateway(rules, backend=bubblewrap, package_store=False))
    await app.close()
    manager = gateway(rules, backend=bubblewrap)
    assert await history(manager) == expected
    # The store's work is done in order, so all of the graph's is done by the end of this.
    upstream.add_wheel("lab-last", "1.0")
    app.new_user()
    await manager.install_packages(["lab-last"])
    last = manager.list_sessions()[0].sandbox_id
    await asyncio.to_thread(wait_until, lambda: store.count(f"is remembered, as in {last}"))
    app.new_user()

    assert await history(manager) == expected
    print(f"recalled: {store.recalled}")
    assert store.recalled or chosen
