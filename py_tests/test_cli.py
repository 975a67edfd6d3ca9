"""The `ak-sandbox` command, as an operator runs it."""

import asyncio
import json
import os
import pty
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from lab.app import sandbox_block, write_config
from lab.backends import LAB
from lab.servers import free_port, serve
from lab.sharing import DEPLOYMENT
from lab.upstream import Upstream

COMMAND = Path(sys.executable).with_name("ak-sandbox")
MIRROR = {"package_registries": {"python": "https://ci:s3cret@mirror.example.com/simple/"}}
SEALED = {
    "network_egress": "deny",
    "package_install": {"min_release_age": "7d", "deny": {"python": ["lab-bad"]}},
}


def run_cli(app, command, *arguments, as_json=True, stdout=subprocess.PIPE, **environment):
    """Runs the command beside the application's config, and gives its exit code and its JSON."""
    app.directory.mkdir(exist_ok=True)
    argv = [COMMAND, command, *(["--json"] if as_json else []), *arguments]
    environment = (
        os.environ | {"PYTHONPATH": f"{LAB.parent}:{os.environ.get('PYTHONPATH', '')}"} | environment
    )
    done = subprocess.run(
        argv, cwd=app.directory, env=environment, stdout=stdout, stderr=subprocess.PIPE, text=True
    )
    assert "Traceback" not in done.stderr and "s3cret" not in f"{done.stdout}{done.stderr}", done.stderr
    return done.returncode, json.loads(done.stdout) if as_json else f"{done.stdout}{done.stderr}"


@pytest.fixture
def cli(app):
    return partial(run_cli, app)


def test_check_tells_what_is_enforced_from_what_is_advice_and_touches_nothing(app, cli, local, workdir):
    local_block = MIRROR | {"package_installers": {"python": ["pip", "install"]}}
    profiles = {
        "sealed": {"type": "docker", "policy": SEALED, "docker": MIRROR},
        "open": local.profile({"package_install": {}}, scope="per_call", **local_block),
    }
    app.load(profiles=profiles)

    code, report = cli("check", DOCKER_HOST="unix:///nowhere")

    sealed, unsealed = report["profiles"].values()
    assert (code, report["ok"], sealed["advice"], os.listdir(workdir)) == (0, True, [], [])
    assert sealed["permitted"] == ["languages: python; package ecosystems: python"]
    assert any("gateway (deny: [lab-bad]; min_release_age: 7d" in line for line in sealed["enforced"])
    assert any("gateway" in line for line in unsealed["advice"]) and "per_call" in unsealed["warnings"][0]


def test_check_says_where_records_go_and_what_a_fleet_lacks_with_no_shared_folder(app, cli, local, tmp_path):
    def said(**keys):
        app.load(local.profile(), **keys)
        code, report = cli("check")
        return code, {
            part: lines
            for part in ("enforced", "open", "errors")
            if (lines := [line for line in report[part] if "state_dir" in line])
        }

    (tmp_path / "file").touch()
    queue = {"flavor": "queue", "queue": {"type": "nats"}, "response_store": {"type": "redis"}}

    assert said(state_dir=str(tmp_path / "state")) == (0, {"enforced": [f"state_dir: {tmp_path / 'state'}"]})
    assert not (tmp_path / "state").exists()
    assert "known only to the worker that had the call" in said(broker=queue)[1]["open"][0]
    code, lines = said(state_dir=str(tmp_path / "file/state"))
    assert code == 1 and "the start-up will fail" in lines["errors"][0]
    (tmp_path / "records-1").touch()
    assert said(state_dir=str(tmp_path))[0] == 1


def test_check_says_that_saved_work_needs_a_session_store_that_outlasts_a_restart(
    app, cli, docker, monkeypatch
):
    def is_said(**keys):
        app.load(docker.profile() | keys)
        return any("in_memory" in line for line in cli("check")[1]["open"])

    assert is_said(retain="7d") and not is_said()
    monkeypatch.setenv("AK_SESSION__TYPE", "redis")
    assert not is_said(retain="7d")


def test_check_claims_no_limit_that_does_not_hold(app, cli):
    policy = {"memory_mb": 0, "cpu": 0, "fs_allow_write": ["/workspace/out"]}
    app.load({"type": "docker", "policy": policy, "docker": {}})

    report = cli("check")[1]["profiles"]["default"]

    assert not [line for line in report["enforced"] if line.startswith(("memory_mb", "cpu"))]
    assert all(words in " ".join(report["open"]) for words in ("memory is not limited", "fs_allow_write"))


