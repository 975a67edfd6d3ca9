"""The config keys, what fails at load, and the start-up warnings."""

import pytest
from agentkernel.core.config import AKConfig
from agentkernel.sandbox import tools
from pydantic import ValidationError

PIP = {"python": ["pip", "install"]}


def test_defaults_deny_installs_and_an_empty_block_permits_python(app, local):
    config = app.load(local.profile())
    assert config.enabled is True
    assert config.profiles["default"].policy.package_install is None
    assert config.profiles["default"].local_subprocess.package_installers == {}

    install = app.load(local.profile({"package_install": {}})).profiles["default"].policy.package_install
    assert (install.ecosystems, install.timeout) == (["python"], None)


def test_the_policy_on_the_wire_has_the_effective_timeouts(app, local):
    manager = app.start(local.profile({"timeout": 7, "package_install": {"timeout": 300}}))

    policy = manager._policy_from(manager._config.profiles["default"])

    assert [policy.effective_timeout(name) for name in ("install_packages", "execute_code")] == [300, 7]


def test_keys_load_from_environment_variables(app, local, monkeypatch):
    for key, value in {
        "POLICY__LANGUAGES": '["bash"]',
        "POLICY__PACKAGE_INSTALL__ECOSYSTEMS": '["node"]',
        "POLICY__PACKAGE_INSTALL__TIMEOUT": "12",
        "LOCAL_SUBPROCESS__PACKAGE_INSTALLERS__NODE": '["npm", "i"]',
        "LOCAL_SUBPROCESS__PACKAGE_RULES": '{"node": "lab.plugins.OnlyLab"}',
        "LOCAL_SUBPROCESS__MAX_OUTPUT_BYTES": "99",
    }.items():
        monkeypatch.setenv(f"AK_SANDBOX__PROFILES__DEFAULT__{key}", value)

    profile = app.load(local.profile()).profiles["default"]

    assert profile.policy.languages == ["bash"]
    assert (profile.policy.package_install.ecosystems, profile.policy.package_install.timeout) == (
        ["node"],
        12,
    )
    assert profile.local_subprocess.package_installers == {"node": ["npm", "i"]}
    assert profile.local_subprocess.package_rules == {"node": "lab.plugins.OnlyLab"}
    assert profile.local_subprocess.max_output_bytes == 99


@pytest.mark.parametrize(
    ("policy", "block", "cause"),
    [
        ({"package_install": {"ecosystems": []}}, {}, "ecosystems"),
        ({"package_install": {"timeout": 0}}, {}, "greater than 0"),
        ({"package_install": {"timeuot": 1}}, {}, "did you mean 'timeout'"),
        ({"package_install": True}, {}, "write package_install: {}"),
        ({"package_install": {"deny": {"pip": "a", "python": "b"}}}, {}, "mean the same"),
        ({}, {"package_installers": {"python": ["pip install"]}}, "separate entries"),
        ({}, {"package_installers": {"python": []}}, "package_installers.python"),
        ({}, {"package_installers": {"python": ["pip", ""]}}, "package_installers.python"),
        (
            {},
            {"package_installers": PIP, "package_rules": {"node": "a.B"}},
            "package_rules.node has no installer",
        ),
        ({}, {"shell": False}, "cannot enforce shell"),
        ({}, {"max_output_bytes": 0}, "max_output_bytes"),
    ],
)
def test_bad_keys_fail_at_load(app, local, policy, block, cause):
    with pytest.raises(ValidationError, match=cause):
        app.load(local.profile(policy, **block))


def test_installs_cannot_be_permitted_on_an_attached_environment(app):
    profile = {"type": "docker", "environment": "attached", "docker": {"attach_to": "x"}}

    with pytest.raises(ValidationError, match="environment: attached"):
        app.load(profile | {"policy": {"package_install": {}}})


@pytest.mark.parametrize(
    ("scope", "policy", "remedy"),
    [
        ("per_runtime", {}, "per_session to keep installs apart"),
        ("per_call", {}, "per_session to keep it"),
        ("per_session", {"network_egress": "deny"}, "mirror in the image"),
        ("per_session", {"fs_allow_write": ["/workspace"]}, "read-only"),
    ],
)
def test_start_up_warns_once_and_only_where_installs_are_permitted(app, logs, scope, policy, remedy):
    plain = {"type": "docker", "scope": scope, "docker": {}, "policy": policy}
    app.start(profiles={"plain": plain, "installing": plain | {"policy": policy | {"package_install": {}}}})

    tools.get_sandbox_tools()

    (warning,) = logs("ak.sandbox")
    assert "'installing'" in warning and remedy in warning


def test_other_spellings_mean_the_same(app):
    def load(policy, block):
        return (
            app.load({"type": "docker", "policy": policy | {"strict": False}, "docker": block})
            .profiles["default"]
            .model_dump()
        )

    casual = load(
        {"languages": "Python", "package_install": {"ecosystems": "Python, npm", "deny": {"pip": "a>=1,<2"}}},
        {"package_installers": {"Python": "pip install", "npm": "npm install --tag 'a b'"}},
    )

    assert casual == load(
        {
            "languages": ["python"],
            "package_install": {"ecosystems": ["python", "node"], "deny": {"python": ["a>=1,<2"]}},
        },
        {"package_installers": PIP | {"node": ["npm", "install", "--tag", "a b"]}},
    )


def test_a_bom_and_crlf_change_nothing(app, local):
    clean = app.load(local.profile({"package_install": {}}, package_installers=PIP)).model_dump()
    file = app.directory / "config.yaml"
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))

    assert AKConfig().sandbox.model_dump() == clean
