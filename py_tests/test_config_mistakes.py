"""A restriction that the operator wrote either holds or stops the start-up."""

import textwrap
from importlib import metadata

import pytest
from agentkernel.core.config import AKConfig
from agentkernel.sandbox import ExecutionManager
from agentkernel.sandbox.errors import SandboxConfigError
from pydantic import ValidationError

from lab.app import reset_host

MIRROR = 'package_registries: {python: "https://mirror.example.com/simple/"}'


@pytest.fixture
def load(app):
    def load(text, enabled="requires-ak-sandbox"):
        """`text` follows `enabled`, so it starts on line 3."""
        app.directory.mkdir(exist_ok=True)
        body = textwrap.indent(textwrap.dedent(text).strip("\n"), "  ")
        (app.directory / "config.yaml").write_text(f"sandbox:\n  enabled: {enabled}\n{body}\n")
        reset_host()
        return AKConfig.get().sandbox

    return load


def profile(*lines, kind="docker"):
    """A profile whose own `lines` start on line 6."""
    return "\n".join(["profiles:", "  default:", f"    type: {kind}", *(f"    {line}" for line in lines)])


def refusal(load, text, **options):
    with pytest.raises(ValidationError) as raised:
        load(text, **options)
    (error,) = raised.value.errors()
    return f"{'.'.join(map(str, error['loc']))}: {error['msg']}"


DROPPED_RESTRICTIONS = [
    (profile("policy:", "  network_egres: deny"), "policy.network_egres", 7, "did you mean 'network_egress'"),
    (profile("policy: {networkEgress: deny}"), "policy.networkEgress", 6, "did you mean 'network_egress'"),
    (profile("policy:", "  langauges: []"), "policy.langauges", 7, "did you mean 'languages'"),
    (profile("network_egress: deny"), "default.network_egress", 6, "it belongs in a profile's policy"),
    (profile("limits: {memory_mb: 64}"), "default.limits", 6, "unknown key"),
    (profile("identity: {mod: user}"), "identity.mod", 6, "did you mean 'mode'"),
    (profile("policy:", "  network_allow: [a.example.com]"), "policy.network_allow", 7, "set network_egress: allowlist"),
    (profile("policy: {network_egress: deny}", "policy: {timeout: 5}"), "default.policy", 7, "also on line 6"),
    (profile("policy:", "  memory_mb:"), "policy.memory_mb", 7, "has no value"),
    (profile("policy:", "  package_install:", "    allow:"), "package_install.allow", 8, "[] permits none"),
    (profile("policy:", "  package_install:", "    allow: {}"), "package_install.allow", 8, "[] permits none"),
    (profile("policy: {languages: null}"), "policy.languages", 6, "languages: [] to permit none"),
    (profile("params: {image: a}"), "default.params", 6, "move these keys under docker"),
    (profile("docker: {}", "kubernetes: {network_policy: true}"), "default.kubernetes", 7, "reads only its docker"),
    (profile("docker: {image: a}", kind="docker."), "default.type", 5, "did you mean 'docker'"),
    ("type: docker\npolicy: {network_egress: deny}", "sandbox.policy", 4, "it belongs in a profile"),
    ("agent: [analyst]", "sandbox.agent", 3, "did you mean 'agents'"),
    ("scope: per_call\n" + profile("docker: {}"), "sandbox.scope", 3, "no profile uses this key"),
    (profile("policy:", "  package_install:", "    deny: {python: [a]}"), "profiles.default", 8, "set package_registries.python"),
    (profile("policy: {package_install: {approver_timeout: 5}}"), "approver_timeout", 6, "set approver"),
    (profile("policy: {network_egress: deny}", "docker:", "  network: mine"), "profiles.default", 8, "has no effect"),
    (profile("docker:", "  package_advisories: /var/lib/osv"), "default.docker", 7, "set package_registries"),
    (profile("docker:", "  inherit_env: [A]"), "default.docker", 7, "cannot enforce inherit_env"),
    (profile("policy:", "  network_egress: denied"), "policy.network_egress", 7, "allow|deny|allowlist"),
    (profile("policy:", "  <<: {network_egress: deny}", "  <<: {timeout: 5}"), "policy.<<", 6, "also on line 7"),
    (profile("policy:", "  package_install:", "    allow: {node: [a]}"), "profiles.default", 8, "set ecosystems"),
    (profile("docker: {network_mode: none}"), "docker.network_mode", 6, "unknown key"),
    (profile("policy: {allow_network: false}"), "policy.allow_network", 6, "unknown key"),
    (profile("policy: {internet: false}"), "policy.internet", 6, "unknown key"),
    (profile("policy: {mem_limit: 1g}"), "policy.mem_limit", 6, "unknown key"),
    (profile("policy: {network: none}"), "policy.network", 6, "did you mean 'network_egress'"),
    (profile("kubernetes: {namespce: a}", kind="kubernetes"), "kubernetes.namespce", 6, "did you mean 'namespace'"),
    ("type: docker\n" + profile(kind="local_subprocess"), "sandbox.type", 3, "no profile uses this key"),
]  # fmt: skip


