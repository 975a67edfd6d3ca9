"""`ak-sandbox init`, the README's commands that follow it, and the demo."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import ANY

import pytest
import yaml

from lab.channel import micromamba
from lab.osv import record
from lab.servers import serve
from lab.upstream import Upstream

ROOT = Path(__file__).parents[2]


@pytest.fixture
def machine(tmp_path, upstream, osv):
    """Runs a shell line on a machine whose pip and npm use `upstream`."""
    upstream.add_wheel("pip", "1.0")
    upstream.add_wheel("humanize", "4.0", files={"humanize.py": "def intword(number): return '1.2 million'"})
    upstream.add_npm("is-number", "1.0.0")
    (tmp_path / "bin").mkdir()
    kept = {
        name: value
        for name, value in os.environ.items()
        if not re.match("AK_|PIP_|UV_|XDG_|npm_|CONDA|MAMBA", name)
    }
    defaults = kept | {
        "PATH": f"{tmp_path}/bin:{Path(sys.executable).parent}:{os.environ['PATH']}",
        "HOME": str(tmp_path),
        "AK_SANDBOX_INIT_ADVISORIES": osv.url,
        "PIP_INDEX_URL": upstream.registries["python"],
        "npm_config_registry": upstream.registries["node"],
    }

    def run(line, **variables):
        return subprocess.run(
            ["sh", "-ec", line], cwd=tmp_path, env=defaults | variables, capture_output=True, text=True
        )

    return run


def break_bubblewrap(tmp_path):
    (tmp_path / "bin/bwrap").write_text(
        "#!/bin/sh\necho 'bwrap: setting up uid map: Permission denied' >&2; exit 1"
    )
    (tmp_path / "bin/bwrap").chmod(0o755)


def profile_of(text):
    return yaml.safe_load(text)["sandbox"]["profiles"]["default"]


SCRIPTED_MODEL = """
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel
calls = [
    ToolCallPart("install_packages", {"packages": ["humanize"]}),
    ToolCallPart("run_code", {"code": "import humanize; print(humanize.intword(1200000))"}),
    ToolCallPart("destroy_sandbox_session", {"sandbox_session_id": "default:default"}),
]
def answer(messages, info):
    return ModelResponse(parts=[calls.pop(0) if calls else TextPart(str(messages))])
