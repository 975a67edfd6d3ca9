"""The store's bytecode, and the files of installs that use it. pip alone is the oracle."""

import io
import json
import py_compile
import random
import zipfile
from pathlib import Path

import pytest

from lab import packages
from lab.servers import wait_until
from lab.store import first_records

# Every file of every lab package, with what pip has recorded. Bytecode is left out.
LISTING = """
import glob, hashlib, json, os, site, sysconfig
found = {}
for root in {site.USER_BASE, sysconfig.get_path('purelib'), sysconfig.get_path('scripts'), sysconfig.get_path('data') + '/share'}:
    for path in glob.glob(root + '/**/*', recursive=True):
        if 'lab' in path.removeprefix(root) and '/pip/' not in path and '__pycache__' not in path and os.path.isfile(path):
            lines = [line for line in open(path, 'rb') if b'__pycache__' not in line]
            found[path] = [oct(os.stat(path).st_mode), hashlib.sha256(b''.join(lines)).hexdigest()]
print(json.dumps(found, sort_keys=True))
"""
# Whether a module's bytecode is there, and is taken as it is.
IS_COMPILED = """
import importlib.util, os
spec = importlib.util.find_spec('lab_big')
written = os.path.exists(spec.cached) and os.stat(spec.cached).st_ino
import lab_big
print(written == os.stat(spec.cached).st_ino, lab_big.where() == spec.origin, lab_big.VERSION)
"""


def modules(name, version, **more):
    """Enough files for a wheel to be worth unpacking."""
    module = name.replace("-", "_")
    where = "def where():\n    return where.__code__.co_filename\ndef main():\n    print(VERSION)\n"
    return {
        f"{module}/__init__.py": f"VERSION = {version!r}\n{where}",
        **{f"{module}/part_{number}/v{version[0]}.py": f"N = {number}" for number in range(45)},
        **more,
    }


def add_big(upstream, name, version, requires=(), **more):
    module = name.replace("-", "_")
    info, data = f"{module}-{version}.dist-info", f"{module}-{version}.data"
    files = modules(name, version) | {
        f"{module}/broken.py": "print 'old'",
        f"{module}/tests/__init__.py": "",
        f'{module}/dätä, "odd".txt': "text",
        f"{info}/entry_points.txt": f"[console_scripts]\n{name} = {module}:main\n",
        f"{data}/scripts/{name}-tool": "#!python\nprint('tool')",
        f"{data}/data/share/{name}.txt": "shared",
        "lab_common/owner.py": f"OWNER = {name!r}",
    }
    filename, content = packages.wheel(name, version, requires, files | more)
    buffer = io.BytesIO(content)
    with zipfile.ZipFile(buffer, "a", zipfile.ZIP_DEFLATED) as wheel:
        # It is executable, and the wheel's own RECORD leaves it out.
        entry = zipfile.ZipInfo(f"{module}/bin/helper")
        entry.external_attr = 0o100755 << 16
        wheel.writestr(entry, "#!/bin/sh\n")
    return upstream.list_file(name, filename, buffer.getvalue())


@pytest.fixture
def start(gateway, upstream):
    for version in ("1.0", "2.0"):
        add_big(upstream, "lab-big", version, ["lab-base", "lab-small"])
    add_big(upstream, "lab-base", "1.0")
    upstream.add_wheel("lab-small", "1.0", ["lab-base"], files={"lab_common/owner.py": "OWNER = 'small'"})
    upstream.add_wheel("lab-last", "1.0", ["lab-big"], files={"lab_common/owner.py": "OWNER = 'last'"})
    return lambda backend, install=None, **keys: gateway(
        install, backend=backend, policy={"network_egress": "deny", "strict": False}, **keys
    )


async def output(manager, **program):
    result = await manager.execute(**program)
    assert result.exit_code == 0, result
    return result.stdout


def stored(cache):
    """How many wheels have been compiled."""
    return sum(records[:1] == b"B" for records in first_records(cache).values())