@pytest.mark.parametrize("enabled", ["requires-ak-sandbox", "true"])
@pytest.mark.parametrize(("text", "key", "line", "mend"), DROPPED_RESTRICTIONS)
def test_a_restriction_that_would_be_dropped_does_not_load(load, text, key, line, mend, enabled):
    said = refusal(load, text, enabled=enabled)

    assert f"{key}: " in said and f"config.yaml, line {line})" in said and mend in said, said


@pytest.mark.parametrize(
    ("text", "key"),
    [
        (profile("docker: {}", "colour: blue"), "default.colour"),
        (profile("docker: {}", "policy: {network_allow: []}"), "policy.network_allow"),
        (profile("docker: {}", "e2b: {template: old}"), "default.e2b"),
        (profile("docker:", "  attach_to:"), "docker.attach_to"),
        (profile("docker: {}") + "\nbroker: {retries: 3}", "broker.retries"),
        (profile("docker: {}") + "\nbroker: {queue: {type: nats, nats: {uri: a}}}", "broker.queue"),
    ],
)
def test_a_stale_key_is_a_warning_only_in_a_config_for_the_stock_host(load, logs, text, key):
    with pytest.raises(ValidationError, match=key):
        load(text)
    with pytest.raises(ValidationError, match=key):
        load(f"{text}\ndeployment: ours", enabled="true")

    load(text, enabled="true")
    ExecutionManager.get()

    assert any(key in warning and "line" in warning for warning in logs("ak.sandbox"))


def test_a_variable_is_named_in_place_of_a_line(load, monkeypatch):
    monkeypatch.setenv(variable := "AK_SANDBOX__PROFILES__DEFAULT__POLICY__NETWORK_EGRES", "deny")

    assert f"(variable {variable})" in refusal(load, profile("docker: {}"))


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("AK_SANDBOX__PROFILES__DEFAULT__POLICY", '{"network_egres": "deny"}'),
        ("AK_SANDBOX__POLICY__NETWORK_EGRESS", "deny"),
        ("AK_SANDBOX_PROFILES__DEFAULT__POLICY__NETWORK_EGRESS", "deny"),
    ],
)
@pytest.mark.parametrize("is_in_a_file", [False, True], ids=["environment", ".env"])
def test_a_variable_that_would_be_dropped_is_named(
    load, monkeypatch, tmp_path, variable, value, is_in_a_file
):
    monkeypatch.chdir(tmp_path)
    if is_in_a_file:
        (tmp_path / ".env").write_text(f"{variable}='{value}'")
    else:
        monkeypatch.setenv(variable, value)

    assert f"variable {variable}" in refusal(load, profile("docker: {}"))


