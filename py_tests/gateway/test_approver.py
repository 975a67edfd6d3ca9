"""The operator's approver: when it is asked, what its answer means, and what is served after a yes."""

import asyncio
import contextlib
import logging

import pytest
from agentkernel.sandbox import ExecutionManager, SandboxPrincipal
from agentkernel.sandbox.broker.worker import BrokerWorkerCore
from agentkernel.sandbox.errors import SandboxCapabilityError, SandboxConfigError, SandboxError
from test_advisories import BOTH, UV
from test_installs import blocked, receipt

from ak_sandbox import SandboxPermissionDeniedError
from ak_sandbox.deployment import profiles
from ak_sandbox.host import stock
from lab import packages
from lab.app import unchecked_request
from lab.projects import put

DESK = {"approver": "lab.plugins.Desk"}


def questions(desk):
    return [(request.ecosystem, request.packages) for request in desk.asked]


@pytest.mark.parametrize("flavor", ["embedded", "thread"])
async def test_it_is_asked_once_with_who_is_asking(app, gateway, upstream, desk, flavor):
    upstream.add_wheel("lab-app", "1.0", ["lab-lib"])
    upstream.add_wheel("lab-lib", "1.0")
    manager = gateway(DESK, sandbox={"flavor": flavor}, **UV)

    async def meddle(request):
        request.packages.append("lab-other")
        return True

    desk.decide = meddle
    result = await manager.install_packages(["lab-app>=1"], ecosystem="pip")
    await manager.execute(code="import lab_app")

    assert receipt(result) == ["lab-app 1.0", "lab-lib 1.0"]
    (request,) = desk.asked
    assert (request.packages[0], request.ecosystem, request.profile) == ("lab-app>=1", "python", "default")
    assert (request.agent, request.ak_session_id) == ("agent", app.conversations[0].id)
    assert request.principal.subject == "agent"


async def says_no(request):
    return False


async def crashes(request):
    raise KeyError("secret")


async def exits(request):
    raise SystemExit


async def is_cancelled(request):
    raise asyncio.CancelledError


async def says_a_word(request):
    return "no"


async def returns_nothing(request):
    pass


async def says_yes_too_late(request):
    with contextlib.suppress(asyncio.CancelledError):
        await asyncio.sleep(999)
    await asyncio.sleep(0.05)
    return True


@pytest.mark.parametrize(
    ("decide", "reason"),
    [
        (says_no, "said no"),
        *((decide, "failed") for decide in (crashes, exits, is_cancelled, says_a_word, returns_nothing)),
        (says_yes_too_late, "did not answer within approver_timeout"),
    ],
)
async def test_anything_but_yes_is_an_audited_denial_that_makes_nothing(
    gateway, upstream, desk, workdir, logs, audit_log, decide, reason
):
    desk.decide = decide
    manager = gateway(DESK | {"approver_timeout": 0.2}, sandbox=audit_log.keys)

    with pytest.raises(SandboxPermissionDeniedError, match=f"not permitted.*approver {reason}"):
        await manager.install_packages(["lab-app"])

    (warning,) = logs("ak.sandbox.broker")
    assert warning.startswith("Sandbox permission denied: operation=install_packages") and reason in warning
    (event,) = audit_log.events()
    assert (event["outcome"], event["packages"]) == ("denied", ["lab-app"]) and reason in event["reason"]
    assert (manager.list_sessions(), list(workdir.iterdir()), upstream.requests) == ([], [], [])
    assert "secret" not in str(logs("ak.sandbox", logging.ERROR))


async def test_it_is_not_asked_about_what_another_check_refuses(app, local, desk):
    install = DESK | {"ecosystems": ["python", "node"], "deny": {"python": ["lab-bad"]}}
    block = {"package_installers": {"python": ["true"]}, "package_rules": {"python": "lab.plugins.OnlyLab"}}
    manager = app.start(local.profile({"package_install": install, "strict": False}, **block))

    for spec, ecosystem, error in [
        ("lab-bad", "python", SandboxPermissionDeniedError),
        ("--pre", "python", ValueError),
        ("other", "python", ValueError),
        ("lab-app", "node", SandboxCapabilityError),
    ]:
        with pytest.raises(error):
            await manager.install_packages([spec], ecosystem=ecosystem)

    with pytest.raises(SandboxError, match="other"):
        await manager.install_packages(["lab-app"], sandbox_session_id="other")
    assert desk.asked == []


