"""Installs beside a stateful interpreter, and an install that is polled."""

import asyncio
import json

import pytest
from agentkernel.core.config import AKConfig
from agentkernel.sandbox import tools


@pytest.mark.parametrize("block", [{}, {"hardened": True}, {"hardened": True, "image": "ak-lab/venv"}])
async def test_a_new_package_can_be_imported_and_a_replaced_one_is_told(gateway, docker, upstream, block):
    for version in ("1.0", "2.0"):
        upstream.add_wheel("lab-lib", version)
    upstream.add_wheel("lab-linked", "1.0", files={"lab.pth": "lab_more\n", "lab_more/lab_deep.py": ""})
    manager = gateway(backend=docker, stateful=True, **block)
    assert "ModuleNotFoundError" in (await manager.execute(code="x = 1; import lab_lib")).stderr

    await manager.install_packages(["lab-lib==1.0", "lab-linked"])
    first = await manager.execute(code="import lab_lib, lab_deep; x, lab_lib.VERSION")
    await manager.install_packages(["lab-lib==2.0"])
    second, third = [await manager.execute(code="lab_lib.VERSION") for _ in range(2)]

    assert (first.stdout, first.stderr, first.notice) == ("(1, '1.0')\n", "", None)
    assert (second.stdout, second.stderr, third.notice) == (
        "'1.0'\n",
        "",
        None,
    ) and "replaced lab_lib" in second.notice


async def test_a_poll_shows_how_far_an_install_has_got(gateway, upstream):
    upstream.add_wheel(
        "lab-lib", "1.0", files={f"lab_many/m{number}.py": "x = 1\n" * 3000 for number in range(60)}
    )
    gateway(sandbox={"flavor": "thread"})
    AKConfig.get().sandbox.broker.wait_timeout = 0.01
    task, seen = json.loads(await tools.install_packages(["lab-lib"])), []

    while (said := json.loads(await tools.check_sandbox_task(task["task_id"])))["status"] == "pending":
        seen.append(said.get("progress", ""))
        await asyncio.sleep(0.02)

    assert any(line.endswith("files fetched: 1, the latest of lab-lib 1.0") for line in seen)
    assert said["status"] == "succeeded" and "progress" not in said
