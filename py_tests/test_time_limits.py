"""A call's time limit against the worker's grace, the broker's ceiling and the queue's redelivery."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from agentkernel.sandbox import tools
from agentkernel.sandbox.errors import (
    SandboxPolicyError,
    SandboxTimeoutError,
)

from test_drop_in import ECHO, subclass


def queue(ack_wait=300, **keys):
    transport = {"type": "in_memory", "in_memory": {"ack_wait": ack_wait}}
    return {"flavor": "queue", "queue": transport, "response_store": {"type": "in_memory"}, **keys}


@pytest.mark.parametrize(
    ("name", "method", "arguments"),
    [
        ("SlowProvider", "upload", ["a", b""]),
        ("SlowProvider", "download", ["a"]),
        ("SlowProvider", "install_packages", [["a"]]),
        ("SlowEcosystemProvider", "install_packages", [["a"]]),
    ],
)
async def test_a_handle_that_is_not_told_the_limit_gets_no_grace(app, name, method, arguments):
    manager = app.start(subclass(name, {"timeout": 0.1, "package_install": {}}))

    with pytest.raises(SandboxTimeoutError):
        await getattr(manager, method)(*arguments)


async def test_a_handle_that_is_told_the_limit_keeps_its_grace(app):
    manager = app.start(subclass("LateProvider", {"timeout": 0.1, "package_install": {}}))

    assert (await manager.install_packages(["a"])).stdout == "late"


@pytest.mark.parametrize(
    ("policy", "is_named"),
    [
        ({"timeout": 5, "package_install": {"timeout": 30}}, True),
        ({"timeout": 30, "package_install": {}}, False),
    ],
)
async def test_the_ceiling_names_the_limit_that_is_over_it(app, local, policy, is_named):
    manager = app.start(local.profile(policy, **ECHO), broker=queue(worker_timeout_ceiling=10))

    with pytest.raises(SandboxPolicyError, match=r"30\.0s exceeds") as error:
        await manager.install_packages(["a"])

    assert ("package_install.timeout" in str(error.value)) == is_named


@pytest.mark.parametrize(
    ("kind", "policy", "block", "longest"),
    [
        ("kubernetes", {}, {}, 250),
        ("kubernetes", {"timeout": 5, "package_install": {"timeout": 60}}, {"create_timeout": 30}, 100),
        ("kubernetes", {"timeout": 60, "package_install": {"timeout": 5}}, {"create_timeout": 30}, 100),
        ("local_subprocess", {"timeout": 90}, {}, 100),
    ],
)
def test_start_up_warns_of_any_call_that_could_be_redelivered(app, logs, kind, policy, block, longest):
    counts = []
    for ack_wait in (longest, longest - 1):
        app.load({"type": kind, "policy": policy, kind: block}, broker=queue(ack_wait))
        tools.get_sandbox_tools()
        counts.append(sum("could run twice" in warning for warning in logs("ak.sandbox")))

    assert counts == [0, 1]


def test_check_gives_the_redelivery_warning(app):
    app.load({"type": "kubernetes", "kubernetes": {}}, broker=queue(200))

    done = subprocess.run(
        [Path(sys.executable).with_name("ak-sandbox"), "check", "--json"], capture_output=True
    )

    assert "could run twice" in str(json.loads(done.stdout)["profiles"]["default"]["warnings"])
