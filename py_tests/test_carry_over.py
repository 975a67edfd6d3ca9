"""A sandbox that is replaced keeps its workspace."""

import asyncio
import contextlib

import pytest
from agentkernel.sandbox.errors import SandboxPolicyError

from test_attach import restart

NO_SHELL = {"image": "ak-lab/noshell", "shell": False}
AWKWARD = r"""
import os, socket
deep = '/'.join(['d' * 60] * 6)
for folder in (deep, 'empty', 'sealed', 'private'):
    os.makedirs(folder)
odd = ['-rf', ' a b ', 'line\nbreak', '$(id)\'"\\*', '€', '\udcff', '.hidden', '..dots', 'n' * 255]
for name in [*odd, f'{deep}/file', 'sealed/file', 'first', '600', '755', '444', '666']:
    open(name, 'wb').write(os.fsencode(name) + bytes(range(256)))
open('nothing', 'w')
for name, mode in [('sealed', '555'), ('private', '700'), *((mode, mode) for mode in ('600', '755', '444', '666'))]:
    os.chmod(name, int(mode, 8))
os.utime('first', (10**9, 10**9))
os.link('first', 'private/second')
targets = ['first', './private/second', '/workspace/first', '/etc', '../outside', 'missing', '.', f'{deep}/file']
for number, target in enumerate(targets):
    os.symlink(target, f'link{number}')
os.mkfifo('pipe')
socket.socket(socket.AF_UNIX).bind('socket')
"""
# A socket means nothing without its process, so it is left out.
LISTING = """
import os, stat, zlib
for folder, folders, files in sorted(os.walk('.')):
    for path in sorted(os.path.join(folder, name) for name in folders + files if name != 'socket'):
        found = os.lstat(path)
        detail = os.readlink(path) if os.path.islink(path) else None
        if stat.S_ISREG(found.st_mode):
            detail = found.st_nlink, int(found.st_mtime), zlib.crc32(open(path, 'rb').read())
        print(ascii(path), stat.filemode(found.st_mode), detail, found.st_uid == os.getuid())
"""


@pytest.mark.parametrize("block", [{}, NO_SHELL], ids=["shell", "no-shell"])
async def test_an_awkward_workspace_is_carried_over_as_it_is(app, resident, block):
    manager = app.start(resident.profile(**block))
    before = await manager.execute(code=AWKWARD + LISTING)
    assert before.exit_code == 0, before

    after = await restart(app, resident.profile(hardened=True, **block)).execute(code=LISTING)

    assert after.stdout.splitlines() == before.stdout.splitlines() and "replaced" in after.notice


async def test_busybox_carries_a_workspace_over(app, resident):
    resident.block["image"] = "ak-lab/busybox"
    fill = "mkdir -p a/empty; echo kept > a/file; chmod 750 a/file; ln a/file hard; ln -s ./a/file soft; ln -s /bin out"
    listing = "find * | sort | xargs stat -c '%N %A'; stat -c %h hard; cat soft"
    before = await app.start(resident.profile()).execute(command=f"{fill}; {listing}")

    after = await restart(app, resident.profile(hardened=True)).execute(command=listing)

    assert after.stdout == before.stdout and after.stdout.endswith("2\nkept\n") and "replaced" in after.notice


@pytest.mark.parametrize("block", [{"image": "ak-lab/nonroot"}, NO_SHELL], ids=["non-root", "no-shell"])
async def test_files_that_their_owner_cannot_read_are_carried_over(app, resident, block):
    lock = "import os; os.mkdir('a'); open('a/b', 'w').write('kept'); os.chmod('a/b', 0); os.chmod('a', 0)"
    unlock = "import os; os.chmod('a', 0o700); os.chmod('a/b', 0o600); print(open('a/b').read())"
    await app.start(resident.profile(**block)).execute(code=lock)

    result = await restart(app, resident.profile(hardened=True, **block)).execute(code=unlock)

    assert result.stdout == "kept\n" and "replaced" in result.notice


@pytest.mark.parametrize("image", ["full", "seeded"])
async def test_an_empty_workspace_stays_empty(app, resident, image):
    resident.block["image"] = f"ak-lab/{image}"
    await app.start(resident.profile()).execute(command="rm -f file")

    result = await restart(app, resident.profile(user="1234")).execute(command="ls -A; touch new")

    assert (result.stdout, result.exit_code) == ("", 0) and "replaced" in result.notice


async def test_a_workspace_that_does_not_fit_fails_the_call_and_is_kept(app, resident):
    manager = app.start(resident.profile())
    await manager.execute(command="head -c 6000000 /dev/urandom > big")
    before = resident.sandboxes()

    with pytest.raises(SandboxPolicyError, match="workspace_mb"):
        await restart(app, resident.profile(workspace_mb=4)).execute(command="touch ran")

    assert resident.sandboxes() == before
    result = await restart(app, resident.profile(workspace_mb=8)).execute(command="wc -c *")
    assert result.stdout == "6000000 big\n" and "replaced" in result.notice


async def test_nor_is_it_lost_if_most_of_it_is_still_on_its_way_to_a_cluster(app, kubernetes):
    fill = "for name in 'abcd': open(name, 'wb').write(bytes(8_000_000))"
    await app.start(kubernetes.profile(**NO_SHELL)).execute(code=fill)

    with pytest.raises(SandboxPolicyError, match="workspace_mb"):
        await restart(app, kubernetes.profile(workspace_mb=4, **NO_SHELL)).execute(code="pass")

    sizes = "import os; print({*map(os.path.getsize, 'abcd')})"
    assert (await restart(app, kubernetes.profile(**NO_SHELL)).execute(code=sizes)).stdout == "{8000000}\n"


async def test_a_cancelled_replacement_loses_nothing(app, resident):
    await app.start(resident.profile()).execute(command="head -c 5000000 /dev/zero > file")
    manager, delay, result = restart(app, resident.profile(hardened=True)), 0.1, None

    while not result:
        with contextlib.suppress(TimeoutError):
            result = await asyncio.wait_for(manager.execute(command="id -u; wc -c *"), delay)
        delay *= 2

    assert result.stdout == "1000\n5000000 file\n"
