"""What is particular to SSM."""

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


async def test_a_user_acts_in_their_role_and_as_their_account(app, ec2_ssm):
    app.load(ec2_ssm.profile())
    provider, service = SandboxProviderFactory.get(), ec2_ssm.service
    service.faults["SendCommand"] = 500  # This machine's sudo is not the instance's.

    user = await provider.create(**as_user(role_arn="arn:aws:iam::123456789012:role/ann", run_as="ann"))
    with pytest.raises(SandboxError):
        await user.execute_command("id -u")
    await provider.create(principal=SandboxPrincipal(subject="agent"), policy=SandboxPolicy())

    assert service.signers == ["ASSUMED", "ASSUMED", "WORKER"]
    assert b"RoleSessionName=ak-sandbox-ann_b" in service.requests[0][1]
    (sent,) = service.sent("SendCommand")
    assert sent["Parameters"] == {"commands": ["sudo -n -u ann sh -c 'id -u'"], "executionTimeout": ["120"]}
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


def test_installers_cannot_be_declared(app, ec2_ssm):
    with pytest.raises(ValidationError, match="cannot enforce package_installers"):
        app.load(ec2_ssm.profile(package_installers={"python": ["pip", "install"]}))
