"""What a model takes for granted of a shell and a machine, and what it is told where that does not hold."""

import json

import pytest
from agentkernel.sandbox import tools

COMMIT = "git init -q . && git commit -q --allow-empty -m first && git log -1 --format=%ae"


async def test_a_command_is_run_by_bash_where_there_is_one(app, backend):
    manager = app.start(backend.profile())

    result = await manager.execute(
        command="echo 'A=1' >activate; source ./activate; [[ $A == 1 ]] && echo {a,b}"
    )

    assert (result.stdout, result.stderr) == ("a b\n", "")


@pytest.mark.parametrize(
    "block, shell",
    [
        ({}, "/bin/bash"),
        ({"image": "ak-lab/busybox"}, "/bin/sh"),
        ({"env": {"SHELL": "/bin/own"}}, "/bin/own"),
    ],
)
@pytest.mark.parametrize("has_runner", [True, False])
async def test_a_commands_programs_are_told_its_shell_unless_the_operator_names_one(
    app, docker, block, shell, has_runner
):
    manager = app.start(docker.profile(resident_runner=has_runner, **block))

    assert (await manager.execute(command="env | grep ^SHELL=")).stdout == f"SHELL={shell}\n"


@pytest.fixture(params=["local", "bubblewrap"])
def with_git(request):
    return request.getfixturevalue(request.param)


async def test_git_has_an_identity_until_it_is_given_one(app, with_git, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    manager = app.start(with_git.profile())

    result = await manager.execute(command=f"{COMMIT} && git config user.email me@example.com && {COMMIT}")

    assert result.stdout.split()[1:] == ["me@example.com"], result


async def test_with_no_network_a_notice_says_what_there_is(app, bubblewrap):
    policy = {"network_egress": "deny", "package_install": {"ecosystems": ["python"]}}
    manager = app.start(
        bubblewrap.profile(policy, package_registries={"python": "https://mirror.example.com/simple"})
    )

    for command in (
        "git clone https://example.invalid/a.git",
        "curl -sS --noproxy '*' https://example.invalid",
    ):
        notice = (await manager.execute(command=command)).notice

        assert "has no network" in notice and "install_packages" in notice


async def test_bubblewrap_has_the_harmless_files_of_a_container(app, bubblewrap):
    manager = app.start(bubblewrap.profile())

    result = await manager.execute(command="set -e; lscpu; touch /var/tmp/a; readlink -e /etc/localtime")

    assert result.exit_code == 0 and result.stdout.endswith("UTC\n"), result


@pytest.mark.parametrize("stateful", [False, True])
async def test_ipythons_syntax_gets_a_notice_that_names_the_tool(app, bubblewrap, stateful):
    manager = app.start(bubblewrap.profile(stateful=stateful))
    lines = {"%pip install x": "install_packages", "!ls": "run_command", "%matplotlib inline": "plt.show()"}

    for line, remedy in lines.items():
        assert remedy in (await manager.execute(code=f"import os\n{line}\nprint(1)")).notice
    assert (await manager.execute(code="x = (1\n% )")).notice is None


async def test_an_unknown_language_is_named_in_plain_words(app, local):
    app.start(local.profile())

    error = json.loads(await tools.run_code("1", language="r"))["error"]

    assert error.startswith("this sandbox cannot run r code; its languages are python, bash")
