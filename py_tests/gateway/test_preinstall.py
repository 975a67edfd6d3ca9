"""The operator's packages, in every new sandbox."""

import logging

import pytest

from ak_sandbox.errors import SandboxConfigError, SandboxProvisionError
from lab.servers import wait_until

BOTH = {"python": ["lab-app"], "node": ["lab-app"]}
USE = "python -c 'import lab_app, lab_lib; print(lab_lib.VERSION)' && node -p 'typeof require(\"lab-app\")'"


@pytest.fixture(autouse=True)
def _packages(upstream):
    upstream.add_both("lab-lib", "1.0.0")
    upstream.add_both("lab-lib", "2.0.0", age=1)
    upstream.add_both("lab-app", "1.0.0", ["lab-lib"])


@pytest.mark.parametrize("warm_pool", [0, 1])
async def test_they_are_vetted_installed_and_put_down_to_the_conversation(
    app, gateway, docker, audit_log, desk, logs, warm_pool
):
    rules = {"min_release_age": "7d", "approver": "lab.plugins.Desk"}
    manager = gateway(rules, backend=docker, preinstall=BOTH, warm_pool=warm_pool, sandbox=audit_log.keys)
    wait_until(lambda: not warm_pool or "is warm" in str(logs("ak.sandbox.provider", logging.INFO)))

    result = await manager.execute(command=USE)

    assert (result.stdout.split()[0], result.exit_code, desk.asked) == ("1.0.0", 0, [])
    mine = [event for event in audit_log.events("install_packages") if event["ak_session_id"]]
    assert [(event["ecosystem"], event["preinstall"], len(event["installed"])) for event in mine] == [
        ("python", True, 2),
        ("node", True, 2),
    ]
    assert {event["sandbox_id"] for event in mine} == {manager.list_sessions()[0].sandbox_id}


async def test_they_need_no_permission_for_agents_to_install(app, bubblewrap, upstream, cache):
    block = {"package_registries": {"python": upstream.registries["python"]}, "package_cache_dir": str(cache)}
    manager = app.start(
        bubblewrap.profile({"network_egress": "deny"}, preinstall={"pip": "lab-app"}, **block)
    )

    assert (await manager.execute(code="import lab_app")).exit_code == 0


@pytest.mark.parametrize(
    ("rules", "block", "message"),
    [
        ({"deny": {"python": ["lab-lib"]}}, {}, "lab-lib"),
        ({}, {"package_rules": {"python": "lab.plugins.Crashing"}}, "rule Crashing"),
    ],
)
async def test_a_sandbox_is_not_handed_out_without_them(gateway, bubblewrap, rules, block, message):
    manager = gateway(rules, backend=bubblewrap, preinstall={"python": ["lab-app"]}, **block)

    with pytest.raises(SandboxProvisionError, match=f"preinstall.python failed.*{message}"):
        await manager.execute(command="true")

    assert bubblewrap.sandboxes() == set()


@pytest.mark.parametrize(
    ("rules", "preinstall"),
    [
        ({"deny": {"python": ["lab-app"]}}, BOTH),
        ({"allow": {"python": ["other"]}}, BOTH),
        ({}, {"python": ["https://mirror.example.com/x.whl"]}),
        ({}, {"ruby": ["rails"]}),
    ],
)
def test_what_the_rules_refuse_outright_is_a_config_error(gateway, bubblewrap, rules, preinstall):
    with pytest.raises((SandboxConfigError, ValueError), match=r"preinstall\.\w+ cannot be installed"):
        gateway(rules, backend=bubblewrap, preinstall=preinstall)


async def test_a_sandbox_that_is_replaced_gets_them_again(gateway, docker):
    manager = gateway(backend=docker, preinstall={"python": ["lab-app"]})
    await manager.execute(command="true")
    manager._config.profiles["default"].policy.fs_allow_write = ["/workspace"]

    result = await manager.execute(code="import lab_app")

    assert result.exit_code == 0 and "preinstalled packages are there again" in result.notice


@pytest.mark.parametrize("fault", ["reset", 503])
async def test_a_conversation_starts_while_the_registry_is_down(
    app, gateway, bubblewrap, upstream, logs, fault
):
    manager = gateway({"min_release_age": "7d"}, backend=bubblewrap, preinstall=BOTH)
    await manager.execute(command="true")
    upstream.faults["/"] = fault
    app.new_user()

    result = await manager.execute(command=USE)

    assert (result.exit_code, result.stdout.split()[0]) == (0, "1.0.0")
    assert "uses the pages that it last read" in str(logs("ak.sandbox.installs"))


@pytest.mark.parametrize(
    ("fault", "rules", "cause"), [(503, {"deny": {"python": ["lab-lib"]}}, "lab-lib"), (401, {}, "401")]
)
async def test_kept_pages_pass_by_no_rule_and_no_refused_login(
    app, gateway, bubblewrap, upstream, fault, rules, cause
):
    await gateway(backend=bubblewrap, preinstall={"python": ["lab-app"]}).execute(command="true")
    await app.close()
    upstream.faults["/"] = fault
    manager = gateway(rules, backend=bubblewrap, preinstall={"python": ["lab-app"]})

    with pytest.raises(SandboxProvisionError, match=cause):
        await manager.execute(command="true")
