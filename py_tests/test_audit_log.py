"""The audit log: what it has of each call, and that it survives other writers, rotation and a full disk."""

import asyncio
import hashlib
import json
import logging
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest
from agentkernel.sandbox import ExecutionManager
from agentkernel.sandbox.errors import (
    SandboxConfigError,
    SandboxError,
    SandboxPolicyError,
    SandboxTimeoutError,
)

from ak_sandbox import SandboxPermissionDeniedError
from lab.app import AuditLog, run_python
from lab.backends import started
from lab.servers import wait_until

FAKE = {"type": "agentkernel.sandbox.testing.FakeSandboxProvider"}


def summary(content):
    return {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}


@pytest.mark.parametrize("flavor", ["embedded", "thread"])
async def test_every_operation_has_one_event_with_no_content(app, local, audit_log, flavor):
    policy = {"timeout": 2, "strict": False, "package_install": {"deny": {"python": ["lab-bad"]}}}
    profile = local.profile(policy, package_installers={"python": ["true"]})
    manager = app.start(profile, flavor=flavor, **audit_log.keys)

    await manager.execute(code="print('secret')")
    await manager.execute(command="echo secret; exit 3")
    await manager.upload("a\n\u2028b", b"secret")
    await manager.download("a\n\u2028b")
    await manager.install_packages(["lab-app"])
    for error, failing in [
        (SandboxPermissionDeniedError, manager.install_packages(["lab-bad"])),
        (ValueError, manager.install_packages(["https://user:secret@mirror.example.com/a.whl"])),
        (SandboxConfigError, manager.execute(command="true", profile="admin")),
        (SandboxError, manager.execute(command="true", sandbox_session_id="other")),
        (SandboxPolicyError, manager.install_project("https://user:secret@mirror.example.com/a.git")),
        (FileNotFoundError, manager.download("absent")),
        (SandboxTimeoutError, manager.execute(command="echo secret; sleep 99")),
        (TimeoutError, asyncio.wait_for(manager.execute(command="sleep 99"), 0.5)),
    ]:
        with pytest.raises(error):
            await failing
    await manager.destroy_session("default:default")

    assert audit_log.outline() == [
        "sandbox_created succeeded",
        "execute_code succeeded",
        "execute_command failed",
        "upload_file succeeded",
        "download_file succeeded",
        "install_packages succeeded",
        "install_packages denied",
        "install_packages rejected",
        "execute_command failed",
        "execute_command failed",
        "install_project failed",
        "download_file failed",
        "execute_command timed_out",
        "execute_command cancelled",
        "sandbox_removed succeeded",
        "destroy succeeded",
    ]
    created, code, command, upload, download, install, denied, *_ = events = audit_log.events()
    who = {"v": 1, "profile": "default", "agent": "agent", "sandbox_session_id": "default:default"}
    for event in events[:8] + events[10:]:
        assert event.items() >= (who | {"ak_session_id": app.conversations[0].id}).items()
        assert abs((datetime.now(UTC) - datetime.fromisoformat(event["time"])).total_seconds()) < 600
    assert (code["code"], code["language"], code["sandbox_id"]) == (
        summary(b"print('secret')"),
        "python",
        created["sandbox_id"],
    )
    assert (command["command"], command["exit_code"]) == (summary(b"echo secret; exit 3"), 3)
    assert upload["content"] == download["content"] == summary(b"secret") and upload["path"] == "a\n\u2028b"
    assert (install["packages"], install["installed"]) == (["lab-app"], None)
    assert denied["subject"] == "agent"
    assert "package_install.deny" in denied["reason"] and "secret" not in audit_log.path.read_text()


async def test_another_partys_sandboxes_are_recorded_too(app, audit_log):
    await app.start(FAKE | {"scope": "per_call"}, **audit_log.keys).execute(code="pass")

    assert audit_log.outline() == [
        "sandbox_created succeeded",
        "sandbox_removed succeeded",
        "execute_code succeeded",
    ]