def test_check_finds_a_missing_default_profile_and_an_old_export(app, cli, tmp_path):
    (export := tmp_path / "osv/PyPI/all.zip").parent.mkdir(parents=True)
    export.touch()
    block = MIRROR | {"package_advisories": str(tmp_path / "osv")}
    app.load({"type": "docker", "policy": {"package_install": {}}, "docker": block}, default_profile="strict")

    fresh = cli("check")[1]
    os.utime(export, (0, 0))
    code, old = cli("check")

    assert code == 1 and "default_profile is 'strict'" in old["errors"][0]
    assert ["older than max_age" in str(report["profiles"]) for report in (fresh, old)] == [False, True]


def test_a_config_that_is_not_utf_8_is_named(app, cli):
    app.directory.mkdir()
    (app.directory / "config.yaml").write_text("sandbox: {enabled: true}", encoding="utf-16")

    code, report = cli("check")

    assert code == 3 and "config.yaml" in report["errors"][0] and "save it as UTF-8" in report["errors"][0]


@pytest.mark.parametrize(
    ("profile", "code", "message"),
    [
        ({"policy": {"langauges": []}}, 3, "did you mean 'languages'?"),
        (
            {"policy": {"network_egress": "allowlist"}, "docker": {"resident_runner": False}},
            1,
            "cannot enforce a network egress allowlist",
        ),
        ({"identity": {"mode": "user"}}, 1, "principal_user"),
        ({"docker": {"package_rules": {"python": "nowhere.Rule"}}}, 1, "nowhere.Rule"),
        ({"docker": None}, 1, "config block is missing"),
        ({"docker": MIRROR | {"shell": "maybe"}}, 3, "docker: shell is true, false"),
    ],
)
def test_check_fails_on_an_error(app, cli, profile, code, message):
    write_config(app.directory, sandbox_block({"type": "docker", "docker": {}} | profile))

    exit_code, text = cli("check", as_json=False)

    assert exit_code == code and message in text and "\x1b" not in text


def test_a_config_that_is_missing_or_is_not_yaml_is_named(app, cli):
    assert cli("check")[0] == 3

    (app.directory / "config.yaml").write_text("sandbox:\n  a: [https://ci:s3cret@mirror.example.com\n")

    code, report = cli("check")
    assert code == 3 and "config.yaml, line 3" in report["errors"][0]


def test_colour_is_for_a_terminal(app, cli, local):
    app.load(local.profile())
    reader, terminal = pty.openpty()

    cli("check", as_json=False, stdout=terminal)

    assert b"\x1b[" in os.read(reader, 4096)


def test_check_live_names_what_the_image_and_the_registries_lack(app, cli, docker):
    block = {
        "language_runtimes": {"python": "python -c", "ruby": "ruby -e"},
        "package_installers": {"python": "uv pip install", "node": "npm install"},
        "package_registries": {"node": f"http://127.0.0.1:{free_port()}"},
    }
    app.load(profiles={"good": docker.profile(), "bad": docker.profile(**block)})

    code, report = cli("check", "--live")

    good, bad = report["profiles"].values()
    assert (code, good["errors"]) == (1, [])
    assert good["live"] == ["a sandbox starts", "python runs", "the python installer is there"]
    assert [error.split(": ")[1] for error in bad["errors"]] == [
        "the node registry answers",
        "ruby runs",
        "the python installer is there",
    ]


def test_explain_names_the_rule_that_decides(app, cli):
    policy = {"strict": False, "package_install": {"deny": {"python": ["lab-bad", "lab-old<2"]}}}
    app.load(
        {"type": "docker", "policy": policy, "docker": {"package_rules": {"python": "lab.plugins.OnlyLab"}}}
    )
    rules = {
        "lab-good": None,
        "lab-bad": "the guard",
        "--pre": "the baseline",
        "lab.zip": "the python rule",
        "other": "lab.plugins.OnlyLab",
        "lab-old": "package_install.deny",
    }

    code, report = cli("explain", *rules)

    assert code == 1 and {verdict["spec"]: verdict["rule"] for verdict in report["specs"]} == rules
    assert cli("explain", "lab-good")[0] == 0


