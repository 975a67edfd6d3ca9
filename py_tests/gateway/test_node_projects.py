"""Lock files, bundles and pnpm, as projects that were made elsewhere have them."""

import asyncio
import json
from pathlib import Path

import pytest
from agentkernel.sandbox.errors import SandboxTimeoutError
from test_installs import blocked, receipt

from lab import installers
from lab.servers import wait_until

ALLOW = {"allow": {"node": ["lab-*"]}}
AGE = {"min_release_age": "7d"}


async def install(manager, *specs):
    return await manager.install_packages(list(specs), ecosystem="node")


async def shell(manager, command):
    return (await manager.execute(command=command)).stdout


def lock_file(root, entries):
    listed = {f"node_modules/{name}": entry for name, entry in entries.items()}
    return {"lockfileVersion": 3, "packages": {"": root, **listed}}


async def plant(manager, wanted, entry):
    """Gives the workspace a project that needs `lab-lib`."""
    root = {"dependencies": {"lab-lib": wanted}}
    await manager.upload("package.json", json.dumps(root).encode())
    await manager.upload("package-lock.json", json.dumps(lock_file(root, {"lab-lib": entry})).encode())


@pytest.mark.parametrize("path", ["/files/lab-lib-1.0.0.tgz", "/blobs/0a1b?cache=0"])
async def test_a_lock_file_may_have_any_registrys_paths(gateway, upstream, path):
    upstream.add_npm("lab-lib", "1.0.0")
    upstream.add_npm("lab-app", "1.0.0")
    manager = gateway()
    await plant(manager, "^1", upstream.lock_entry("lab-lib", "1.0.0") | {"resolved": upstream.url + path})

    assert receipt(await install(manager, "lab-app")) == ["lab-app 1.0.0", "lab-lib 1.0.0"]


async def test_what_is_locked_by_a_tag_stays(gateway, upstream):
    for name, version in [("lab-lib", "1.0.0"), ("lab-lib", "2.0.0"), ("lab-app", "1.0.0")]:
        upstream.add_npm(name, version)
    manager = gateway(ALLOW)
    entry = upstream.lock_entry("lab-lib", "1.0.0", upstream.registries["node"])
    await plant(manager, "latest", entry)

    assert receipt(await install(manager, "lab-app")) == ["lab-app 1.0.0", "lab-lib 1.0.0"]


@pytest.mark.parametrize("ending", [SandboxTimeoutError, asyncio.CancelledError])
async def test_a_project_that_is_cut_short_has_its_lock_file_as_it_was(gateway, upstream, ending):
    upstream.add_npm("lab-lib", "1.0.0")
    stuck = {"python": ["true"], "node": ["sh", "-c", "echo half > package-lock.json; sleep 600"]}
    manager = gateway({"timeout": 8} if ending is SandboxTimeoutError else {}, package_installers=stuck)
    await plant(manager, "^1", upstream.lock_entry("lab-lib", "1.0.0"))
    lock = Path(manager.list_sessions()[0].sandbox_id, "package-lock.json")
    before = lock.read_text()

    call = asyncio.create_task(manager.install_project())
    await asyncio.to_thread(wait_until, lambda: lock.read_text() != before)
    if ending is asyncio.CancelledError:
        call.cancel()
    with pytest.raises(ending):
        await call

    assert lock.read_text() == before and list(lock.parent.glob(".venv/ak-sandbox/install-*")) == []


async def test_an_older_nested_copy_is_named_beside_one_that_is_wanted_by_a_tag(gateway, upstream, audit_log):
    for version, age in [("1.0.0", 30), ("1.1.0", 1), ("2.0.0", 30)]:
        upstream.add_npm("lab-lib", version, age=age)
    upstream.add_npm("lab-old", "1.0.0", dependencies={"lab-lib": "^1"})
    upstream.add_npm("lab-app", "1.0.0", dependencies={"lab-lib": "latest", "lab-old": "1"})

    await install(gateway(AGE, sandbox=audit_log.keys), "lab-app")

    (event,) = audit_log.events("package_blocked")
    assert "1.1.0 hidden by min_release_age (7d), so 1.0.0 was installed" in event["reason"]


async def test_a_hidden_release_in_a_lock_file_is_blamed_on_it(gateway, upstream):
    upstream.add_npm("lab-lib", "1.0.0")
    upstream.add_npm("lab-lib", "1.1.0", age=1)
    upstream.add_npm("lab-app", "1.0.0")
    manager = gateway(AGE)
    await plant(
        manager, "^1", upstream.lock_entry("lab-lib", "1.1.0", upstream.registries["node"].rstrip("/"))
    )

    assert "lock file" in blocked(await install(manager, "lab-app"))


