"""Connections that outlast calls, workers and policies, and those that are many or slow."""

import asyncio
import socket

import pytest
from agentkernel.sandbox import SandboxPolicy, SandboxPrincipal
from agentkernel.sandbox.factory import SandboxProviderFactory

from lab.app import run_python
from lab.backends import started
from lab.outside import ADDRESS, NAME
from lab.servers import wait_until

# For each order it says a line on its one long connection, and tries a new one.
DAEMON = """
if os.fork():
    raise SystemExit
for stream in (1, 2):
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
long = connect(LINES).makefile('rw')
long.readline()
def repeat():
    print('same', file=long, flush=True)
    return long.readline().strip()
while True:
    open('order').read()
    old, new = attempt(repeat), attempt(lambda: connect(LINES).recv(5).decode())
    with open('answer', 'w') as answer:
        print(old == 'same', new == 'hello', file=answer)
"""
ASK = "echo >order; cat answer"


@pytest.fixture
def daemon(run):
    async def start(manager):
        await run(manager, "os.mkfifo('order'); os.mkfifo('answer')" + DAEMON)
        assert (await manager.execute(command=ASK)).stdout == "True True\n"

    return start


async def test_a_background_process_keeps_its_connections_while_channels_are_recycled(
    app, sealed, outside, daemon
):
    manager = app.start(sealed.profile(outside.policy(), runner_max_age=0.2, runner_idle_timeout=0.2))
    await daemon(manager)

    await asyncio.sleep(1)

    assert (await manager.execute(command=ASK)).stdout == "True True\n"


async def test_a_timeout_cuts_only_its_own_calls_connections(app, docker, outside, daemon, program):
    manager = app.start(docker.profile(outside.policy(timeout=5)))
    await daemon(manager)

    with pytest.raises(Exception, match="it was killed"):
        await manager.execute(code=program("client = connect(FLOOD)\nwhile client.recv(1 << 20): pass"))

    assert (await manager.execute(command=ASK)).stdout == "True True\n"


async def test_both_sides_can_finish_apart_and_no_byte_is_lost(app, sealed, outside, run):
    manager = app.start(sealed.profile(outside.policy()))

    result = await run(
        manager,
        r"""
        import threading
        client, sent = connect(LINES), b''.join(os.urandom(5000).hex().encode() + b'\n' for _ in range(500))
        assert client.recv(6) == b'hello\n'
        threading.Thread(target=lambda: (client.sendall(sent), client.shutdown(socket.SHUT_WR))).start()
        time.sleep(0.3)
        print(client.makefile('rb').read() == sent + b'500 lines\n')
        """,
    )

    assert result.stdout == "True\n"


async def test_connections_are_limited_and_stalled_ones_hold_up_nothing(app, bubblewrap, outside, run):
    manager = app.start(bubblewrap.profile(outside.policy()))

    result = await run(
        manager,
        """
        stalled = [connect(FLOOD) for _ in range(4)]
        for client in stalled:
            client.settimeout(0.2)
            print(attempt(client.sendall, bytes(64 << 20)))
        held = [connect(LINES) for _ in range(124)]
        print(attempt(connect, LINES).split()[1])
        stalled.pop().close()
        while isinstance(again := attempt(connect, LINES), str):
            time.sleep(0.05)
        print(again.recv(5).decode())
        """,
    )

    assert result.stdout.splitlines() == ["timed out"] * 4 + ["503", "hello"]
    assert "128 connections" in result.notice


async def test_clients_that_have_gone_do_not_use_up_the_limit(app, bubblewrap, outside, run):
    manager, stuck = (
        app.start(bubblewrap.profile(outside.policy())),
        socket.create_server((ADDRESS, 0), backlog=512),
    )

    with stuck:
        result = await run(
            manager,
            f"""
            for _ in range(150):
                connect({stuck.getsockname()[1]}).close()
            for _ in range(150):
                with proxy() as client:
                    client.sendall(b'GET http://{NAME}:{stuck.getsockname()[1]}/ HTTP/1.1\\r\\n\\r\\n')
                    time.sleep(0.005)
            print(connect(LINES).recv(5).decode())
            """,
        )

    assert result.stdout == "hello\n"


