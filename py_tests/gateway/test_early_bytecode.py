"""Bytecode that a sandbox compiles while pip installs. Python's own compiler is the oracle."""

import asyncio
import json
import os

import pytest
from test_store import add_big, output, stored

from lab.backends import docker_cli, started
from lab.servers import wait_until

pytestmark = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="there is no spare core")

# Each lab module that has bytecode, and whether that is what Python would make of its source.
BYTECODE = """
import glob, importlib.util, json, marshal, os
found = {}
folder = os.path.dirname(os.path.dirname(importlib.util.find_spec('lab_big').origin))
for path in glob.glob(folder + '/lab_*/**/__pycache__/*', recursive=True):
    module = importlib.util.source_from_cache(path)
    written, source = open(path, 'rb').read(), open(module, 'rb').read()
    facts = [0, int(os.stat(module).st_mtime), len(source)]
    header = importlib.util.MAGIC_NUMBER + b''.join(fact.to_bytes(4, 'little') for fact in facts)
    is_right = written[:16] == header and marshal.loads(written[16:]) == compile(source, module, 'exec')
    found[os.path.relpath(module, folder)] = is_right
print(json.dumps(found))
"""
# The state of each process that an install has started at a lower priority.
COMPILERS = "cat /proc/[0-9]*/stat 2>/dev/null | awk -v own=$(nice) '$19 > own { print $3 }'"
# Makes pip pause once, when it has downloaded every wheel and starts to install them.
PAUSE = """
import os, sys, time
def pause(event, arguments):
    if event == 'os.mkdir' and '-packages/lab_' in str(arguments[0]) and not os.path.exists('/workspace/paused'):
        open('/workspace/paused', 'w').close()
        time.sleep({seconds})
sys.addaudithook(pause)
"""


@pytest.fixture
def start(gateway, upstream):
    add_big(upstream, "lab-big", "1.0")
    # pip installs this one last, so its file takes the place of one of the same size that is compiled after it.
    upstream.add_wheel("lab-top", "1.0", ["lab-big"], files={"lab_common/owner.py": "OWNER = 'lab-top'"})
    return lambda backend, policy=(), **keys: gateway(
        backend=backend,
        policy={"network_egress": "deny", "strict": False, **dict(policy)},
        env={"PYTHONPATH": "/workspace"},
        **keys,
    )


async def slow_install(manager, spec, seconds=3):
    await manager.upload("sitecustomize.py", PAUSE.format(seconds=seconds).encode())
    return await manager.install_packages([spec])


@pytest.mark.parametrize(
    ("each_provider", "block"),
    [
        ("bubblewrap", {}),
        ("docker", {}),
        ("docker", {"hardened": True, "image": "ak-lab/venv"}),
        ("kubernetes", {}),
    ],
    indirect=["each_provider"],
)
async def test_a_first_install_has_the_bytecode_of_its_own_files(start, each_provider, block):
    manager = start(each_provider, **block)

    result = await slow_install(manager, "lab-top")

    found = json.loads(await output(manager, code=BYTECODE))
    assert (result.exit_code, result.notice) == (0, None) and all(found.values())
    assert found["lab_big/__init__.py"] and "lab_big/tests/__init__.py" not in found
    assert await output(manager, code="from lab_common.owner import OWNER; print(OWNER)") == "lab-top\n"


async def test_a_single_core_is_left_to_pip(start, docker):
    manager = start(docker, {"cpu": 1})

    result = await slow_install(manager, "lab-big", seconds=1)

    assert result.exit_code == 0 and await output(manager, code=BYTECODE) == "{}\n"


async def test_a_module_that_the_memory_limit_has_no_room_to_compile_is_passed_over(start, docker, upstream):
    files = {"lab_big/__init__.py": f"TABLE = [{'a,' * 500_000}]", "lab_big/small.py": "N = 1"}
    upstream.add_wheel("lab-big", "2.0", files=files)
    manager = start(docker, {"memory_mb": 300})

    result = await slow_install(manager, "lab-big")

    assert (result.exit_code, result.notice) == (0, None)
    assert json.loads(await output(manager, code=BYTECODE)) == {"lab_big/small.py": True}


async def test_bytecode_does_not_take_the_last_of_a_workspace(start, docker, cache):
    manager = start(docker, hardened=True, workspace_mb=8)
    await manager.upload("sitecustomize.py", PAUSE.format(seconds=1).encode())

    # The first has what the sandbox compiles, and the second what the store has.
    for folder, spec in [("first", "lab-big"), ("second", "lab-big>=1")]:
        result = await manager.install_packages([spec], path=folder)

        assert (result.exit_code, len(result.installed)) == (0, 1)
        assert await output(manager, command=f"find {folder} -path '*lab_big*.pyc'") == ""
        wait_until(lambda: stored(cache) == 1)


async def test_the_compiler_ends_with_a_cancelled_install_and_is_not_started_for_what_the_store_has(
    app, start, docker, cache
):
    async def compilers_during_and_after_a_cancel(count):
        sandbox = await started(manager)

        def compilers():
            return len(docker_cli("exec", sandbox, "sh", "-c", COMPILERS).split())

        install = asyncio.ensure_future(slow_install(manager, "lab-big>=1", seconds=99))
        await asyncio.to_thread(
            wait_until, lambda: docker.has_file(sandbox, "paused") and compilers() >= count
        )
        during = compilers()
        install.cancel()
        await asyncio.wait([install])
        return during, compilers()

    manager = start(docker)
    assert await compilers_during_and_after_a_cancel(1) == (1, 0)
    await manager.install_packages(["lab-big"])
    wait_until(lambda: stored(cache) == 1)
    app.new_user()

    assert await compilers_during_and_after_a_cancel(0) == (0, 0)
