"""What is particular to SSM."""

import os

import pytest
from agentkernel.sandbox import SandboxPolicy, SandboxPrincipal
from agentkernel.sandbox.errors import SandboxError, SandboxGoneError, SandboxPolicyError, SandboxTimeoutError
from agentkernel.sandbox.factory import SandboxProviderFactory
from pydantic import ValidationError


def as_user(**credentials):
    return {
        "principal": SandboxPrincipal(mode="user", subject="ann b", credentials=credentials),
        "policy": SandboxPolicy(),
    }


async def test_a_user_acts_in_their_role_and_as_their_account(app, ec2_ssm, tmp_path, monkeypatch):
    app.load(ec2_ssm.profile())
    provider, service = SandboxProviderFactory.get(), ec2_ssm.service
    # This machine's sudo is not the instance's.
    (tmp_path / "sudo").write_text('#!/bin/sh\nprintf "[%s]" "$@"')
    (tmp_path / "sudo").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    user = await provider.create(**as_user(role_arn="arn:aws:iam::123456789012:role/ann", run_as="ann"))
    result = await user.execute_command("id -u")
    await provider.create(principal=SandboxPrincipal(subject="agent"), policy=SandboxPolicy())

    assert service.signers == ["ASSUMED"] * (2 + len(service.sent("GetCommandInvocation"))) + ["WORKER"]
    assert b"RoleSessionName=ak-sandbox-ann_b" in service.requests[0][1]
    (sent,) = service.sent("SendCommand")
    assert (result.stdout, sent["Parameters"]["executionTimeout"]) == (
        "[-n][-u][ann][sh][-c][id -u]",
        ["120"],
    )
    with pytest.raises(SandboxPolicyError, match="role_arn"):
        await provider.create(**as_user())


async def test_output_that_ssm_cut_gets_a_notice(app, ec2_ssm):
    manager = app.start(ec2_ssm.profile())

    assert "SSM keeps only" in (await manager.execute(code="print('x' * 30000)")).notice
    assert (await manager.execute(code="print('x' * 100)")).notice is None


async def test_a_command_cannot_pull_in_a_stored_parameter(app, ec2_ssm):
    result = await app.start(ec2_ssm.profile()).execute(command="echo '{{ssm:secret}}' \"{{{it's}}}\"")

    assert result.stdout == "{{ssm:secret}} {{{it's}}}\n"


async def test_only_an_instance_that_is_not_listed_is_gone(app, ec2_ssm):
    manager = app.start(ec2_ssm.profile())
    ec2_ssm.service.faults["SendCommand"] = 400
    with pytest.raises(SandboxError, match="InvalidInstanceId") as refusal:
        await manager.execute(command="true")
    assert not isinstance(refusal.value, SandboxGoneError)

    ec2_ssm.service.sandboxes.clear()

    with pytest.raises(SandboxGoneError):
        await manager.execute(command="true")


@pytest.mark.parametrize("fault", [408, "drop"])
async def test_a_command_whose_id_never_came_may_be_running_and_is_not_sent_again(app, ec2_ssm, fault):
    ec2_ssm.service.faults["SendCommand"] = fault

    with pytest.raises(SandboxError, match="may still be running") as failure:
        await app.start(ec2_ssm.profile()).execute(command="true")

    assert (
        isinstance(failure.value, SandboxTimeoutError)
        == (failure.value.__cause__ is not None)
        == (fault == 408)
    )
    assert len(ec2_ssm.service.sent("SendCommand")) == 1


@pytest.mark.parametrize("action", ["DescribeInstanceInformation", "SendCommand", "GetCommandInvocation"])
async def test_a_throttled_request_is_made_again_and_the_command_runs_once(app, ec2_ssm, action):
    ec2_ssm.service.throttled += [action] * 2

    result = await app.start(ec2_ssm.profile()).execute(command="echo ran >> file; cat file")

    assert (result.stdout, ec2_ssm.service.throttled) == ("ran\n", [])


async def test_a_throttled_cancel_is_made_again(app, ec2_ssm, sleeper):
    ec2_ssm.service.throttled.append("CancelCommand")

    with pytest.raises(SandboxTimeoutError, match="it was killed"):
        await app.start(ec2_ssm.profile({"timeout": 1})).execute(command=sleeper)

    assert len(ec2_ssm.service.sent("CancelCommand")) == 2


@pytest.mark.parametrize(
    ("work", "code", "stderr"),
    [
        ({"command": "echo oops >&2; exit 194"}, 194, "oops\n"),
        ({"command": "set -e; exec sh -c 'exit 450'"}, 194, ""),
        ({"command": "trap 'exit 194' EXIT # {{a}}"}, 194, ""),
        ({"command": "#!/bin/bash\n[[ a ]] && exit 194"}, 194, ""),
        ({"code": "raise SystemExit(194)"}, 194, ""),
        ({"command": "printf %09000d 0 >&2; exit 194"}, 194, "0" * 8000),
        ({"command": "exit 195"}, 195, ""),
    ],
    ids=["exit", "exec", "trap", "shebang", "code", "long stderr", "195"],
)
async def test_the_exit_code_that_reboots_an_instance_never_reaches_ssm(app, ec2_ssm, work, code, stderr):
    service = ec2_ssm.service  # Never live, where a failure would reboot the instance.

    result = await app.start(ec2_ssm.profile()).execute(**work)

    (invocation,) = service.invocations.values()
    assert invocation["ResponseCode"] != 194
    assert (result.exit_code, result.stderr) == (code, stderr)


def test_installers_cannot_be_declared(app, ec2_ssm):
    with pytest.raises(ValidationError, match="cannot enforce package_installers"):
        app.load(ec2_ssm.profile(package_installers={"python": ["pip", "install"]}))