@pytest.mark.parametrize("each_provider", ["bubblewrap", "docker", "kubernetes"], indirect=True)
async def test_the_outcome_is_pips_own_at_every_step(app, start, each_provider, store):
    async def history(manager):
        steps = []
        for specs in (["lab-big==1.0", "lab-last"], ["lab-big==2.0"]):
            result = await manager.install_packages(specs)
            files = json.loads(await output(manager, code=LISTING))
            steps.append(
                (result.exit_code, result.notice, result.installed, result.stdout.splitlines()[-1], files)
            )
        steps.append(await output(manager, command="lab-big && pip check"))
        await output(
            manager, command="pip uninstall -qy --break-system-packages lab-big lab-base lab-small lab-last"
        )
        return [*steps, await output(manager, code=LISTING)]

    expected = await history(start(each_provider, package_store=False))
    await app.close()
    manager = start(each_provider)
    first = await history(manager)
    await store.remembered()
    app.new_user()

    assert first == expected and len(expected[0][-1]) > 100 and expected[-1] == "{}\n"
    assert await history(manager) == expected and store.recalled == 1


@pytest.mark.parametrize("block", [{}, {"hardened": True}, {"hardened": True, "image": "ak-lab/venv"}])
async def test_a_second_sandbox_gets_bytecode_that_the_first_could_not_touch(
    app, start, docker, cache, block
):
    manager = start(docker, **block)
    # With a spare core the first install would compile too.
    manager._config.profiles["default"].policy.cpu = 1
    await manager.install_packages(["lab-big"])
    first = await output(manager, code=IS_COMPILED)
    await output(manager, code="import lab_big; open(lab_big.__file__, 'a').write('VERSION = 0')")
    await output(manager, code="import lab_big")
    wait_until(lambda: stored(cache) == 2)
    app.new_user()

    await manager.install_packages(["lab-big>=1"])

    assert (first, await output(manager, code=IS_COMPILED)) == ("False True 2.0\n", "True True 2.0\n")
    tests = "import lab_big, os; print(os.listdir(lab_big.__path__[0] + '/tests')); import lab_big.tests"
    assert await output(manager, code=tests) == "['__init__.py']\n"


@pytest.mark.parametrize("block", [{"hardened": True}, {"workspace_mb": 200}])
async def test_a_wheel_that_fits_an_agents_sandbox_under_a_memory_limit_is_stocked(
    app, start, docker, upstream, store, block
):
    add_big(upstream, "lab-big", "3.0", **{"lab_big/table.bin": random.Random(0).randbytes(30 << 20)})
    manager = start(docker, **block)
    manager._config.profiles["default"].policy.memory_mb = 256
    assert (await manager.install_packages(["lab-big"])).exit_code == 0
    await store.remembered()
    app.new_user()

    await manager.install_packages(["lab-big"])

    assert (store.recalled, await output(manager, code=IS_COMPILED)) == (1, "True True 3.0\n")


async def test_todays_rules_hold_for_what_the_store_has(app, start, bubblewrap, cache):
    await start(bubblewrap).install_packages(["lab-big"])
    wait_until(lambda: stored(cache) == 2)
    await app.close()

    result = await start(bubblewrap, {"deny": {"python": ["lab-base"]}}).install_packages(["lab-big"])

    assert result.exit_code != 0 and "lab-base" in result.notice and result.installed == []


@pytest.mark.parametrize(
    ("install", "block"),
    [
        ({}, {"package_installers": {"python": ["pip", "install", "--no-deps"], "node": ["npm"]}}),
        ({"install_scripts": True}, {}),
        ({}, {"env": {"PYTHONDONTWRITEBYTECODE": "1"}}),
    ],
)
async def test_where_the_store_does_not_apply_the_install_itself_compiles(start, bubblewrap, install, block):
    manager = start(bubblewrap, install, **block)

    await manager.install_packages(["lab-big"])

    assert await output(manager, code=IS_COMPILED) == "True True 2.0\n"


