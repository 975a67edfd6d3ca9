"""Ordinary inputs that break sandboxes, and the right result of each, on every provider."""

import asyncio
import contextlib
import json
import time

import pytest
from agentkernel.sandbox import tools
from agentkernel.sandbox.errors import SandboxPolicyError, SandboxTimeoutError

from lab.backends import call_in_flight, running
from lab.servers import free_port

SHORT = {"timeout": 2}
DETACHED = {
    "plain": "{} &",
    "own session": "setsid {} &",
    "double fork": "( ( {} & ) & )",
    "no environment": "(env -i setsid {} >/dev/null 2>&1 &)",
    "ignores signals": "(trap '' TERM HUP INT; exec {}) &",
    "replaces itself": "(setsid python3 -c 'import os, sys; os.execve(\"/bin/sleep\", sys.argv[1:], {{}})' {} &)",
    "keeps forking": "(while :; do setsid {} & sleep 0.01; done) &",
}


async def test_a_timeout_kills_the_whole_call_and_spares_earlier_ones(app, backend, sleeper):
    manager = app.start(backend.profile(SHORT))
    await manager.execute(command=f"{sleeper}0 >/dev/null 2>&1 & setsid {sleeper}0 >/dev/null 2>&1 &")
    children = "\n".join(line.format(sleeper) for line in DETACHED.values())

    with pytest.raises(SandboxTimeoutError, match="it was killed"):
        await manager.execute(command=f"{children}\nwhile :; do :; done")

    assert await running(manager, sleeper) == 0
    assert await running(manager, f"{sleeper}0") == 2


async def test_a_kill_leaves_other_processes_stopped_or_running_as_they_were(app, backend, sleeper):
    manager = app.start(backend.profile(SHORT))
    start = f"setsid {sleeper} >/dev/null 2>&1 & echo $!"
    stopped, awake = (
        await manager.execute(command=f"{start}; sleep 0.2; kill -STOP $!; {start}")
    ).stdout.split()

    with pytest.raises(SandboxTimeoutError):
        await manager.execute(code="while True: pass")

    states = await manager.execute(command=f"cut -d' ' -f3 /proc/{stopped}/stat /proc/{awake}/stat")
    assert states.stdout.split() == ["T", "S"]


@pytest.mark.parametrize("flavor", ["embedded", "thread"])
async def test_cancellation_kills_before_it_returns(app, backend, sleeper, flavor):
    manager = app.start(backend.profile(), flavor=flavor)
    call = await call_in_flight(manager, backend, f"{sleeper}; touch ended")

    call.cancel()
    with pytest.raises(asyncio.CancelledError):
        await call

    assert await running(manager, sleeper) == 0
    assert (await manager.execute(command="ls")).stdout == "began\n"


async def test_a_timeout_carries_the_output_so_far(app, backend):
    manager = app.start(backend.profile(SHORT))

    with pytest.raises(SandboxTimeoutError) as timeout:
        await manager.execute(command="echo started; echo warned >&2; sleep 99")

    assert (timeout.value.stdout, timeout.value.stderr) == ("started\n", "warned\n")
    assert "started" in json.loads(await tools.run_command("echo started; sleep 99"))["error"]


async def test_a_call_returns_when_its_command_exits(app, backend, sleeper):
    if not backend.outlives_calls:
        pytest.skip("plain exec ties a call to its output")
    manager = app.start(backend.profile({"timeout": 20}))

    assert (await manager.execute(command=f"{sleeper} & echo ok")).stdout == "ok\n"

    assert await running(manager, sleeper) == 1


async def test_a_background_server_keeps_serving_and_logging(app, backend):
    if not backend.outlives_calls:
        pytest.skip("plain exec ties a call to its output")
    manager = app.start(backend.profile({"timeout": 30}))
    port = free_port()
    await manager.execute(command=f"python3 -m http.server -b 127.0.0.1 {port} &")
    fetch = f"""
import socket, time, urllib.request
while socket.socket().connect_ex(('127.0.0.1', {port})): time.sleep(0.1)
print({{urllib.request.urlopen('http://127.0.0.1:{port}/?' + 'x' * 9000).status for _ in range(20)}})
"""

    for _ in range(2):
        assert (await manager.execute(code=fetch)).stdout == "{200}\n"


async def test_huge_output_keeps_its_head_and_tail(app, backend):
    manager = app.start(backend.profile(max_output_bytes=1000))

    result = await manager.execute(
        command="echo first; head -c 30000000 /dev/zero; echo last; echo short >&2"
    )

    assert (
        result.stdout.startswith("first\n") and result.stdout.endswith("last\n") and len(result.stdout) < 1100
    )
    assert result.stderr == "short\n"
    assert "29999011 bytes of stdout" in result.notice


async def test_endless_output_ends_at_the_limit(app, backend):
    manager = app.start(backend.profile(SHORT, max_output_bytes=1000))

    with pytest.raises(SandboxTimeoutError, match="it was killed") as timeout:
        await manager.execute(command="yes")

    assert len(timeout.value.stdout) < 1100


