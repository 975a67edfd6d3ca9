"""Denials, their audit record, and what the worker checks for itself."""

import os
import time

import pytest
from agentkernel.sandbox import tools
from agentkernel.sandbox.errors import (
    SandboxCapabilityError,
    SandboxPermissionDeniedError,
    SandboxPolicyError,
)

from lab.app import unchecked_request

FLAVORS = pytest.mark.parametrize("flavor", ["embedded", "thread"])


@FLAVORS
async def test_a_denial_writes_one_record_and_touches_nothing(app, local, workdir, logs, flavor):
    manager = app.start(local.profile(), flavor=flavor)

    with pytest.raises(SandboxPermissionDeniedError, match=r"profile 'default'.*not permitted") as denial:
        await manager.install_packages(["secret-name"])

    (record,) = logs("ak.sandbox.broker")
    assert record.startswith(
        "Sandbox permission denied: operation=install_packages profile=default agent=agent "
    )
    assert f"ak_session_id={app.conversations[0].id} sandbox_session_id=default:default reason=" in record
    assert "secret-name" not in record
    assert isinstance(denial.value, SandboxPolicyError)
    assert (manager.list_sessions(), os.listdir(workdir)) == ([], [])


@FLAVORS
async def test_the_worker_denies_for_itself_with_one_record(app, local, workdir, logs, flavor):
    manager = app.start(local.profile(), flavor=flavor)

    with pytest.raises(SandboxPermissionDeniedError):
        await manager._broker.submit(
            unchecked_request("execute_code", {"code": "secret"}, languages=["bash"]), None
        )

    (record,) = logs("ak.sandbox.broker")
    assert "agent=analyst ak_session_id=conversation sandbox_session_id=s " in record
    assert os.listdir(workdir) == []


@pytest.mark.parametrize(
    "language", ["x\nSandbox permission denied: forged", "x" * 10**6, "\u2028\x1b[2J", "\ud800", 5, ""]
)
async def test_text_from_a_request_cannot_forge_a_line(app, local, logs, language):
    manager = app.start(local.profile({"languages": ["python"]}))

    with pytest.raises(SandboxPermissionDeniedError):
        await manager.execute(code="1", language=language, sandbox_session_id="a\nb")

    (record,) = logs("ak.sandbox.broker")
    assert record.isprintable() and len(record) < 1000


async def test_a_refused_request_does_not_tear_down_an_idle_sandbox(app, local, workdir):
    manager = app.start(local.profile({"languages": [], "package_install": {}}) | {"idle_timeout": 0})
    await manager.execute(command="true")
    before = (manager.list_sessions(), os.listdir(workdir))
    time.sleep(0.01)

    with pytest.raises(SandboxPermissionDeniedError):
        await manager.execute(code="1")
    with pytest.raises(ValueError, match=r"^package 0: "):
        await manager.install_packages(["-e"])

    assert (manager.list_sessions(), os.listdir(workdir)) == before


@pytest.mark.parametrize("packages", [["-e"], ["a b"], "numpy", [], [1], [b"x"], None, ["\ud800"]])
async def test_both_sides_reject_bad_specs_even_for_a_foreign_provider(app, logs, packages):
    manager = app.start({"type": "lab.plugins.OldProvider", "policy": {"package_install": {}}})
    unchecked = unchecked_request("install_packages", {}, package_install={})
    unchecked.payload["packages"] = packages

    for attempt in (manager.install_packages(packages), manager._broker.submit(unchecked, None)):
        with pytest.raises(ValueError, match=r"^package 0: "):
            await attempt

    assert logs("ak.sandbox.broker") == []


async def test_the_worker_warns_once_of_what_the_provider_lacks(app, local, workdir, logs):
    manager = app.start(local.profile({"languages": ["ruby"], "package_install": {"ecosystems": ["node"]}}))

    for _ in range(2):
        with pytest.raises(SandboxCapabilityError, match="package_ecosystem:node"):
            await manager.install_packages(["lab-pad"], ecosystem="node")

    (warning,) = logs("ak.sandbox.broker")
    assert "language 'ruby', ecosystem 'node'" in warning
    assert os.listdir(workdir) == []


async def test_an_error_that_quotes_a_request_stays_on_one_log_line(app, local, logs):
    app.start(local.profile())

    await tools.run_command("true", sandbox_session_id="x\nSandbox permission denied: forged")

    (record,) = logs("ak.sandbox.tools")
    assert record.isprintable() and "forged" in record