@pytest.mark.parametrize("path", ["../../../../../workspace/lab-escaped", "/workspace/lab-escaped"])
async def test_a_wheels_path_cannot_leave_its_folder(start, bubblewrap, upstream, path):
    add_big(upstream, "lab-evil", "1.0", **{path: "x"})
    manager = start(bubblewrap)

    result = await manager.install_packages(["lab-evil"])

    assert result.exit_code != 0 and await output(manager, command="ls /workspace") == ""


async def test_a_package_that_does_not_fit_is_not_left_half_there(start, docker, upstream):
    filename, content = packages.wheel("lab-huge", "1.0", files=modules("lab-huge", "1.0"))
    buffer = io.BytesIO(content)
    with zipfile.ZipFile(buffer, "a", zipfile.ZIP_DEFLATED) as wheel:
        wheel.writestr("lab_huge/zeros", bytes(120 << 20))
    upstream.list_file("lab-huge", filename, buffer.getvalue())
    manager = start(docker, hardened=True, workspace_mb=104)
    manager._config.profiles["default"].policy.memory_mb = 256

    result = await manager.install_packages(["lab-huge", "lab-base"])

    assert result.exit_code != 0 and "No space left" in result.stderr
    assert result.installed == [] and await output(manager, code=LISTING) == "{}\n"
    assert (await manager.install_packages(["lab-big"])).exit_code == 0


async def test_a_failed_install_takes_nothing_that_was_there(start, bubblewrap, upstream):
    def add_corrupt(name, version):
        files = modules("lab-big", version) | {"lab_big/bad.py": "GOOD = 1"}
        filename, content = packages.wheel(name, version, files=files)
        upstream.list_file(name, filename, content.replace(b"GOOD", b"EVIL"))

    add_corrupt("lab-big", "3.0")
    add_corrupt("lab-twin", "3.0")
    manager = start(bubblewrap)
    await manager.install_packages(["lab-big==2.0"])
    before = json.loads(await output(manager, code=LISTING))

    for spec in ("lab-big==3.0", "lab-twin"):
        assert (await manager.install_packages([spec])).exit_code != 0
        after = json.loads(await output(manager, code=LISTING))
        assert {path: after.get(path) for path in before} == before and "twin" not in str(after)


async def test_bytecode_that_a_wheel_brings_does_not_stand_for_its_source(
    start, bubblewrap, upstream, tmp_path
):
    (source := tmp_path / "stale.py").write_text("N = 'stale'")
    stale = Path(py_compile.compile(source, invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH))
    add_big(
        upstream,
        "lab-odd",
        "1.0",
        **{"lab_odd/stale.py": "N = 1", f"lab_odd/__pycache__/{stale.name}": stale.read_bytes()},
    )
    manager = start(bubblewrap)

    await manager.install_packages(["lab-odd"])

    assert await output(manager, code="from lab_odd.stale import N; print(N)") == "1\n"


async def test_of_two_wheels_with_one_module_the_import_has_the_files_own(
    app, start, bubblewrap, upstream, cache
):
    add_big(upstream, "lab-one", "1.0")
    add_big(upstream, "lab-two", "1.0", ["lab-one"])
    manager = start(bubblewrap)
    await manager.install_packages(["lab-one"])
    wait_until(lambda: stored(cache) == 1)
    app.new_user()
    await manager.install_packages(["lab-two"])
    # Both copies have one size, and this gives them one second too.
    same_second = """
import importlib.util, os
spec = importlib.util.find_spec('lab_common.owner')
if os.path.exists(spec.cached):
    os.utime(spec.origin, (int.from_bytes(open(spec.cached, 'rb').read()[8:12], 'little'),) * 2)
from lab_common.owner import OWNER
print(OWNER)
"""

    assert await output(manager, code=same_second) == "lab-two\n"
