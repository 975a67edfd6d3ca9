"""`allow` and `deny` in the guard, and the gateway's keys at config load."""

import os

import pytest
from agentkernel.sandbox.errors import SandboxPermissionDeniedError, SandboxPolicyError
from pydantic import ValidationError

from lab.app import unchecked_request

ECHO = {"package_installers": {"python": ["echo"], "node": ["echo"]}}
MIRROR = {"package_registries": {"python": "https://ci:s3cret@mirror.example.com/simple/"}}
LISTS = {
    "ecosystems": ["python", "node"],
    "allow": {"node": ["@types/*", "JSONStream", "left-*"]},
    "deny": {"python": ["Bad_Lib", "other.lib==1.2.3"], "node": ["left-PAD", "@types/node@<18"]},
}


@pytest.mark.parametrize(
    ("ecosystem", "spec", "key"),
    [
        ("python", "bad.lib[x]>=1", "deny"),
        ("python", "Other-Lib==1.2.3.0", "deny"),
        ("node", "left-pad", "deny"),
        ("node", "@types/node@17.0.1", "deny"),
        ("node", "jsonstream", "allow"),
        ("node", "@typescript/vfs", "allow"),
    ],
)
async def test_the_guard_denies_what_is_asked_for_with_no_gateway(
    app, local, workdir, logs, ecosystem, spec, key
):
    manager = app.start(local.profile({"package_install": LISTS, "strict": False}, **ECHO))

    with pytest.raises(
        SandboxPermissionDeniedError, match=rf"package 1 is not permitted by package_install\.{key} \("
    ):
        await manager.install_packages(["left-over", spec], ecosystem=ecosystem)

    (record,) = logs("ak.sandbox.broker")
    assert record.endswith(f"reason=package 1 is not permitted by package_install.{key}")
    assert os.listdir(workdir) == []


async def test_with_no_gateway_a_partly_denied_package_must_be_pinned_and_start_up_warns(app, local, logs):
    manager = app.start(local.profile({"package_install": LISTS, "strict": False}, **ECHO))

    assert (await manager.install_packages(["other-lib==1.2.4", "any"])).exit_code == 0
    assert (
        await manager.install_packages(["@types/node@18.0.0", "JSONStream"], ecosystem="node")
    ).exit_code == 0
    for ecosystem, spec in [
        ("python", "other-lib>=1"),
        ("python", "other-lib==1.*"),
        ("node", "@types/node@18"),
    ]:
        with pytest.raises(ValueError, match=r"^package 0: .*pin one"):
            await manager.install_packages([spec], ecosystem=ecosystem)

    (warning,) = logs("ak.sandbox")
    assert "not its dependencies; set package_registries" in warning


async def test_a_worker_with_no_gateway_refuses_a_policy_that_needs_one(app, local):
    manager = app.start(local.profile(**ECHO))
    request = unchecked_request(
        "install_packages", {"packages": ["a"]}, package_install={"min_release_age": "1d"}
    )

    with pytest.raises(SandboxPolicyError, match="min_release_age cannot be enforced"):
        await manager._broker.submit(request, None)


@pytest.mark.parametrize("age", ["7d", "7 days", "P7D", "1 Week", "36h"])
def test_an_age_may_be_written_in_many_ways(app, age):
    config = app.load(
        {"type": "docker", "docker": MIRROR, "policy": {"package_install": {"min_release_age": age}}}
    )

    assert config.profiles["default"].policy.package_install.min_release_age == age