async def test_a_slow_answer_holds_up_nobody_and_takes_none_of_the_installs_time(app, local, desk):
    install = DESK | {"timeout": 1}
    profile = local.profile({"package_install": install}, package_installers={"python": ["true"]})
    manager, answer = app.start(profile | {"scope": "per_runtime"}), asyncio.Event()
    desk.decide = lambda _: answer.wait()
    waiting = asyncio.create_task(manager.install_packages(["lab-app"]))
    await asyncio.sleep(1.1)

    app.new_user()
    assert (await manager.execute(command="echo served")).stdout == "served\n" and not waiting.done()
    answer.set()
    assert (await waiting).exit_code == 0


async def test_only_what_was_approved_and_its_dependencies_are_served(gateway, upstream, desk):
    for name, needs in [("lab-app", ["lab-lib"]), ("lab-lib", []), ("lab-planted", []), ("lab-next", [])]:
        upstream.add_both(name, "1.0.0", needs)
    manager = gateway(DESK)
    assert len(receipt(await manager.install_packages(["lab-app"], ecosystem="node"))) == 2
    assert receipt(await manager.install_packages(["lab-next"], ecosystem="node")) == ["lab-next 1.0.0"]

    await put(manager, {"package.json": {"dependencies": {"lab-app": "*", "lab-planted": "*"}}})
    notice = blocked(await manager.install_packages(["lab-next"], ecosystem="node"))

    assert "lab-planted: not served, since package_install.approver has not approved it" in notice
    assert not any("planted" in path for path, _ in upstream.requests)


@BOTH
async def test_for_a_project_it_is_shown_the_direct_dependencies(gateway, upstream, desk, ecosystem):
    upstream.add_both("lab-app", "1.0.0", ["lab-lib"])
    upstream.add_both("lab-lib", "1.0.0")
    files, spec = {
        "python": ({"requirements.txt": "lab-app >= 1  # ours"}, "lab-app>=1"),
        "node": ({"package.json": {"dependencies": {"lab-app": "^1"}}}, "lab-app@^1"),
    }[ecosystem]
    manager = gateway(DESK, sandbox={"flavor": "thread"}, **UV)
    await put(manager, files)

    desk.decide, yes = says_no, desk.decide
    with pytest.raises(SandboxPermissionDeniedError, match="said no"):
        await manager.install_project(wait=0)
    assert upstream.requests == []
    desk.decide = yes

    assert receipt(await manager.install_project()) == ["lab-app 1.0.0", "lab-lib 1.0.0"]
    assert questions(desk) == [(ecosystem, [spec])] * 2


async def test_a_manifest_that_changes_meanwhile_is_asked_about_again(gateway, upstream, desk):
    manager = gateway(DESK, **UV)
    await put(manager, {"requirements.txt": "lab-0"})

    async def edit(request):
        await put(manager, {"requirements.txt": f"lab-{len(desk.asked)}"})
        return True

    desk.decide = edit
    with pytest.raises(SandboxError, match="kept changing"):
        await manager.install_project()

    assert [request.packages for request in desk.asked] == [["lab-0"], ["lab-1"], ["lab-2"]]
    assert upstream.requests == []


async def test_of_a_lock_with_no_manifest_it_is_shown_every_release(gateway, upstream, desk):
    hashes = {name: upstream.add_wheel(name, "1.0").removeprefix("sha256:") for name in ("lab-a", "lab-b")}
    entries = [
        f'[[packages]]\nname = "{name}"\nversion = "1.0"\n'
        f'wheels = [{{name = "{packages.wheel(name, "1.0")[0]}", url = "https://mirror.example.com/{packages.wheel(name, "1.0")[0]}", hashes = {{sha256 = "{digest}"}}}}]\n'
        for name, digest in hashes.items()
    ]
    manager = gateway(DESK, **UV)
    await put(manager, {"pylock.toml": 'lock-version = "1.0"\ncreated-by = "lab"\n' + "".join(entries)})

    assert receipt(await manager.install_project("pylock.toml")) == ["lab-a 1.0", "lab-b 1.0"]
    assert questions(desk) == [("python", ["lab-a==1.0", "lab-b==1.0"])]