async def test_every_sealed_call_ends_another_workers_proxy(app, bubblewrap, outside, daemon):
    manager = app.start(bubblewrap.profile(outside.policy()))
    await daemon(manager)
    sandbox_id, principal = await started(manager), SandboxPrincipal(subject="a")
    provider = SandboxProviderFactory.get("default")
    other = type(provider)(provider._block)
    sealed = await other.attach(sandbox_id, principal=principal, policy=SandboxPolicy(network_egress="deny"))

    for _ in range(2):
        assert (await sealed.execute_command(f"sleep 0.3; {ASK}")).stdout == "False False\n"
        assert (await manager.execute(command=ASK)).stdout == "False True\n"


async def test_a_relay_that_was_killed_is_started_again_on_the_same_port(app, sealed, outside, daemon):
    manager = app.start(sealed.profile(outside.policy()))
    await daemon(manager)

    await manager.execute(command="kill -9 $(grep -l ak-link /proc/[0-9]*/comm | cut -d/ -f3)")

    assert (await manager.execute(command=ASK)).stdout == "False True\n"


def other_worker(app, sandbox_id, policy):
    """Has a new process run a command in the sandbox, and gives what it printed."""
    ran = run_python(
        f"""
        import asyncio
        from agentkernel.sandbox import SandboxPolicy, SandboxPrincipal
        from agentkernel.sandbox.factory import SandboxProviderFactory
        async def main():
            access = dict(principal=SandboxPrincipal(subject='other'), policy=SandboxPolicy(**{policy!r}))
            sandbox = await SandboxProviderFactory.get('default').attach({sandbox_id!r}, **access)
            print((await sandbox.execute_command('sleep 0.3; {ASK}')).stdout, end='')
        asyncio.run(main())
        """,
        app.directory,
    )
    return ran.stdout or ran.stderr


async def test_the_worker_with_the_latest_call_serves_under_its_policy(app, offline, outside, daemon):
    manager = app.start(offline.profile(outside.policy()))
    await daemon(manager)
    sandbox_id = await started(manager)

    assert other_worker(app, sandbox_id, outside.policy()) == "True True\n"
    assert (await manager.execute(command=ASK)).stdout == "True True\n"
    assert other_worker(app, sandbox_id, outside.policy("other.lab.test")) == "False False\n"
    assert (await manager.execute(command=ASK)).stdout == "False True\n"
    assert other_worker(app, sandbox_id, {"network_egress": "deny"}) == "False False\n"


@pytest.mark.parametrize("later", [{"network_egress": "deny"}, {"network_allow": [ADDRESS]}])
async def test_a_change_of_policy_ends_open_connections(app, bubblewrap, outside, daemon, audit_log, later):
    manager = app.start(bubblewrap.profile(outside.policy()), **audit_log.keys)
    await daemon(manager)
    access = {"principal": SandboxPrincipal(subject="a"), "policy": SandboxPolicy(**outside.policy() | later)}
    sandbox = await SandboxProviderFactory.get("default").attach(await started(manager), **access)

    assert (await sandbox.execute_command(f"sleep 0.3; {ASK}")).stdout == "False False\n"
    wait_until(lambda: any(event["bytes_sent"] == len("same\n") for event in audit_log.events("egress")))


async def test_a_long_connection_is_in_the_log_before_it_ends(app, bubblewrap, outside, daemon, audit_log):
    manager = app.start(bubblewrap.profile(outside.policy()), **audit_log.keys)
    await daemon(manager)

    [opened] = wait_until(
        lambda: [event for event in audit_log.events("egress") if event["outcome"] == "open"]
    )
    await app.close()

    def outcomes():
        return [
            event["outcome"]
            for event in audit_log.events("egress")
            if event["connection"] == opened["connection"]
        ]

    wait_until(lambda: outcomes() == ["open", "succeeded"])
    assert opened["host"] == NAME


async def test_a_container_that_had_a_network_is_taken_off_it(app, docker, outside, run):
    await app.start(docker.profile(network="bridge")).upload("file", b"kept")
    manager = app.start(docker.profile({"network_egress": "allowlist", "network_allow": [NAME, ADDRESS]}))
    app.switch_to(app.conversations[0])

    result = await run(manager, "print(open('file').read(), socket.if_nameindex(), connect(LINES).recv(5))")

    assert result.stdout == "kept [(1, 'lo')] b'hello'\n" and "tightened" in result.notice
