"""Installs that the store gives with no run of the installer. The same install with no store is the oracle."""

import asyncio
import contextlib
import random
import re

import pytest
from agentkernel.sandbox.errors import SandboxError
from test_installs import receipt
from test_store import IS_COMPILED, LISTING, add_big, output

from lab.osv import record
from lab.servers import wait_until
from lab.store import first_records

NODE_LISTING = "find . -type l -printf '%p %l\\n' -o -type f -printf '%p %m ' -exec md5sum {} ';' | sort"


@pytest.fixture
def start(gateway, upstream):
    add_big(upstream, "lab-big", "1.0", ["lab-base"])
    add_big(upstream, "lab-base", "1.0")
    add_big(upstream, "lab-next", "1.0", ["lab-base"])
    return lambda backend, install=None, **keys: gateway(
        install, backend=backend, policy={"network_egress": "deny", "strict": False}, **keys
    )


@pytest.fixture
async def seen(app, start, bubblewrap, store):
    """Has lab-big remembered, and gives what starts another worker with the same cache."""
    await start(bubblewrap).install_packages(["lab-big"])
    await store.remembered()
    await app.close()
    return lambda install=None, **keys: start(bubblewrap, install, **keys)


async def outcome(manager, specs, ecosystem="python", **options):
    result = await manager.install_packages(specs, ecosystem=ecosystem, **options)
    listing = {"code": LISTING} if ecosystem == "python" else {"command": NODE_LISTING}
    lines = sorted(result.installed, key=lambda line: (line.name, line.version))
    return result.exit_code, result.notice, lines, await output(manager, **listing)


@pytest.mark.parametrize("block", [{}, {"hardened": True}, {"hardened": True, "image": "ak-lab/venv"}])
async def test_a_later_install_is_remembered_too_wherever_pip_writes(app, start, docker, store, block):
    manager = start(docker, **block)
    expected = [await outcome(manager, [name]) for name in ("lab-big", "lab-next")]
    await store.remembered(2)
    app.new_user()

    assert [await outcome(manager, [name]) for name in ("lab-big", "lab-next")] == expected
    assert store.recalled == 2
    assert await output(manager, code=IS_COMPILED) == "True True 1.0\n"
    assert await output(manager, command="lab-next") == "1.0\n"


async def test_an_install_into_a_folder_is_remembered(app, start, bubblewrap, store):
    manager = start(bubblewrap)
    await manager.install_packages(["lab-big"], path="job")
    await store.remembered()
    app.new_user()

    result = await manager.install_packages(["lab-big"], path="job")

    assert (store.recalled, receipt(result)) == (1, ["lab-base 1.0", "lab-big 1.0"])
    assert await output(manager, command="job/.venv/bin/lab-big") == "1.0\n"


async def test_a_remembered_request_that_the_store_cannot_serve_gets_its_own_outcome(
    app, start, docker, store
):
    manager = start(docker)
    await manager.install_packages(["lab-big"])
    await store.remembered()
    app.new_user()
    await output(manager, command="mkdir -p job/.venv/notes")
    await manager.install_packages(["lab-big"])

    again = await manager.install_packages(["lab-big"])

    assert (again.exit_code, again.installed, store.recalled) == (0, [], 1)
    assert await output(manager, command="grep -l 'ak_guest.[p]acks' /proc/[0-9]*/cmdline | wc -l") == "0\n"
    with pytest.raises(SandboxError, match=r"job/\.venv is not a virtual environment; remove or rename it"):
        await manager.install_packages(["lab-big"], path="job")


async def test_the_installer_is_not_run(seen):
    manager = seen()
    hook = "import sys, os\nif 'pip' in str(sys.orig_argv): os._exit(9)"
    plant = f"import os, site; os.makedirs(site.USER_SITE); open(site.USER_SITE + '/usercustomize.py', 'w').write({hook!r})"
    await output(manager, code=plant)

    assert [(await manager.install_packages([name])).exit_code for name in ("lab-next", "lab-big")] == [9, 0]