model = FunctionModel(answer)
"""


def test_the_walk_from_init_to_an_agent_works_when_pasted(machine, bubblewrap, tmp_path):
    commands, application = re.findall(r"```\w+\n(.*?)```", (ROOT / "docs/start.md").read_text(), re.S)
    (tmp_path / "app.py").write_text(SCRIPTED_MODEL + re.sub('"openai:.*?"', "model", application))

    run = machine(f"{commands}python app.py")

    assert run.returncode == 0 and "1.2 million" in run.stdout, run.stdout + run.stderr


def test_the_readmes_first_screen_works_when_pasted(machine, bubblewrap, tmp_path):
    checkout, operator = re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[:2]
    install, *commands = operator.splitlines()

    run = machine("\n".join([*commands, "ak-sandbox check >&2"]))

    assert [line.split()[:2] for line in checkout.splitlines()] == [["make", "demo"], ["make", "test"]]
    assert install.startswith("pip install") and len(commands) == 2
    assert (run.returncode, run.stdout) == (
        0,
        "1.2 million\n",
    ) and "installed humanize 4.0 sha256:" in run.stderr, run.stderr
    assert "isolation: os_policy" in run.stderr and "warning" not in run.stderr
    written = (tmp_path / "config.yaml").read_text()
    policy = profile_of(written)["policy"]
    assert policy["network_egress"] == "deny" and len(written.splitlines()) < 30
    assert policy["package_install"].items() >= {"min_release_age": "7d", "build_from_source": True}.items()

    (tmp_path / "config.yaml").write_text("mine: 1")
    again = machine("ak-sandbox init")
    assert profile_of(again.stdout) == profile_of(written) and "add the block" in again.stderr
    assert (tmp_path / "config.yaml").read_text() == "mine: 1"


def test_it_takes_every_index_and_no_password_and_sets_no_age_rule_without_dates(
    machine, bubblewrap, upstream, tmp_path
):
    upstream.remove_dates()
    private, host = f"{upstream.url}/private/", upstream.url.removeprefix("http:")
    (tmp_path / "pip.conf").write_text(
        f"[global]\nextra-index-url = {private.replace('//', '//me:se%40cret@')}"
    )
    (tmp_path / ".npmrc").write_text(f"@acme:registry={upstream.url}/acme/\n{host}/acme/:_authToken=secret")

    run = machine("ak-sandbox init --print", PIP_CONFIG_FILE=str(tmp_path / "pip.conf"))

    profile = profile_of(run.stdout)
    registries = profile["bubblewrap"]["package_registries"]
    assert registries["python"] == [
        {"url": private, "credentials_env": "PYTHON_INDEX_LOGIN"},
        {"url": upstream.registries["python"], "mirror_of": [ANY]},
    ]
    assert profile["policy"]["package_install"]["commands"] is True
    scoped = {"url": f"{upstream.url}/acme/", "packages": ["@acme/*"], "credentials_env": "NODE_INDEX_LOGIN"}
    assert registries.get("node", [scoped])[0] == scoped
    assert "cret" not in run.stdout + run.stderr and "set PYTHON_INDEX_LOGIN" in run.stderr
    assert "min_release_age" not in profile["policy"]["package_install"] and "gives no date" in run.stderr
    assert not (tmp_path / "config.yaml").exists()


def test_without_bubblewrap_it_takes_docker_and_without_both_it_writes_nothing(machine, docker, tmp_path):
    break_bubblewrap(tmp_path)

    neither = machine("ak-sandbox init", DOCKER_HOST=f"unix://{tmp_path}/absent.sock")
    assert neither.returncode == 1 and "AppArmor" in neither.stderr and "Docker:" in neither.stderr
    assert not (tmp_path / "config.yaml").exists()

    run = machine(
        f"ak-sandbox init; sed -i 's#python:3.12-slim#{docker.block['image']}#' config.yaml; ak-sandbox run -i humanize id -u"
    )
    assert run.stdout == "1000\n", run.stderr


@pytest.mark.parametrize("works", [True, False], ids=["bubblewrap", "local"])
def test_the_demo(machine, bubblewrap, upstream, tmp_path, works):
    for version in ("4.9.0", "4.10.0"):
        upstream.add_wheel("humanize", version, files={"humanize.py": "def intword(_): return '1.2 million'"})
    if not works:
        break_bubblewrap(tmp_path)

    run = machine(f"python {ROOT}/examples/run.py demo")

    assert run.returncode == 0 and "1.2 million" in run.stdout and "not permitted" in run.stdout, (
        run.stdout + run.stderr
    )
    shown = ("Successfully installed", "4.9.0 hidden by", "The key is right")
    assert [words in run.stdout for words in shown] == [works] * 3
    assert ("isolates NOTHING" in run.stdout) != works and "real-key" not in run.stdout


def test_a_personal_node_a_silent_extra_index_and_other_kinds_of_login(
    machine, bubblewrap, upstream, tmp_path
):
    (tmp_path / "bin/node").write_text(f'#!/bin/sh\nexec {Path(shutil.which("node")).resolve()} "$@"')
    (tmp_path / "bin/node").chmod(0o755)
    (tmp_path / "bin/deploy.sh").write_text("token")
    extras = f"{upstream.url}/private/ {upstream.url}/a1b2c3d4e5f6g7h8secret/simple/"
    with_login = upstream.registries["node"].replace("//", "//me:secret@")

    run = machine(
        "ak-sandbox init; cat config.yaml", PIP_EXTRA_INDEX_URL=extras, npm_config_registry=with_login
    )

    profile = profile_of(run.stdout)
    assert "secret" not in run.stdout + run.stderr and "may hold a token" in run.stderr
    assert (
        profile["policy"]["package_install"]["min_release_age"] == "7d"
        and "min_release_age_exempt" in run.stderr
    )
    if Path(shutil.which("node")).resolve().is_relative_to("/usr"):
        assert profile["bubblewrap"]["package_registries"]["node"][0]["credentials_env"] == "NODE_INDEX_LOGIN"
    # Its names are not known, so any package could be a namesake.
    assert profile["policy"]["package_install"]["allow"] == {"python": []}
    assert "deploy.sh" not in machine(f"ak-sandbox run ls {tmp_path}/bin").stdout


def test_its_config_blocks_known_malware_and_keeps_an_audit_log(machine, bubblewrap, osv, tmp_path):
    osv.publish(record("PYSEC-1", "humanize", versions=["4.0"], summary="humanize 4.0 contains malware"))

    assert "WARNING" not in machine("ak-sandbox init").stderr
    run, report = (
        machine("ak-sandbox run -i humanize true"),
        json.loads(machine("ak-sandbox check --json").stdout),
    )

    sandbox = yaml.safe_load((tmp_path / "config.yaml").read_text())["sandbox"]
    assert run.returncode == 125 and "PYSEC-1 (malware)" in run.stderr
    assert '"event":"package_blocked"' in Path(sandbox["audit_log"].replace("~", str(tmp_path))).read_text()
    assert sandbox["enabled"] == "requires-ak-sandbox>=0.3" and sandbox["deployment"]
    assert ["session.type" in line for line in report["open"]] == [True]
    assert not [
        text for text in report["profiles"]["default"]["open"] if re.search("malware|published", text)
    ]


def test_what_it_cannot_write_is_said_and_check_lists_it(machine, bubblewrap, upstream):
    upstream.remove_dates()

    init = machine("ak-sandbox init --advisories none")
    left_open = " ".join(json.loads(machine("ak-sandbox check --json").stdout)["profiles"]["default"]["open"])

    assert (
        re.search("WARNING: .*known malware installs", init.stderr)
        and "WARNING: there is no age rule" in init.stderr
    )
    assert "package_advisories" in left_open and "min_release_age" in left_open


def test_an_index_or_a_named_source_that_is_down_costs_no_protection(machine, bubblewrap, upstream, osv):
    upstream.faults["/"], osv.faults["ak-sandbox-check"] = 401, 400

    run = machine("ak-sandbox init --print")

    install = profile_of(run.stdout)["policy"]["package_install"]
    assert install["min_release_age"] == "7d" and install["advisories"] == {"block": "high"}
    assert "WARNING: the python index could not be tried" in run.stderr and "does not answer" in run.stderr


@pytest.mark.parametrize("is_main", [True, False], ids=["index-url", "extra-index-url"])
def test_a_private_index_comes_before_a_public_namesake(machine, bubblewrap, upstream, is_main):
    private = Upstream()
    private.add_wheel("acme-lib", "2.0", files={"acme.py": "print('private')"})
    upstream.add_wheel("acme-lib", "1.0", files={"acme.py": "print('public')"})
    with serve(private.handler()) as private.url:
        urls = [private.registries["python"], upstream.registries["python"]]
        main, extra = urls if is_main else reversed(urls)

        run = machine(
            "ak-sandbox init; ak-sandbox run -i acme-lib -c 'import acme'",
            PIP_INDEX_URL=main,
            PIP_EXTRA_INDEX_URL=extra,
        )

    assert run.stdout == "private\n", run.stderr


def test_a_scope_whose_address_has_a_token_is_not_served(machine, bubblewrap, upstream, tmp_path):
    upstream.add_npm("@acme/lib", "1.0.0")
    (tmp_path / ".npmrc").write_text(f"@acme:registry={upstream.url}/a1b2c3d4e5f6g7h8secret/")

    if (
        "node"
        not in profile_of(machine("ak-sandbox init; cat config.yaml").stdout)["bubblewrap"][
            "package_registries"
        ]
    ):
        pytest.skip("a bubblewrap sandbox cannot run this machine's npm")
    run = machine("ak-sandbox run --ecosystem node -i @acme/lib true")

    assert run.returncode == 125 and "package_install.deny" in run.stderr


def test_with_no_config_run_builds_nothing_on_the_machine(machine, bubblewrap, upstream, tmp_path):
    mark = tmp_path / "built-here"
    upstream.add_buildable(
        "lab-source", "1.0", f"os.path.isdir({str(tmp_path)!r}) and open({str(mark)!r}, 'w')"
    )

    run = machine("ak-sandbox run -i lab-source -c 'import lab_source; print(1)'")
    break_bubblewrap(tmp_path)
    refused = machine("ak-sandbox run -i lab-source true", DOCKER_HOST=f"unix://{tmp_path}/absent.sock")

    assert run.stdout == "1\n" and "isolation: os_policy" in run.stderr, run.stderr
    assert refused.returncode == 3 and "nothing here can isolate" in refused.stderr
    assert not mark.exists() and not (tmp_path / "config.yaml").exists()


def test_advisories_update_replaces_an_export_only_with_a_whole_one(
    machine, bubblewrap, upstream, osv, tmp_path
):
    osv.publish(record("MAL-1", "humanize", "introduced 0"))
    for name in ("PyPI", "npm"):
        upstream.pages[f"/{name}/all.zip"] = ((osv.folder / name / "all.zip").read_bytes(), "application/zip")
    update, export = f"ak-sandbox advisories update --from {upstream.url}", tmp_path / "exports/PyPI/all.zip"

    assert "advisories update" in machine("ak-sandbox init --advisories exports").stderr
    assert machine(update).returncode == 0
    assert "MAL-1" in machine("ak-sandbox run -i humanize true").stderr

    whole = export.read_bytes()
    upstream.pages["/PyPI/all.zip"] = (whole[:-30], "application/zip")
    cut_short = machine(update)
    assert cut_short.returncode == 1 and "was left as it is" in cut_short.stderr
    assert export.read_bytes() == whole and list(export.parent.iterdir()) == [export]


def test_a_channel_is_added_if_it_is_named_or_this_machine_is_set_up_for_it(machine, channel, tmp_path):
    (tmp_path / "bin/micromamba").symlink_to(micromamba())

    def channels(options=""):
        profile = profile_of(machine(f"ak-sandbox init --print {options}").stdout)
        listed = profile[profile["type"]]["package_registries"].get("conda")
        assert ("conda" in profile["policy"]["package_install"]["ecosystems"]) == bool(listed)
        return listed

    assert channels() is None
    assert channels(f"--conda {channel.url}") == [channel.url]
    (tmp_path / ".condarc").write_text(f"channels: [{channel.url}]")
    assert channels() == [channel.url.rstrip("/")]