@pytest.mark.parametrize(
    ("text", "key", "value"),
    [
        (profile("policy: {network_egress: allowlist, network_allow: [a.example.com]}"), "POLICY__NETWORK_EGRESS", "deny"),
        (profile("docker: {image: a}", "kubernetes: {image: a}"), "TYPE", "kubernetes"),
    ],
)  # fmt: skip
def test_a_variable_may_leave_keys_of_the_file_unused(load, monkeypatch, text, key, value):
    monkeypatch.setenv(f"AK_SANDBOX__PROFILES__DEFAULT__{key}", value)

    loaded = load(text).profiles["default"]

    assert value in (loaded.type, loaded.policy.network_egress)


@pytest.mark.parametrize(
    ("beside", "is_ours"),
    [
        ("policy: {network_egress: deny}", True),
        ("profiles: {default: {policy: {package_install: {}}}}", True),
        ("sandbox.profiles.default.policy.network_egress: deny", True),
        ("policy: {refunds: 30, timeout: 5}", False),
        ("x-unused: &sealed {network_egress: deny}", False),
        ("policy: &reused {network_egress: deny}", False),
    ],
)
def test_a_restriction_beside_the_sandbox_block_does_not_load(load, app, beside, is_ours):
    load(profile("docker: {}"))
    file = app.directory / "config.yaml"
    file.write_text(f"{beside}\n{file.read_text()}" + "      policy: {<<: *reused}" * ("&reused" in beside))
    reset_host()

    if is_ours:
        with pytest.raises(ValidationError, match="on line 1"):
            AKConfig.get()
    else:
        assert AKConfig.get().sandbox.enabled


def test_a_second_sandbox_block_does_not_replace_the_first(load, app):
    load(profile("policy: {network_egress: deny}"))
    with (app.directory / "config.yaml").open("a") as file:
        file.write("sandbox: {enabled: true, type: docker, docker: {}}\n")
    reset_host()

    with pytest.raises(ValidationError, match="also on line 1"):
        AKConfig.get()


def test_what_yaml_and_the_host_permit_still_loads(load, logs):
    config = load("""
        profiles:
          default: &base
            type: docker
            policy: {memory_mb: null, network_allow: [], network_egress: deny}
            params: {}
            docker: {attach_to: null, env: {allow: a, policy: b}}
          other: {<<: *base, policy: {timeout: 5}}
    """)
    ExecutionManager.get()

    assert (config.profiles["other"].policy.timeout, logs("ak.sandbox")) == (5, [])


def test_a_sandbox_that_is_switched_off_is_not_checked(load):
    assert not load("polcy: {}", enabled="false").enabled


def test_a_key_that_another_partys_provider_would_drop_stops_the_start_up(load):
    kind = "agentkernel.sandbox.providers.docker.DockerSandboxProvider"

    with pytest.raises((ValidationError, SandboxConfigError), match="ignores hardened"):
        load(profile("params: {hardened: true}", kind=kind))
        ExecutionManager.get()


def test_a_source_of_advisories_switches_them_on(load):
    config = load(
        profile("policy: {package_install: {}}", "docker:", f"  {MIRROR}", "  package_advisories: /osv")
    )

    assert config.profiles["default"].policy.package_install.advisories.block == "high"


@pytest.mark.parametrize(
    ("enabled", "problem"),
    [
        ("requires-ak-sandbox>=0.3", None),
        ("requires-ak-sandbox >= 0.2.9", None),
        ("requires-ak-sandbox>=0.10", "needs ak-sandbox 0.10 or later"),
        ("requires-ak-sandbox==0.3", "write requires-ak-sandbox"),
    ],
)
def test_enabled_may_name_a_least_version(load, enabled, problem):
    if problem is None:
        assert load(profile(), enabled=enabled).enabled is True
    else:
        assert problem in refusal(load, profile(), enabled=enabled)


def test_installing_never_downgrades_the_host():
    (host,) = (line for line in metadata.requires("ak-sandbox") if line.startswith("agentkernel"))

    assert "<" not in host