async def test_a_worker_and_a_handle_ask_when_their_caller_has_not(app, gateway, desk):
    gateway(DESK)
    desk.decide = says_no
    provider, policy = (
        profiles.provider("default"),
        stock.policy_of(ExecutionManager.get()._config.profiles["default"]),
    )
    payload = {"packages": ["lab-app"], "approved": ["python", ["lab-other"]]}
    with pytest.raises(SandboxPermissionDeniedError, match="said no"):
        await BrokerWorkerCore().run(unchecked_request("install_packages", payload, package_install=DESK))

    handle = await provider.create(principal=SandboxPrincipal(subject="direct"), policy=policy)
    await handle.upload_file("requirements.txt", b"lab-lib")
    for install in (lambda: handle.install_packages(["lab-app"]), handle.install_project):
        with pytest.raises(SandboxPermissionDeniedError, match="said no"):
            await install()
    await provider.destroy(handle.id)

    asked = [(request.principal.subject, *request.packages) for request in desk.asked]
    assert asked == [("someone", "lab-app"), ("direct", "lab-app"), ("direct", "lab-lib")]


async def test_it_guards_another_partys_provider(app, desk):
    manager = app.start({"type": "lab.plugins.KeywordProvider", "policy": {"package_install": DESK}})
    assert (await manager.install_packages(["lab-app"])).exit_code == 0

    desk.decide = says_no
    with pytest.raises(SandboxPermissionDeniedError):
        await manager.install_packages(["lab-app"])
    assert len(desk.asked) == 2


@pytest.mark.parametrize(
    ("path", "reason"),
    [
        ("lab.absent.Desk", "could not be loaded"),
        ("lab.plugins.OnlyLab", "not a subclass"),
        ("lab.plugins.BlockingDesk", "async"),
    ],
)
def test_one_that_does_not_load_stops_the_start_up(app, local, path, reason):
    with pytest.raises(SandboxConfigError, match=f"profile 'default': approver .*{reason}"):
        app.start(local.profile({"package_install": {"approver": path}}))


async def test_a_projects_build_tools_are_shown_and_then_served(gateway, upstream, desk, audit_log):
    for name in ("lab-tool", "lab-lib"):
        upstream.add_wheel(name, "1.0")
    manager = gateway(DESK, sandbox=audit_log.keys, **UV)
    await put(manager, packages.project_with_backend("mine", "1.0", tools=["lab-tool"], requires=["lab-lib"]))

    assert receipt(await manager.install_project()) == ["lab-lib 1.0"]
    assert questions(desk) == [("python", ["lab-tool"]), ("python", ["lab-lib", "lab-tool"])]
    assert audit_log.events("install_project")[-1]["packages"] == ["lab-tool", "lab-lib"]


async def test_npm_may_move_an_earlier_installs_dependency_aside_or_override_one(
    app, gateway, upstream, desk
):
    upstream.add_npm("lab-app", "1.0.0", dependencies={"lab-lib": "^1"})
    for version in ("1.0.0", "2.0.0"):
        upstream.add_npm("lab-lib", version)
    manager = gateway(DESK)
    await manager.install_packages(["lab-app"], ecosystem="node")
    assert "lab-lib 2.0.0" in receipt(await manager.install_packages(["lab-lib@2"], ecosystem="node"))

    app.new_user()
    await put(
        manager, {"package.json": {"dependencies": {"lab-app": "*"}, "overrides": {"lab-lib": "2.0.0"}}}
    )
    assert receipt(await manager.install_project()) == ["lab-app 1.0.0", "lab-lib 2.0.0"]