async def test_a_container_that_is_replaced_and_then_left_idle_is_followed(app, docker, audit_log):
    first = await started(app.start(docker.profile(), **audit_log.keys))
    app.load(docker.profile(hardened=True) | {"idle_timeout": 600}, **audit_log.keys)
    second = await started(ExecutionManager.get())
    app.load(docker.profile(hardened=True) | {"idle_timeout": 1}, **audit_log.keys)
    ExecutionManager.get()

    await asyncio.to_thread(wait_until, lambda: len(audit_log.events("sandbox_removed")) == 2)

    changes = [
        (event["event"], event["sandbox_id"]) for event in audit_log.events() if "sandbox_" in event["event"]
    ]
    assert changes == [
        ("sandbox_created", first),
        ("sandbox_created", second),
        ("sandbox_removed", first),
        ("sandbox_removed", second),
    ]
    await app.close()
    replaced, idle = audit_log.events("sandbox_removed")
    assert (replaced["replaced_by"], idle["ak_session_id"]) == (second, None)


WRITER = """
import asyncio, contextlib
from agentkernel.sandbox import ExecutionManager

async def main():
    for call in range(300):
        with contextlib.suppress(Exception):
            await ExecutionManager.get().install_packages([f"p{call}-{'x' * 400}"] * 50)

asyncio.run(main())
"""


def test_no_line_is_lost_or_mixed_among_processes_while_the_log_is_rotated(app, audit_log):
    app.load(FAKE, **audit_log.keys)

    with ThreadPoolExecutor() as pool:
        writers = [pool.submit(run_python, WRITER, app.directory) for _ in range(3)]
        rotations = 0
        while not all(writer.done() for writer in writers):
            if audit_log.path.exists() and audit_log.path.stat().st_size > 10**6:
                audit_log.path.rename(f"{audit_log.path}.{(rotations := rotations + 1)}")
            time.sleep(0.002)

    lines = [
        line for log in audit_log.path.parent.glob("audit.jsonl*") for line in log.read_text().splitlines()
    ]
    calls = sorted(int(json.loads(line)["packages"][0][1:].partition("-")[0]) for line in lines)
    assert calls == sorted([*range(300)] * 3) and rotations > 0


async def test_a_truncated_or_torn_log_goes_on_with_whole_lines(app, audit_log):
    manager = app.start(FAKE, **audit_log.keys)
    await manager.execute(code="pass")

    audit_log.path.write_text('{"v":1,"ti')
    await manager.execute(code="pass")

    torn, whole = audit_log.path.read_text().splitlines()
    assert (torn, json.loads(whole)["event"]) == ('{"v":1,"ti', "execute_code")


@pytest.mark.parametrize("fault", ["no folder", "full disk"])
async def test_calls_are_refused_while_it_cannot_be_written_and_nothing_is_lost(
    app, local, tmp_path, logs, fault
):
    log = AuditLog(tmp_path / "logs/audit.jsonl")
    log.path.parent.mkdir()
    manager = app.start(local.profile(), **log.keys)
    await manager.execute(command="true")

    if fault == "no folder":
        await manager.execute(command=f"rm -r {log.path.parent}")
    else:
        await manager.execute(command=f"ln -sf /dev/full {log.path}")
    with pytest.raises(SandboxError, match="audit_log cannot be written"):
        await manager.execute(command=f"touch {tmp_path}/ran")
    shutil.rmtree(log.path.parent, ignore_errors=True)
    log.path.parent.mkdir()
    await manager.execute(code="pass")

    assert log.outline() == ["execute_command succeeded", "execute_command failed", "execute_code succeeded"]
    assert not (tmp_path / "ran").exists() and len(logs("ak.sandbox.audit", logging.ERROR)) == 2


@pytest.mark.parametrize("target", ["absent/audit.jsonl", ".", "pipe"])
def test_start_up_fails_if_it_cannot_be_written(app, tmp_path, target):
    os.mkfifo(tmp_path / "pipe")

    with pytest.raises(SandboxConfigError, match="audit_log cannot be written"):
        app.start(FAKE, audit_log=str(tmp_path / target))


async def test_stderr(app, capfd):
    await app.start(FAKE, audit_log="stderr").execute(code="pass")

    assert [json.loads(line)["event"] for line in capfd.readouterr().err.splitlines()] == [
        "sandbox_created",
        "execute_code",
    ]
