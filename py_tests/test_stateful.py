"""Python that keeps its variables from one call to the next."""

import asyncio

import pytest
from agentkernel.sandbox.factory import SandboxProviderFactory

from ak_sandbox.errors import SandboxConfigError, SandboxTimeoutError
from lab.app import run_python, sandbox_block, write_config
from lab.backends import Backend, call_in_flight, running, started


@pytest.fixture(params=["bubblewrap", "docker", "kubernetes"])
def each(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
async def manager(app, bubblewrap):
    return app.start(bubblewrap.profile({"timeout": 3}, stateful=True))


async def value(manager, code):
    result = await manager.execute(code=code)
    assert (result.exit_code, result.stderr, result.notice) == (0, "", None), result
    return result.stdout.strip()


async def test_variables_outlast_a_timeout_and_the_channel(app, each, sleeper):
    manager = app.start(each.profile({"timeout": 5}, stateful=True, runner_max_age=0.5))
    assert (
        await value(
            manager, "import subprocess, time\nrows = [1, 2]\nkept = subprocess.Popen(['sleep', '999'])"
        )
        == ""
    )

    with pytest.raises(SandboxTimeoutError, match=r"variables are kept.*epoch 1"):
        await manager.execute(
            code=f"rows.append(3); print('epoch 1'); subprocess.run('{sleeper} & {sleeper}', shell=True)"
        )

    assert await value(manager, "rows, kept.poll()") == "([1, 2, 3], None)"
    assert await running(manager, sleeper) == 0
    assert SandboxProviderFactory.get("default").capabilities.stateful


async def test_they_outlast_the_worker(app, each):
    write_config(app.directory, sandbox_block(profile := each.profile(stateful=True)))
    call = """
        import asyncio
        from agentkernel.sandbox import SandboxPolicy, SandboxPrincipal
        from agentkernel.sandbox.factory import SandboxProviderFactory
        provider, access = SandboxProviderFactory.get('default'), dict(principal=SandboxPrincipal(subject='a'), policy=SandboxPolicy())
        async def main():
            sandbox = await %s
            print(sandbox.id, (await sandbox.execute_code(%r)).stdout)
        asyncio.run(main())
    """
    sandbox_id = run_python(call % ("provider.create(**access)", "x = 41"), app.directory).stdout.strip()
    try:
        second = run_python(call % (f"provider.attach({sandbox_id!r}, **access)", "x + 1"), app.directory)
    finally:
        app.load(profile)
        await SandboxProviderFactory.get("default").destroy(sandbox_id)

    assert second.stdout.split() == [sandbox_id, "42"], second.stderr


@pytest.mark.parametrize(
    ("code", "printed"),
    [
        ("'text'", "'text'"),
        ("None", ""),
        ("print(__name__, __import__('sys').argv)", "__main__ ['-c']"),
        ("import asyncio\nawait asyncio.sleep(0, 7)", "7"),
        ("import asyncio\nasync def f(): return 8\nasyncio.run(f())", "8"),
        ("import ctypes, os\nos.system('echo child'); ctypes.CDLL(None).puts(b'C');  None", "child\nC"),
        ("print('no newline', end='')", "no newline"),
        ("import pickle\nclass A: x = 9\npickle.loads(pickle.dumps(A())).x", "9"),
        ("import sys\nsys.stdin.read()", "''"),
        ("import os\nif os.fork(): os.wait(); print('parent')", "parent"),
        (f"len('{'é' * 300_000}')", "300000"),
    ],
    ids=range(11),
)
async def test_a_call_prints_what_a_notebook_would(manager, code, printed):
    assert await value(manager, code) == printed
    assert await value(manager, "1 + 1") == "2"


@pytest.mark.parametrize(
    "code",
    [
        "import sys; sys.stdout.close()",
        "import io, sys; sys.stdout = io.StringIO()",
        "import asyncio\nawait asyncio.sleep(0)\n",
        "open('token.py', 'w').write('1 / 0'); open('json.py', 'w').write('1 / 0'); __import__('os')._exit(0)",
    ],
)
async def test_what_a_call_breaks_does_not_spoil_the_next(manager, code):
    await manager.execute(code=code)
    await manager.execute(code="'asyncio' in dir() and asyncio.get_event_loop().close()")

    result = await manager.execute(code="async def f(): return 5\nawait f()")

    assert (result.stdout, result.stderr) == ("5\n", "")


async def test_a_forkservers_process_belongs_to_the_call_that_started_it(manager):
    start = "p = mp.get_context('forkserver').Process(target=%s); p.start(); p.join()"
    await value(manager, "import multiprocessing as mp, time\n" + start % "int")

    assert await value(manager, start % "print, args=['heard']") == "heard"
    with pytest.raises(SandboxTimeoutError, match="variables are kept"):
        await manager.execute(code=start % "time.sleep, args=[99]")
    assert await value(manager, "p.join(1); p.is_alive()") == "False"


async def test_a_failure_shows_the_agents_own_lines_and_keeps_the_variables(manager):
    await value(manager, "x = 1\ndef half(n):\n    return n / 0")

    failed, malformed, exited = [
        await manager.execute(code=code) for code in ("half(x)", "x = (", "raise SystemExit(4)")
    ]

    lines = [line.strip() for line in failed.stderr.splitlines() if line.strip(" ~^")]
    assert lines[1:] == [
        'File "<call-2>", line 1, in <module>',
        "half(x)",
        'File "<call-1>", line 3, in half',
        "return n / 0",
        "ZeroDivisionError: division by zero",
    ]
    assert malformed.stderr.startswith('  File "<call-3>", line 1') and "SyntaxError" in malformed.stderr
    assert [failed.exit_code, malformed.exit_code, exited.exit_code, await value(manager, "x")] == [
        1,
        1,
        4,
        "1",
    ]


@pytest.mark.parametrize(
    "code",
    [
        "while True: print('x' * 1000)",
        "import asyncio\nasync def spin():\n    while True: ticks.append(await asyncio.sleep(0.01))\nawait asyncio.create_task(spin())",
        "import threading, time\ndef spin():\n    while True: ticks.append(time.sleep(0.01))\nt = threading.Thread(target=spin); t.start(); t.join()",
        "import asyncio\nawait asyncio.to_thread(int); await asyncio.sleep(30)",
        "import concurrent.futures as c, time\nwith c.ThreadPoolExecutor(4) as pool: [f.result() for f in [pool.submit(lambda: ticks.append(time.sleep(0.1))) for _ in range(999)]]",
    ],
    ids=["output", "task", "thread", "idle pool", "busy pool"],
)
async def test_nothing_of_an_interrupted_call_goes_on(manager, code):
    await value(manager, "ticks = []")

    with pytest.raises(SandboxTimeoutError, match="variables are kept"):
        await manager.execute(code=code)

    assert (
        await value(
            manager, "import asyncio\nbefore = len(ticks)\nawait asyncio.sleep(0.2)\nlen(ticks) - before"
        )
        == "0"
    )


@pytest.mark.parametrize(
    "code",
    [
        "import signal, time\nsignal.signal(2, signal.SIG_IGN); time.sleep(99)",
        "import os\nos.kill(os.getpid(), 19)",
    ],
)
async def test_code_that_cannot_be_interrupted_takes_the_variables_with_it(manager, code):
    await value(manager, "x = 1")

    with pytest.raises(SandboxTimeoutError, match="variables and imports are gone"):
        await manager.execute(code=code)

    assert "NameError" in (await manager.execute(code="x")).stderr


async def test_an_interpreter_that_dies_is_replaced_and_that_is_told_once(manager):
    pid = await value(manager, "import os\nos.getpid()")

    await manager.execute(command=f"kill -9 {pid}; sleep 0.2")
    after_a_kill = await manager.execute(code="'os' in dir()")
    crashed = await manager.execute(code="import ctypes; ctypes.string_at(0)")

    assert after_a_kill.stdout == "False\n" and "before this call" in after_a_kill.notice
    assert crashed.exit_code == 139 and "variables and imports are gone" in crashed.notice
    assert await value(manager, "2") == "2"


async def test_passing_the_memory_limit_names_it(app, docker):
    manager = app.start(docker.profile({"memory_mb": 128}, stateful=True))

    result = await manager.execute(code="x = b'.' * 500_000_000")

    assert result.exit_code == 137 and "memory_mb" in result.notice and "variables" in result.notice
    assert await value(manager, "3") == "3"


async def test_a_cancellation_keeps_the_variables_and_a_killed_command_spares_them(app, docker, sleeper):
    manager = app.start(docker.profile(stateful=True))
    await value(manager, "x = 1")
    sandbox_id = await started(manager)
    call = asyncio.create_task(manager.execute(code=f"import os; x = 2; os.system('touch began; {sleeper}')"))
    while not await asyncio.to_thread(docker.has_file, sandbox_id, "began"):
        pass

    call.cancel()
    await asyncio.gather(call, return_exceptions=True)
    await manager.execute(command="rm began")
    (command := await call_in_flight(manager, docker, sleeper)).cancel()
    await asyncio.gather(command, return_exceptions=True)

    assert (await value(manager, "x"), await running(manager, sleeper)) == ("2", 0)


@pytest.mark.parametrize(
    ("profile", "message"),
    [
        (Backend("docker").profile(stateful=True, resident_runner=False), "stateful needs the runner"),
        (Backend("local_subprocess").profile(stateful=True), "cannot enforce stateful"),
    ],
)
def test_where_it_cannot_hold_it_is_a_config_error(app, profile, message):
    with pytest.raises((SandboxConfigError, ValueError), match=message):
        app.load(profile)


@pytest.mark.parametrize(
    "stream",
    [
        "io.TextIOWrapper(sys.stdout.buffer, encoding='utf-8')",
        "io.TextIOWrapper(sys.stdout.detach())",
        "open(sys.stdout.fileno(), 'w')",
    ],
)
async def test_code_that_replaces_its_output_stream_prints_each_time(manager, stream):
    printed = [await value(manager, f"import io, sys; sys.stdout = {stream}; print('é')") for _ in range(3)]

    assert [*printed, await value(manager, "print('é')")] == ["é"] * 4


@pytest.mark.parametrize(
    "taken", ["from gettext import gettext as _", "import gettext; gettext.install('x')"]
)
async def test_the_underscore_is_the_last_value_until_the_code_takes_it(manager, taken):
    assert [await value(manager, code) for code in ("20", "_ + 1", taken, "1 + 1", "_('word')")] == [
        *("20", "21", "", "2"),
        "'word'",
    ]


async def test_an_import_gives_the_edited_module_and_what_uses_it(manager):
    await manager.upload("rates.py", b"RATE = 1\nOLD = 0\n")
    await manager.upload("prices.py", b"from rates import RATE\nPRICE = 10 * RATE\n")
    assert await value(manager, "import prices, rates; prices.PRICE") == "10"

    await manager.upload("rates.py", b"RATE = 2\nNEW = 0\n")
    stale = await manager.execute(code="rates.RATE")
    assert (stale.stdout, "an import gets the new version" in stale.notice) == ("1\n", True)
    assert await value(manager, "import prices; prices.PRICE, hasattr(rates, 'OLD')") == "(20, False)"

    await manager.upload("rates.py", b"RATE = (")
    assert "SyntaxError" in (await manager.execute(code="import rates")).stderr
    rewrite = "with open('rates.py', 'w') as file: file.write('RATE = {}')\n"
    assert await value(manager, rewrite.format(3) + "from prices import PRICE\nPRICE") == "30"
    assert await value(manager, rewrite.format(44) + "import importlib\nimportlib.reload(rates).RATE") == "44"


@pytest.mark.parametrize(
    "use", ["Pool(2).map(time.sleep, [99] * 9)", "with Pool(2) as p: p.map(time.sleep, [99])"]
)
async def test_a_pool_that_times_out_leaves_nothing(manager, use):
    held = "threading.active_count(), len(os.listdir('/proc/self/fd'))"
    before = await value(manager, f"import os, threading, time; from multiprocessing import Pool; {held}")

    with pytest.raises(SandboxTimeoutError, match="variables are kept"):
        await manager.execute(code=use)

    assert await value(manager, held) == before