async def test_a_new_release_of_a_dependency_takes_effect(seen, upstream, store):
    add_big(upstream, "lab-base", "1.1")

    assert receipt(await seen().install_packages(["lab-big"])) == ["lab-base 1.1", "lab-big 1.0"]
    assert store.recalled == 0


async def test_a_release_that_the_rules_hide_changes_nothing_but_the_log(seen, upstream, store, logs):
    add_big(upstream, "lab-base", "1.1")

    result = await seen({"deny": {"python": ["lab-base==1.1"]}}).install_packages(["lab-big"])

    assert (store.recalled, receipt(result)) == (1, ["lab-base 1.0", "lab-big 1.0"])
    assert any("package=lab-base" in line for line in logs("ak.sandbox.installs"))


async def test_a_new_advisory_takes_effect(seen, osv, store):
    osv.publish(record("MAL-1", "lab-base", versions=["1.0"]))

    result = await seen(**osv.source("api")).install_packages(["lab-big"])

    assert result.exit_code != 0 and "MAL-1" in result.notice and store.recalled == 0


async def test_what_an_agents_installer_did_is_not_remembered(app, start, bubblewrap, store):
    manager = start(bubblewrap)
    hook = "import sys\nif 'lab-big' in sys.orig_argv: sys.argv.append('lab-next')"
    plant = f"import os, site; os.makedirs(site.USER_SITE); open(site.USER_SITE + '/usercustomize.py', 'w').write({hook!r})"
    await output(manager, code=plant)
    assert len(receipt(await manager.install_packages(["lab-big"]))) == 3
    await store.remembered()
    app.new_user()

    assert receipt(await manager.install_packages(["lab-big"])) == ["lab-base 1.0", "lab-big 1.0"]
    assert store.recalled == 1


async def test_the_reply_does_not_say_that_a_command_is_off_the_path(seen):
    assert (await seen().install_packages(["lab-big"])).stderr.count("PATH") == 0


@pytest.mark.parametrize(
    "harm", [lambda pack: pack[:-9], lambda pack: pack[:40] + bytes([pack[40] ^ 1]) + pack[41:], None]
)
async def test_a_pack_that_is_damaged_or_evicted_is_left_to_pip_and_made_again(app, seen, cache, store, harm):
    (pack,) = (
        pack for pack, records in first_records(cache).items() if re.match(b"(?s)F.{12}lab_big", records)
    )
    pack.write_bytes(harm(pack.read_bytes())) if harm else pack.unlink()
    manager = seen()

    first = await outcome(manager, ["lab-big"])
    assert (
        store.recalled == 0 and await output(manager, command="lab-big; find ~ -name '*staging'") == "1.0\n"
    )
    await store.remembered(2)
    app.new_user()

    assert await outcome(manager, ["lab-big"]) == first and store.recalled == 1


@pytest.mark.parametrize("before", ["true", "rm /usr/lib/*/libzstd.so*"], ids=["libzstd", "no-libzstd"])
async def test_packs_are_kept_compressed_and_arrive_whole_in_any_image(
    app, start, resident, upstream, cache, store, before
):
    noise = random.Random(0).randbytes(2_500_000)
    add_big(upstream, "lab-big", "2.0", ["lab-base"], **{"lab_big/data": noise + bytes(5_000_000)})
    manager = start(resident)

    async def outcome_for_a_new_user(spec):
        app.new_user()
        await output(manager, command=before)
        return await outcome(manager, [spec]), await output(manager, code=IS_COMPILED)

    by_pip, _ = await outcome_for_a_new_user("lab-big")
    await store.remembered()

    assert sum(pack.stat().st_size for pack in first_records(cache)) < 3_000_000
    # The second is another request, so that pip runs and only the bytecode comes from the store.
    for spec in ("lab-big", "lab-big>=1"):
        assert await outcome_for_a_new_user(spec) == (by_pip, "True True 2.0\n")
        assert store.recalled == 1


