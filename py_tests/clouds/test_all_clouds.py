"""What E2B, Daytona and SSM must all do, through their real SDKs."""

import asyncio
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from agentkernel.sandbox.errors import SandboxError, SandboxGoneError, SandboxTimeoutError
from agentkernel.sandbox.factory import SandboxProviderFactory

import test_contract
from lab.backends import running
from lab.clouds.base import KEY

LOOKUPS = {"e2b": "/connect", "daytona": "GET /sandbox/", "ec2_ssm": "DescribeInstanceInformation"}
RUNS = {"e2b": "Process/Start", "daytona": "process/execute", "ec2_ssm": "SendCommand"}


class TestContract(test_contract.TestOurProviders):
    pass


async def test_code_and_commands_run_and_failures_are_results(app, cloud):
    manager = app.start(cloud.profile())

    printed, crashed = [
        await manager.execute(code=code) for code in ("print('€ \\'{{a}}\\'')", "def f(): 1 / 0\nf()")
    ]
    failed = await manager.execute(command="echo oops >&2; exit 3")

    assert (printed.stdout, printed.exit_code) == ("€ '{{a}}'\n", 0)
    assert crashed.exit_code == 1 and "Traceback" in crashed.stderr and "ZeroDivisionError" in crashed.stderr
    assert (failed.stderr, failed.exit_code) == ("oops\n", 3)


async def test_a_command_is_stopped_at_its_limit_and_when_cancelled(app, cloud, sleeper):
    manager = app.start(cloud.profile({"timeout": 3}))
    with pytest.raises(SandboxTimeoutError, match="it was killed"):
        await manager.execute(command=f"{sleeper} & {sleeper}")
    assert await running(manager, sleeper) == 0

    with pytest.raises(TimeoutError):
        await asyncio.wait_for(manager.execute(command=f"{sleeper} & {sleeper}"), 1.5)

    assert await running(manager, sleeper) == 0


@pytest.mark.parametrize("fault", [401, 408, 429, 500, "drop"])
@pytest.mark.parametrize("requests", [LOOKUPS, RUNS], ids=["lookup", "run"])
async def test_a_failing_service_never_replaces_a_sandbox_or_shows_the_key(
    app, cloud, caplog, fault, requests
):
    manager = app.start(cloud.profile())
    await manager.execute(command="echo kept > file")
    cloud.service.faults[requests[cloud.type]] = fault

    with pytest.raises(SandboxError) as failure:
        await manager.execute(command="true")
    cloud.service.faults.clear()

    assert not isinstance(failure.value, SandboxGoneError)
    assert KEY not in str(failure.value) + caplog.text
    assert (await manager.execute(command="cat file")).stdout == "kept\n"
    assert len(cloud.service.sandboxes) == 1


async def test_a_slow_service_takes_none_of_the_applications_threads(app, cloud):
    manager = app.start(cloud.profile())
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
    cloud.service.faults[RUNS[cloud.type]] = "hang"

    async def user():
        app.new_user()
        return (await manager.execute(command="true")).exit_code

    calls = asyncio.gather(*(user() for _ in range(8)))
    while sum(RUNS[cloud.type] in name for name, _ in cloud.service.requests) < 8:
        await asyncio.to_thread(time.sleep, 0.05)
    cloud.service.faults.clear()

    assert await calls == [0] * 8


def test_a_missing_sdk_names_the_extra(app, cloud, monkeypatch):
    adapter, sdk, extra = {
        "e2b": ("e2b",) * 3,
        "daytona": ("daytona",) * 3,
        "ec2_ssm": ("ssm", "boto3", "aws"),
    }[cloud.type]
    monkeypatch.delitem(sys.modules, f"ak_sandbox.providers.adapters.{adapter}", raising=False)
    monkeypatch.setitem(sys.modules, sdk, None)
    app.load(cloud.profile())

    with pytest.raises(ImportError, match=rf"ak-sandbox\[{extra}\]"):
        SandboxProviderFactory.get()