def test_run_with_no_config_installs_in_a_sandbox_and_leaves_nothing(cli, bubblewrap, tmp_path):
    upstream, workdir = Upstream(), tmp_path / "ak-sandbox/sandboxes"
    with serve(upstream.handler()) as upstream.url:
        upstream.add_wheel("pip", "1.0")
        upstream.add_wheel("lab-words", "1.0", files={"lab_words.py": "VERSION = '1.0'"})
        upstream.add_npm("is-number", "1.0.0")
        environment = {
            "PIP_INDEX_URL": upstream.registries["python"],
            "npm_config_registry": upstream.registries["node"],
            "XDG_STATE_HOME": str(tmp_path),
            "AK_SANDBOX_INIT_ADVISORIES": "none",
        }

        code, report = cli(
            "run",
            "-i",
            "lab-words",
            "-c",
            "import lab_words; print(lab_words.VERSION); exit(7)",
            **environment,
        )

    assert code == 7, report
    assert (report["result"]["stdout"], os.listdir(workdir)) == ("1.0\n", [])


@pytest.mark.parametrize(
    ("arguments", "code", "text"),
    [
        (["echo", "a  b", "-n"], 0, "a  b -n\n"),
        (["echo started; sleep 99"], 124, "started"),
        (["-c", "1"], 125, "not permitted"),
        (["-i", "a", "true"], 125, "installing a"),
        ([], 2, "give --code or a command"),
    ],
)
def test_run_goes_through_the_guard_and_has_its_own_exit_codes(
    app, cli, local, workdir, arguments, code, text
):
    policy = {"languages": [], "timeout": 1, "package_install": {"timeout": 60}}
    app.load(
        local.profile(policy, **({"package_installers": {"python": ["false"]}} if "-i" in arguments else {}))
    )

    exit_code, output = cli("run", *arguments, as_json=False)

    assert (exit_code, os.listdir(workdir)) == (code, []) and text in output


@pytest.mark.parametrize("command", [["run", "-i"], ["explain"]])
def test_terminal_escapes_in_a_spec_are_not_printed(app, cli, local, command):
    app.load(local.profile({"package_install": {}}, package_installers={"python": ["false"]}))

    code, text = cli(*command, "a\x1b]0;title\x07\x9b2J", as_json=False)

    assert code != 0 and not {"\x1b", "\x07", "\x9b"} & set(text)


@pytest.mark.parametrize("resident_runner", [True, False])
async def test_gc_removes_only_this_deployments_idle_sandboxes(app, cli, resident, resident_runner):
    if resident.type == "kubernetes":
        resident.cluster.grant("system:serviceaccounts", "list", "pods")
    brief = resident.profile({"timeout": 1}, resident_runner=resident_runner) | {"idle_timeout": 1}
    profiles = {"default": brief, "busy": brief | {"policy": {}}, "patient": brief | {"idle_timeout": 999}}
    # A pod's own deadline is twice its idle limit, so they are made under a longer one.
    lasting = {name: profile | {"idle_timeout": 999} for name, profile in profiles.items()}

    async def make(manager, profile="default"):
        app.new_user()
        await manager.execute(command="true", profile=profile)
        return manager.list_sessions()[0].sandbox_id

    foreign = await make(app.start(profiles=lasting, deployment=f"{DEPLOYMENT}-other"))
    manager = app.start(profiles=lasting)
    idle, target, patient, busy = [
        await make(manager, name) for name in ("default", "default", "patient", "busy")
    ]
    call = asyncio.create_task(manager.execute(command="sleep 99", profile="busy"))
    profiles["attached"] = resident.profile(attach_to=target) | {"environment": "attached"}
    write_config(app.directory, sandbox_block(profiles=profiles))
    await asyncio.sleep(4)

    listed, planned = [
        (await asyncio.to_thread(cli, *arguments))[1]["sandboxes"]
        for arguments in (["ps"], ["gc", "--dry-run"])
    ]
    before = resident.sandboxes()
    code, _ = await asyncio.to_thread(cli, "gc")

    call.cancel()
    await asyncio.gather(call, return_exceptions=True)
    assert {sandbox["id"] for sandbox in listed} == {idle, target, patient, busy}
    assert [sandbox["id"] for sandbox in planned] == [idle]
    assert (code, before - resident.sandboxes(), foreign in before) == (0, {idle}, True)