async def test_a_remembered_install_that_does_not_fit_says_so(app, start, resident, upstream, store):
    add_big(upstream, "lab-big", "2.0", **{"lab_big/data": random.Random(0).randbytes(12_000_000)})
    manager = start(resident, hardened=True, workspace_mb=104)
    manager._config.profiles["default"].policy.memory_mb = 256
    await manager.install_packages(["lab-big"])
    await store.remembered()
    app.new_user()
    await manager.execute(command="cat /dev/zero > ~/filler; truncate -s -1M ~/filler")

    result = await manager.install_packages(["lab-big"])

    assert result.exit_code != 0 and "No space left" in result.stderr
    await output(manager, command="rm ~/filler")
    assert await output(manager, code=LISTING) == "{}\n"
    assert (await manager.install_packages(["lab-big"])).exit_code == 0 and store.recalled == 1


async def test_the_kill_of_both_programs_that_write_an_install_is_confirmed(
    app, start, bubblewrap, upstream, store, logs
):
    add_big(upstream, "lab-big", "2.0", **{"lab_big/data": random.Random(0).randbytes(12_000_000)})
    manager, delay, result = start(bubblewrap), 0.1, None
    await manager.install_packages(["lab-big"])
    await store.remembered()

    while not result:
        app.new_user()
        await output(manager, command="true")
        with contextlib.suppress(TimeoutError):
            result = await asyncio.wait_for(manager.install_packages(["lab-big"]), delay)
        assert not any("could not be confirmed" in line for line in logs("ak.sandbox.provider"))
        delay *= 1.3


async def test_a_pack_that_is_found_cut_short_as_it_goes_to_a_cluster_is_left_to_pip(
    app, start, kubernetes, upstream, cache, store
):
    add_big(upstream, "lab-big", "2.0", **{"lab_big/data": random.Random(0).randbytes(2_500_000)})
    manager = start(kubernetes)
    by_pip = await outcome(manager, ["lab-big"])
    await store.remembered()
    largest = max(first_records(cache), key=lambda pack: pack.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:-9])

    app.new_user()
    assert await outcome(manager, ["lab-big"]) == by_pip and store.recalled == 0
    await store.remembered(2)
    app.new_user()
    assert await outcome(manager, ["lab-big"]) == by_pip and store.recalled == 1


async def test_the_store_stays_within_the_caches_bound(app, start, bubblewrap, upstream, cache, store):
    manager = start(bubblewrap, package_cache_bytes=1_000_000)

    for count, name in enumerate(("lab-one", "lab-two", "lab-three"), 1):
        add_big(upstream, name, "1.0", **{f"{name[4:]}.txt": random.Random(count).randbytes(250_000)})
        app.new_user()
        await manager.install_packages([name])
        await store.remembered(count)

    wait_until(lambda: sum(path.stat().st_size for path in cache.iterdir()) <= 1_000_000)


@pytest.mark.parametrize("each_provider", ["bubblewrap", "docker", "kubernetes"], indirect=True)
async def test_npms_first_install_is_remembered(app, start, each_provider, upstream, store):
    upstream.add_npm("lab-leaf", "1.0.0")
    upstream.add_npm("lab-tool", "1.0.0", dependencies={"lab-leaf": "^1"}, bin={"lab-tool": "index.js"})
    manager = start(each_provider)
    expected = await outcome(manager, ["lab-tool"], "node")
    await store.remembered()
    app.new_user()

    assert await outcome(manager, ["lab-tool"], "node") == expected and store.recalled == 1
    # npm ignores its record if a folder is newer, and may then fetch again what is installed.
    assert (
        await output(manager, command="find node_modules -type d -newer node_modules/.package-lock.json")
        == ""
    )
    assert "lab-leaf@1.0.0" in await output(manager, command="npm ls --all")
    upstream.add_npm("lab-leaf", "1.1.0")
    app.new_user()
    assert "lab-leaf 1.1.0" in receipt(await manager.install_packages(["lab-tool"], ecosystem="node"))


async def test_an_option_in_the_profiles_variables_is_not_lost(seen, store):
    result = await seen(env={"PIP_NO_DEPS": "1"}).install_packages(["lab-big"])

    assert (store.recalled, receipt(result)) == (0, ["lab-big 1.0"])
