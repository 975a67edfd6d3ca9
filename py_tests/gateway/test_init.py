"""`ak-sandbox init`, the README's commands that follow it, and the demo."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]


@pytest.fixture
def machine(tmp_path, upstream):
    """Runs a shell line on a machine whose pip and npm use `upstream`."""
    upstream.add_wheel("pip", "1.0")
    upstream.add_wheel("humanize", "4.0", files={"humanize.py": "def intword(number): return '1.2 million'"})
    upstream.add_npm("is-number", "1.0.0")
    (tmp_path / "bin").mkdir()
    kept = {name: value for name, value in os.environ.items() if not re.match("AK_|PIP_|UV_|XDG_|npm_", name)}
    defaults = kept | {
        "PATH": f"{tmp_path}/bin:{Path(sys.executable).parent}:{os.environ['PATH']}",
        "HOME": str(tmp_path),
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
    assert (again.stdout, (tmp_path / "config.yaml").read_text()) == (
        written,
        "mine: 1",
    ) and "add the block" in again.stderr


def test_it_takes_every_index_and_no_password_and_sets_no_age_rule_without_dates(
    machine, bubblewrap, upstream, tmp_path
):
    upstream.remove_dates()
    private, host = (
        upstream.registries["python"].replace("/simple", "/repository/simple"),
        upstream.url.removeprefix("http:"),
    )
    (tmp_path / "pip.conf").write_text(
        f"[global]\nextra-index-url = {private.replace('//', '//me:se%40cret@')}"
    )
    (tmp_path / ".npmrc").write_text(f"@acme:registry={upstream.url}/acme/\n{host}/acme/:_authToken=secret")

    run = machine("ak-sandbox init --print", PIP_CONFIG_FILE=str(tmp_path / "pip.conf"))

    profile = profile_of(run.stdout)
    registries = profile["bubblewrap"]["package_registries"]
    assert registries["python"] == [
        {"url": private, "credentials_env": "PYTHON_INDEX_LOGIN"},
        upstream.registries["python"],
    ]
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
def test_the_demo(machine, bubblewrap, tmp_path, works):
    if not works:
        break_bubblewrap(tmp_path)

    run = machine(f"python {ROOT}/examples/run.py demo")

    assert run.returncode == 0 and "1.2 million" in run.stdout and "not permitted" in run.stdout, (
        run.stdout + run.stderr
    )
    assert ("No matching distribution" in run.stdout, "isolates NOTHING" in run.stdout) == (works, not works)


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
    assert "deploy.sh" not in machine(f"ak-sandbox run ls {tmp_path}/bin").stdout