async def test_an_upgrade_that_a_rule_kept_back_is_named(gateway, upstream):
    upstream.add_npm("lab-lib", "1.0.0")
    upstream.add_npm("lab-lib", "1.0.1", age=1)
    manager = gateway(AGE)

    pinned, upgraded = [await install(manager, spec) for spec in ("lab-lib@1.0.0", "lab-lib@latest")]

    assert pinned.notice is None and "1.0.1 hidden by min_release_age" in upgraded.notice


async def test_a_denied_optional_peer_that_is_not_needed_gives_no_notice(gateway, upstream):
    upstream.add_npm("peer", "1.0.0")
    meta = {"peer": {"optional": True}}
    upstream.add_npm("lab-app", "1.0.0", peerDependencies={"peer": "1"}, peerDependenciesMeta=meta)
    manager = gateway({"deny": {"node": ["peer"]}}, **installers.block(node=installers.argv("npm-oldest")))

    result = await install(manager, "lab-app")

    assert (receipt(result), result.notice) == (["lab-app 1.0.0"], None)


async def test_a_bundled_folder_installs_and_its_skipped_script_is_named(gateway, upstream):
    inner = {"name": "inner", "version": "1.0.0", "scripts": {"postinstall": "false"}}
    members = {"node_modules/inner/package.json": json.dumps(inner)}
    needs = {"dependencies": {"inner": "file:vendor/inner"}, "bundleDependencies": ["inner"]}
    upstream.add_npm("lab-app", "1.0.0", members=members, **needs)

    result = await install(gateway(), "lab-app")

    assert (
        receipt(result) == ["inner 1.0.0", "lab-app 1.0.0"] and "inner: its install script" in result.notice
    )


@pytest.mark.parametrize(("target", "is_served"), [("tool", True), ("../tool", False)])
async def test_a_shrinkwrap_may_link_only_inside_its_package(gateway, upstream, target, is_served):
    needs = {"devDependencies": {"tool": f"file:{target}"}}
    wrap = lock_file(needs, {"tool": {"resolved": target, "link": True}})
    wrap["packages"][target] = {"version": "1.0.0", "dev": True}
    members = {"npm-shrinkwrap.json": json.dumps(wrap)}
    upstream.add_npm("lab-app", "1.0.0", members=members, _hasShrinkwrap=True, **needs)

    result = await install(gateway(), "lab-app")

    assert (result.exit_code == 0, "outside the registry" not in (result.notice or "")) == (
        is_served,
        is_served,
    )


async def test_pnpm_runs_scripts_where_they_are_permitted(gateway, upstream, pnpm):
    upstream.add_npm("lab-app", "1.0.0", scripts={"postinstall": "echo ran > mark"})
    manager = gateway({"install_scripts": True}, **installers.block(node=pnpm))

    assert receipt(await install(manager, "lab-app")) == ["lab-app 1.0.0"]
    assert await shell(manager, "cat node_modules/lab-app/mark") == "ran\n"


async def test_pnpm_gets_all_that_it_has_locked_from_the_gateway_again(gateway, upstream, pnpm):
    chain = ["lab-app", *(f"dep-{number}" for number in range(40))]
    for name, needed in zip(chain, [*chain[1:], None], strict=True):
        upstream.add_npm(name, "1.0.0", dependencies={needed: "^1"} if needed else {})
    manager = gateway(ALLOW, **installers.block(node=pnpm))
    await install(manager, "lab-app")
    for name in [*chain[1:], "lab-two", "lab-three"]:
        upstream.add_npm(name, "1.1.0")

    beside = await install(manager, "lab-two")
    await shell(manager, "rm -rf node_modules")
    afresh = await install(manager, "lab-three")

    assert "lab-two 1.1.0" in receipt(beside) and len(receipt(afresh)) == 43
    assert (beside.notice, afresh.notice) == (None, None)


@pytest.mark.parametrize(
    ("path", "text"), [(".npmrc", "@s:registry={}"), ("pnpm-workspace.yaml", "registries:\n  '@s': {}\n")]
)
async def test_a_scopes_planted_registry_is_no_way_round_for_pnpm(gateway, upstream, pnpm, path, text):
    upstream.add_npm("@s/bad", "1.0.0")
    upstream.add_npm("lab-app", "1.0.0", dependencies={"@s/bad": "*"})
    manager = gateway({"deny": {"node": ["@s/bad"]}}, **installers.block(node=pnpm))
    await manager.upload(path, text.format(upstream.registries["node"]).encode())

    assert "package_install.deny" in blocked(await install(manager, "lab-app"))
