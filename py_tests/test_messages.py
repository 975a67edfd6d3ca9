"""The words that agents read. After a deliberate change, run pytest with --snapshot-update."""

import asyncio
import json
import re
import shutil

import pytest
from agentkernel.sandbox import tools
from agentkernel.sandbox.broker.worker import BrokerWorkerCore
from agentkernel.sandbox.errors import SandboxConfigError, SandboxTimeoutError

from ak_sandbox import SandboxPermissionDeniedError

ECHO = {"package_installers": {"python": ["echo"], "node": ["echo"]}}
BOTH = {"package_install": {"ecosystems": ["python", "node"]}}
LISTS = {"allow": {"python": ["lab-*"], "node": ["@lab/*"]}, "deny": {"python": ["lab-bad", "lab-old==1.0"]}}
BAD_SPECS = {
    "baseline": {
        "not a list": "a",
        "no specs": [],
        "too many": ["a"] * 257,
        "not a string": ["a", 1],
        "empty": [""],
        "too long": ["a" * 513],
        "option": ["--pre"],
        "whitespace": ["a b"],
        "url": ["https://mirror.example.com/a"],
        "path": ["./a"],
    },
    "python": {spec: [spec] for spec in ("a.whl", "a@1", "a/b", "a;os_name=='x'", "a,b", "a[b", "a=1")},
    "node": {spec: [spec] for spec in ("a.tgz", "user/repo", "a@npm:b", "a==1", "_a", "a@>=1<2")},
}


@pytest.fixture
def reply(tmp_path):
    """Awaits a tool, and gives its reply with ids and paths made the same in every run."""

    async def reply(call):
        text = re.sub(rf"{re.escape(str(tmp_path))}[\w/.-]*", "<path>", await call)
        return json.loads(re.sub(r"\b[0-9a-f]{32}\b", "<id>", text))

    return reply


@pytest.fixture
def errors(reply):
    async def errors(calls):
        return {name: (await reply(call))["error"] for name, call in calls.items()}

    return errors


@pytest.mark.parametrize("installs", [False, True], ids=["no installs", "installs"])
def test_guidance(app, local, snapshot, installs):
    profiles = {
        "default": local.profile(BOTH if installs else {}, **ECHO),
        "commands": {"type": "docker", "policy": {"languages": []}, "docker": {}},
        "foreign": {"type": "lab.plugins.OldProvider"},
    }
    app.load(profiles=profiles)

    # The versions are this machine's.
    assert re.sub(r"Python 3[^;]*", "<versions>", tools.get_sandbox_tools()[0].description) == snapshot


def test_the_install_tools_description(snapshot):
    assert [line.strip() for line in tools.install_packages.__doc__.strip().splitlines()] == snapshot


async def test_denials(app, local, errors, snapshot):
    profiles = {
        "default": local.profile(
            {"languages": ["python"], "package_install": BOTH["package_install"] | LISTS, "strict": False},
            **ECHO,
        ),
        "commands": local.profile({"languages": []}),
    }
    app.start(profiles=profiles)
    calls = {
        "language": tools.run_code("true", "bash"),
        "no language": tools.run_code("1", profile="commands"),
        "unprintable language": tools.run_code("1", "a\nb" + "c" * 200),
        "no installs": tools.install_packages(["a"], profile="commands"),
        "ecosystem": tools.install_packages(["a"], "apt"),
        "allow": tools.install_packages(["lab-a", "other>=1"]),
        "allow, node": tools.install_packages(["@other/a@1"], "node"),
        "deny": tools.install_packages(["Lab_Bad"]),
        "deny, version": tools.install_packages(["lab-old==1.0"]),
        "deny, not pinned": tools.install_packages(["lab-old"]),
    }

    assert await errors(calls) == snapshot


@pytest.mark.parametrize("rule", BAD_SPECS)
async def test_spec_rejections(app, local, errors, snapshot, rule):
    app.start(local.profile(BOTH, **ECHO))
    ecosystem = "node" if rule == "node" else "python"

    calls = {name: tools.install_packages(specs, ecosystem) for name, specs in BAD_SPECS[rule].items()}

    assert await errors(calls) == snapshot


async def test_operators_rules(app, local, errors, snapshot):
    profiles = {
        rule: local.profile(BOTH, **ECHO, package_rules={"python": f"lab.plugins.{rule}"})
        for rule in ("OnlyLab", "Crashing", "Exiting", "ReturningFalse")
    }
    app.start(profiles=profiles, default_profile="OnlyLab")

    assert await errors({rule: tools.install_packages(["a"], profile=rule) for rule in profiles}) == snapshot