@pytest.mark.parametrize("size", [30_000, 131_072, 2_000_000])
async def test_long_code_and_commands_run(app, backend, size):
    manager = app.start(backend.profile())

    code = await manager.execute(code=f"import sys; print(__name__, len('{'%' * size}€'), sys.stdin.read())")
    command = await manager.execute(command=f"text='{'%' * size}'; cat; echo ${{#text}}; exit 3")

    assert code.stdout == f"__main__ {size + 1} \n"
    assert (command.stdout, command.exit_code) == (f"{size}\n", 3)


async def test_nul_and_oversized_code_are_refused(app, backend):
    manager = app.start(backend.profile())

    with pytest.raises(ValueError, match="NUL"):
        await manager.execute(code="print('\0')")
    with pytest.raises(ValueError, match="limited to 16777216 bytes"):
        await manager.execute(command="#" * (2**24 + 1))


async def test_only_invalid_bytes_are_replaced(app, backend):
    manager = app.start(backend.profile())

    euros = await manager.execute(code="import sys; sys.stdout.buffer.write('€'.encode() * 100000)")

    assert euros.stdout == "€" * 100_000
    assert (await manager.execute(command=r"printf 'a\377b'")).stdout == "a\ufffdb"


async def test_files_arrive_whole_where_they_were_asked_for(app, backend):
    manager = app.start(backend.profile())
    workspace = (await manager.execute(command="pwd")).stdout.strip()
    content = bytes(range(256)) * 12_000

    for path in ("deep/er/-rf $(id) '\"\n*", f"{workspace}/z.bin", "empty"):
        await manager.upload(path, content if path != "empty" else b"")
        assert await manager.download(path) == (content if path != "empty" else b"")

    assert (await manager.execute(command="ls -A")).stdout.split() == ["deep", "empty", "z.bin"]


async def test_an_upload_keeps_the_mode_and_is_dated_now(app, backend):
    manager = app.start(backend.profile())
    await manager.execute(command="touch -d 2001-01-01 script; chmod 750 script")

    await manager.upload("script", b"#!/bin/sh\necho ran")

    ran, mode, modified = (await manager.execute(command="./script; stat -c '%a %Y' script")).stdout.split()
    assert (ran, mode) == ("ran", "750")
    assert abs(int(modified) - time.time()) < 600


async def cancel_uploads(manager):
    """Cancels an upload later and later, until one is whole, and checks the workspace after each."""
    content, delay = b"new" * 10_000_000, 0.001
    await manager.upload("file", b"old")
    look = "import os; print(*os.listdir(), os.path.getsize('file'))"
    while True:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(manager.upload("file", content), delay)
        if (left := (await manager.execute(code=look)).stdout) != "file 3\n":
            break
        delay = delay * 2 + 0.01
    assert left == f"file {len(content)}\n" and delay > 0.001


async def test_a_cancelled_upload_leaves_the_old_file_and_nothing_else(app, backend):
    await cancel_uploads(app.start(backend.profile()))


async def test_a_cancelled_upload_leaves_nothing_without_a_shell(app, containers):
    await cancel_uploads(app.start(containers.profile(image="ak-lab/noshell", shell=False)))


async def test_what_is_not_a_file_is_refused_and_nothing_is_lost(app, backend):
    manager = app.start(backend.profile())
    await manager.execute(command="mkdir folder; echo kept > folder/file; mkfifo pipe")

    for path, error in [("folder", IsADirectoryError), (".", IsADirectoryError), ("pipe", ValueError)]:
        with pytest.raises(error):
            await manager.upload(path, bytes(1_000_000))
        with pytest.raises(error):
            await manager.download(path)
    for path in ("missing", "no/such/file", "folder/file/below"):
        with pytest.raises(FileNotFoundError):
            await manager.download(path)

    assert await manager.download("folder/file") == b"kept\n"


async def test_links_are_followed_only_inside_the_workspace(app, backend, tmp_path):
    manager = app.start(backend.profile())
    outside = f"/tmp/{tmp_path.name}-outside"
    await manager.execute(
        command=f"echo old > target; ln -s target link; ln -s /tmp out; ln -s {outside} dangling; ln -s /etc/passwd users"
    )

    await manager.upload("link", b"new")

    assert await manager.download("link") == await manager.download("target") == b"new"
    for path in ("../x", "a/../../x", f"out/{tmp_path.name}-outside/file", "dangling"):
        with pytest.raises(SandboxPolicyError, match="escapes"):
            await manager.upload(path, b"x")
    with pytest.raises(SandboxPolicyError, match="escapes"):
        await manager.download("users")
    assert (await manager.execute(command=f"test -e {outside}")).exit_code == 1


async def test_a_file_over_the_limit_is_refused_both_ways(app, backend):
    manager = app.start(backend.profile(max_file_bytes=1000))
    await manager.upload("fits", b"x" * 1000)
    await manager.execute(command="truncate -s 1T huge")

    for transfer in (manager.upload("fits", b"y" * 1001), manager.download("huge")):
        with pytest.raises(SandboxPolicyError, match="max_file_bytes"):
            await transfer

    assert await manager.download("fits") == b"x" * 1000


async def test_the_next_call_works_after_the_workspace_is_removed(app, backend):
    manager = app.start(backend.profile())

    await manager.execute(command='rm -rf "$PWD"')
    assert (await manager.execute(command="echo ok > file; cat file")).stdout == "ok\n"

    await manager.execute(command='rm -rf "$PWD"')
    await manager.upload("file", b"again")
    assert await manager.download("file") == b"again"