@pytest.mark.parametrize(
    ("provider", "install", "block", "cause"),
    [
        ("docker", {"min_release_age": "7d"}, {}, "set package_registries.python"),
        ("docker", {"install_scripts": False}, {}, "set package_registries.python"),
        (
            "docker",
            {"min_release_age": "7d", "ecosystems": ["python", "node"]},
            MIRROR,
            "package_registries.node",
        ),
        ("docker", {"min_release_age": 7}, MIRROR, "needs a unit"),
        ("docker", {"min_release_age": "3m"}, MIRROR, "needs a unit"),
        ("docker", {"min_release_age": "-1d"}, MIRROR, "needs a unit"),
        ("docker", {"allow": {"python": ["a==1"]}}, MIRROR, "allow takes names"),
        ("docker", {"deny": {"pyhton": ["a"]}}, MIRROR, "take python, node and conda"),
        ("docker", {"deny": {"python": ["a@1"]}}, MIRROR, "not a python package"),
        ("docker", {"deny": {"node": ["a@latest"]}}, MIRROR, "not a node package"),
        ("docker", {}, MIRROR | {"resident_runner": False}, "through the runner"),
        (
            "docker",
            {},
            MIRROR | {"package_installers": {"python": ["pip", "install", "-i", "x"]}},
            "bypassed",
        ),
        ("docker", {}, {"package_registries": {"node": "https://mirror.example.com"}}, "has no installer"),
        (
            "docker",
            {},
            {"package_registries": {"python": "ci:s3cret@mirror.example.com"}},
            "http or https URL",
        ),
        ("e2b", {}, MIRROR, "cannot enforce package_registries"),
        ("daytona", {"min_release_age": "7d"}, {}, "enforced by the registry gateway"),
    ],
)
def test_what_cannot_be_enforced_fails_at_load_and_shows_no_password(app, provider, install, block, cause):
    with pytest.raises(ValidationError, match=cause) as error:
        app.load({"type": provider, provider: block, "policy": {"package_install": install}})

    assert "s3cret" not in str(error.value)


def load_installer(app, ecosystem, command):
    block = {
        "package_installers": {ecosystem: command.split()},
        "package_registries": {ecosystem: "https://mirror.example.com/"},
    }
    return app.load({"type": "docker", "docker": block}).profiles["default"].docker


@pytest.mark.parametrize(
    "command",
    [
        "pip install -ihttps://mirror.example.com/",
        "pip install -Ui https://mirror.example.com/",
        "pip install -f/wheels",
        "pip install --index-u=https://mirror.example.com/",
        "pip install --extra-index https://mirror.example.com/",
        "pip install --find /wheels",
        "pip --isolated install",
        "python -m pip install --no-index",
        "uv pip install --default-index=https://mirror.example.com/",
        "sudo pip install",
        "/usr/bin/sudo -u app pip install",
        "env -i pip install",
        "npm install --registry=https://mirror.example.com/",
        "npm install --@lab:registry=https://mirror.example.com/",
        "sudo npm install",
    ],
)
def test_an_installer_that_would_miss_the_gateway_fails_at_load(app, command):
    with pytest.raises(ValidationError, match="bypassed"):
        load_installer(app, "node" if "npm" in command else "python", command)


@pytest.mark.parametrize(
    "command",
    [
        "sudo -E pip install",
        "env A=1 pip install --force-reinstall --ignore-installed -U",
        "python -I -m pip install",
        "uv pip install --index-strategy=first-index",
        "npm install -f",
    ],
)
def test_an_installer_that_only_looks_like_one_loads(app, command):
    ecosystem = "node" if "npm" in command else "python"

    assert load_installer(app, ecosystem, command).package_installers[ecosystem] == command.split()


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"credentials_command": []}, "credentials_command"),
        ({"credentials_command": ["print-token"], "credentials_env": "LOGIN"}, "credentials_command"),
        ({"dates_from": "ci:s3cret@mirror.example.com"}, "http or https URL"),
        ({"packages": ["acme==1"]}, "packages"),
        ({"require_hash": False}, "require_hash"),
    ],
)
def test_a_wrong_key_of_a_registry_fails_at_load(app, keys, cause):
    registries = {"python": [{"url": "https://ci:s3cret@mirror.example.com/"} | keys]}

    with pytest.raises(ValidationError, match=cause) as error:
        app.load({"type": "docker", "docker": {"package_registries": registries}})

    assert "s3cret" not in str(error.value)