async def test_capability_errors(app, local, errors, snapshot):
    profiles = {
        "default": local.profile(BOTH),
        "old": {"type": "lab.plugins.OldProviderClaimingNode", "policy": BOTH},
        "sealed": local.profile({"network_egress": "deny"}),
        "user": local.profile() | {"identity": {"mode": "user"}},
    }
    app.start(profiles=profiles)
    calls = {
        "language": tools.run_code("1", "ruby"),
        "ecosystem": tools.install_packages(["a"]),
        "old override": tools.install_packages(["a"], "node", profile="old"),
        "policy": tools.run_command("true", profile="sealed"),
        "identity": tools.run_command("true", profile="user"),
    }

    assert await errors(calls) == snapshot


async def test_bad_requests(app, local, errors, snapshot):
    app.start(local.profile(BOTH, **ECHO))
    calls = {
        "profile": tools.install_packages(["a"], profile="nowhere"),
        "session": tools.install_packages(["a"], sandbox_session_id="invented"),
        "NUL in code": tools.run_code("\0"),
        "NUL in a command": tools.run_command("\0"),
        "long code": tools.run_code("#" * (2**24 + 1)),
    }

    assert await errors(calls) == snapshot


async def test_timeouts(app, local, errors, snapshot, monkeypatch):
    # The first reply quotes what was printed, so its limit leaves time for a shell to start.
    profiles = {
        "default": local.profile({"timeout": 1}),
        "brief": local.profile(
            {"timeout": 0.1, "package_install": {"timeout": 0.2}},
            package_installers={"python": ["sh", "-c", "sleep 99"]},
        ),
        "foreign": {"type": "lab.plugins.OldProvider", "policy": {"timeout": 0.1}},
    }
    app.start(profiles=profiles)
    calls = {
        "command": tools.run_command("echo out; echo err >&2; sleep 99"),
        "code": tools.run_code("sleep 99", "bash", profile="brief"),
        "install": tools.install_packages(["a"], profile="brief"),
    }
    found = await errors(calls)
    monkeypatch.setattr(BrokerWorkerCore, "BACKSTOP_GRACE_SECONDS", 0.1)

    assert found | await errors({"backstop": tools.run_command("hang", profile="foreign")}) == snapshot


async def test_file_errors(app, local, errors, snapshot):
    app.start(local.profile(max_file_bytes=10))
    await tools.run_command("mkdir folder; mkfifo pipe; ln -s .. link; seq 99 > large")
    calls = {
        f"read {path!r}": tools.read_sandbox_file(path)
        for path in ("missing", "folder", "pipe", "large", "../a", "link/a", "a\0")
    }
    calls |= {f"write {path!r}": tools.write_sandbox_file(path, "") for path in ("folder", "../a", "large/a")}
    calls["write too much"] = tools.write_sandbox_file("a", "x" * 11)

    assert await errors(calls) == snapshot


async def test_truncation(app, local, reply, snapshot):
    profiles = {"default": local.profile(), "capped": local.profile(max_output_bytes=40)}
    app.start(profiles=profiles, tool_output_max_chars=200)
    calls = {
        "stdout": tools.run_command("seq -s, 999 | tee long"),
        "stderr": tools.run_command("seq -s, 999 >&2"),
        "file": tools.read_sandbox_file("long"),
        "max_output_bytes": tools.run_command("seq -s, 999", profile="capped"),
    }

    assert {name: await reply(call) for name, call in calls.items()} == snapshot


async def test_a_lost_sandbox(app, local, workdir, reply, snapshot):
    app.start(local.profile())
    await tools.run_command("true")
    shutil.rmtree(*workdir.iterdir())

    assert await reply(tools.run_command("true")) == snapshot


async def test_an_install_that_becomes_a_task(app, local, workdir, reply, snapshot):
    installers = {"python": ["sh", "-c", "until [ -e ../go ]; do sleep 0.02; done; echo installed $0"]}
    app.start(
        local.profile(BOTH, package_installers=installers), broker={"flavor": "thread", "wait_timeout": 0}
    )
    pending = json.loads(await tools.install_packages(["a"]))
    (workdir / "go").touch()

    while (status := await reply(tools.check_sandbox_task(pending["task_id"])))["status"] == "pending":
        await asyncio.sleep(0.02)

    assert [pending | {"task_id": "<id>"}, status] == snapshot


async def test_an_error_has_its_code_and_its_hint_apart_from_its_text(app, local):
    manager = app.start(local.profile({"timeout": 0.2, "languages": []}))

    with pytest.raises(SandboxTimeoutError) as timeout:
        await manager.execute(command="sleep 60")
    with pytest.raises(SandboxPermissionDeniedError) as denial:
        await manager.execute(code="1")
    with pytest.raises(FileNotFoundError) as missing:
        await manager.download("absent")
    with pytest.raises(SandboxConfigError) as mistake:
        app.start(local.profile(), state_dir="/dev/null/state")

    codes = [caught.value.code for caught in (timeout, denial, missing, mistake)]
    assert codes == ["timed_out", "not_permitted", "file_not_found", "state_dir"]
    assert mistake.value.hint == "mend its permissions, or name another folder"
    assert str(mistake.value).endswith(f"; {mistake.value.hint}")
