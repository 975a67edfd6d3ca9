"""Who may use a profile, how many sandboxes a conversation may have, and who the log says it was."""

import asyncio
import json

import pytest
from agentkernel.core.runtime import ACTING_USER_CACHE_KEY
from agentkernel.sandbox import tools
from pydantic import ValidationError

from ak_sandbox import Approval, BrokerWorkerCore, SandboxPermissionDeniedError
from lab.agent import ScriptedAgent
from lab.app import unchecked_request
from test_cli import run_cli

RESOLVER = {"principal_resolver": "lab.plugins.SignedIn"}
ACCESS = {"agents": ["analyst"], "groups": ["data"], "users": ["ada"]}


def sign_in(app, login):
    conversation = app.new_user()
    conversation.get_non_volatile_cache().set("login", login)
    return conversation


@pytest.fixture
def start(app, local, audit_log):
    def start(scope="per_session", policy=None, **keys):
        profiles = {"default": local.profile(), "admin": local.profile(policy, scope=scope) | keys}
        return app.start(profiles=profiles, **RESOLVER, **audit_log.keys)

    return start


@pytest.mark.parametrize(
    ("login", "is_admitted"), [("ada", True), ("bo sales data", True), ("data ada", False)]
)
async def test_a_user_or_a_group_of_the_principal_admits(app, start, workdir, login, is_admitted):
    start(access=ACCESS)
    sign_in(app, login)

    reply = json.loads(await tools.run_command("echo in", profile="admin"))

    assert (reply.get("stdout") == "in\n") == is_admitted == any(workdir.iterdir())
    assert is_admitted or "not permitted by the profile's access" in reply["error"]


@pytest.mark.parametrize(
    ("access", "is_admitted"), [({"agents": "scripted"}, True), ({"users": "scripted"}, False), ({}, False)]
)
async def test_an_agent_is_admitted_by_its_name_and_is_no_user(app, local, access, is_admitted):
    app.start(local.profile() | {"access": access})

    replies = await ScriptedAgent().run(("new_sandbox_session", {}), ("run_command", {"command": "true"}))

    assert ["error" not in reply for reply in replies] == [is_admitted] * 2


async def test_the_user_that_a_request_names_is_recorded_and_admits_nobody(app, start, audit_log, desk):
    manager = start(access=ACCESS, policy={"package_install": {"approver": "lab.plugins.Desk"}})
    sign_in(app, "bo").get_volatile_cache().set(ACTING_USER_CACHE_KEY, "ada")

    with pytest.raises(SandboxPermissionDeniedError, match="access"):
        await manager.install_packages(["lab-app"], profile="admin")
    await manager.execute(command="true")

    assert audit_log.outline() == [
        "install_packages denied",
        "sandbox_created succeeded",
        "execute_command succeeded",
    ]
    assert {(event["subject"], event["acting_user"]) for event in audit_log.events()} == {("bo", "ada")}
    assert desk.asked == []


async def test_a_sessions_id_is_no_way_in(app, start):
    manager = start("per_runtime", access=ACCESS)
    owner = sign_in(app, "ada")
    await manager.upload("file", b"kept", profile="admin")
    sign_in(app, "bo")
    shared = {"sandbox_session_id": "default:admin"}

    replies = [await tools.read_sandbox_file("file", **shared), await tools.destroy_sandbox_session(**shared)]

    assert all("profile's access" in json.loads(reply)["error"] for reply in replies)
    app.switch_to(owner)
    assert await manager.download("file", **shared) == b"kept"
    await manager.destroy_session(**shared)


async def test_nor_can_a_later_user_of_the_conversation_destroy_its_sandbox(app, start):
    manager = start(access=ACCESS)
    conversation = sign_in(app, "ada")
    await manager.execute(command="true", profile="admin")

    conversation.get_non_volatile_cache().set("login", "bo")

    assert (
        "profile's access" in await tools.destroy_sandbox_session("default:admin") and manager.list_sessions()
    )


async def test_a_worker_holds_both_keys_against_an_agent_that_checked_nothing(app, local, workdir):
    app.load(local.profile() | {"access": {"users": ["someone"]}, "max_sandboxes": 2})
    worker = BrokerWorkerCore()

    def request(session, operation="execute_command", subject="someone"):
        built = unchecked_request(operation, {"command": "true"})
        built.sandbox_session.sandbox_session_id, built.principal.subject = session, subject
        return built

    with pytest.raises(SandboxPermissionDeniedError, match="access"):
        await worker.run(request("a", subject="other"))
    outcomes = await asyncio.gather(*(worker.run(request(name)) for name in "abc"), return_exceptions=True)

    assert "max_sandboxes" in str(outcomes[2]) and len(list(workdir.iterdir())) == 2
    await worker.run(request("a", "destroy"))
    await worker.run(request("c"))


async def test_a_conversation_has_at_most_max_sandboxes_of_a_profile(app, start):
    manager = start(max_sandboxes=2)
    first, _ = (manager.new_session("admin") for _ in range(2))

    refused = [
        await tools.new_sandbox_session(profile="admin"),
        await tools.run_command("true", profile="admin"),
    ]

    assert all("has 2 already (max_sandboxes)" in json.loads(reply)["error"] for reply in refused)
    await manager.execute(command="true", sandbox_session_id=first.sandbox_session_id)
    await manager.execute(command="true")
    await manager.destroy_session(first.sandbox_session_id)
    await manager.execute(command="true", profile="admin")
    app.new_user()
    await manager.execute(command="true", profile="admin")


@pytest.mark.parametrize("approved", [True, False])
async def test_the_log_has_who_answered_for_the_approver_and_why(app, local, desk, audit_log, approved):
    async def decide(_):
        return Approval(approved, by="ada", reason="ticket 7")

    desk.decide = decide
    profile = local.profile(
        {"package_install": {"approver": "lab.plugins.Desk"}}, package_installers={"python": ["true"]}
    )
    app.start(profile, **audit_log.keys)

    reply = await tools.install_packages(["lab-app"])

    (event,) = audit_log.events("install_packages")
    assert event["approval"] == {"by": "ada", "reason": "ticket 7"} and "ticket 7" not in reply
    assert event["outcome"] == ("succeeded" if approved else "denied")


async def test_check_names_a_looser_profile_that_is_open_to_everyone(app):
    def docker(policy, **block):
        return {"type": "docker", "policy": policy, "docker": block}

    sealed, open_to_all = {"network_egress": "deny"}, docker({"package_install": {}}, env={"KEY": "s3cret"})
    profiles = {
        "default": docker(sealed),
        "same": docker(sealed),
        "admin": open_to_all,
        "held": open_to_all | {"access": ACCESS},
    }
    app.load(profiles=profiles)

    reports = run_cli(app, "check")[1]["profiles"]

    looser = {name: [line for line in report["open"] if "looser" in line] for name, report in reports.items()}
    assert [name for name in looser if looser[name]] == [
        "admin"
    ] and "(the network, installs, env)" in looser["admin"][0]
    assert "access: only agents [analyst], or groups [data], or users [ada]" in reports["held"]["enforced"]
    assert any("principal_resolver" in line for line in reports["held"]["warnings"])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"access": None}, "has no value"),
        ({"acess": ACCESS}, "did you mean 'access'"),
        ({"access": {"user": ["ada"]}}, "did you mean 'users'"),
        ({"access": {"users": ["*"]}}, "whole names"),
        ({"max_sandboxes": 0}, "max_sandboxes must be greater than 0"),
    ],
)
async def test_a_mistake_in_either_key_does_not_load(app, local, keys, message):
    with pytest.raises(ValidationError, match=message):
        app.load(local.profile() | keys, enabled=True)
