"""What the model is told, and what it gets back."""

import json

import pytest
from agentkernel.sandbox import tools

from ak_sandbox.errors import SandboxTimeoutError
from lab.agent import ScriptedAgent

POOL = """
import dataclasses, functools, multiprocessing
from concurrent.futures import ProcessPoolExecutor
try: import math
except ImportError: pass
OFFSET = int('100')
@dataclasses.dataclass
class Answer:
    value: int = OFFSET
def doubled(function):
    return functools.wraps(function)(lambda n: Answer(2 * function(n)))
@functools.lru_cache
def factorial(n): return math.factorial(n)
def work(n): return factorial(n) + Answer().value
work = doubled(work)
if False:
    def work(n): return Answer()
for method in ('spawn', 'forkserver'):
    with ProcessPoolExecutor(2, multiprocessing.get_context(method)) as pool:
        print([answer.value for answer in pool.map(work, [3, 4])])
"""


async def reply(tool, *arguments, **keywords):
    return json.loads(await getattr(tools, tool)(*arguments, **keywords))


async def test_what_was_printed_before_a_timeout_is_in_the_error(app, backend):
    manager = app.start(backend.profile({"timeout": 4}))

    with pytest.raises(SandboxTimeoutError, match="epoch 1"):
        await manager.execute(code="import time; print('epoch 1'); time.sleep(60)")


@pytest.mark.parametrize("stateful", [False, True])
async def test_a_pool_that_spawns_can_run_the_codes_own_functions(app, bubblewrap, stateful):
    result = await app.start(bubblewrap.profile(stateful=stateful)).execute(code=POOL)

    assert (result.stdout, result.stderr) == ("[212, 248]\n" * 2, "")


@pytest.mark.parametrize(
    "code",
    [
        "def f():\n    raise KeyError(1)\ntry: f()\nfinally: print(sorted(globals()), __import__('sys').argv)",
        "x = (",
        "from __future__ import annotations\nimport sys\nsys.exit('why \\\\ \"é\" \x7f')",
    ],
)
async def test_code_in_a_process_of_its_own_runs_as_under_plain_python(app, local, code):
    manager = app.start(local.profile())
    await manager.upload("code", code.encode())

    ours = await manager.execute(code=code)
    python = (await manager.execute(code="import sys; print(sys.executable)")).stdout.strip()
    plain = await manager.execute(command=f'{python} -c "$(cat code)"')

    assert (ours.stdout, ours.stderr, ours.exit_code) == (plain.stdout, plain.stderr, plain.exit_code)


@pytest.mark.parametrize("shell", [["bash", "-lc"], "bash -lc"])
async def test_the_shell_can_be_any_argv(app, containers, shell):
    manager = app.start(containers.profile(shell=shell))
    await manager.execute(command="echo 'export ACTIVE=yes' >> ~/.bashrc")

    result = await manager.execute(command="set -o pipefail; source /dev/null; echo $ACTIVE; false | true")

    assert (result.stdout, result.exit_code) == ("yes\n", 1)


async def test_a_file_is_read_in_parts_and_a_binary_one_is_described(app, local):
    manager = app.start(local.profile(), tool_output_max_chars=500)
    text = "".join(f'行 {number} "quoted"\n' for number in range(200))
    await manager.upload("long.txt", text.encode())
    await manager.upload("chart.png", b"\x89PNG\r\n\x1a\n" + bytes(12_000))

    parts = [await reply("read_sandbox_file", "long.txt")]
    while "next_offset" in parts[-1]:
        parts.append(await reply("read_sandbox_file", "long.txt", offset=parts[-1]["next_offset"]))
    image = await reply("read_sandbox_file", "chart.png")

    assert "".join(part["content"] for part in parts) == text and parts[0]["total_chars"] == len(text)
    assert (await reply("read_sandbox_file", "long.txt", offset=-9))["content"] == '"quoted"\n'
    assert (image["binary"], image["type"], image["size"], "content" in image) == (
        True,
        "image/png",
        12_008,
        False,
    )


async def test_a_write_says_where_the_file_is(app, bubblewrap):
    app.start(bubblewrap.profile())

    kept = [await reply("write_sandbox_file", path, "x") for path in ("/workspace/a", "b")]

    assert (await reply("run_command", "cat a b"))["stdout"] == "xx"
    assert [(said["path"], "notice" in said) for said in kept] == [("/workspace/a", False), ("b", False)]


@pytest.mark.parametrize("character", ["日", "\\x01", "\\n", '\\"'])
async def test_no_reply_is_longer_than_its_streams_limits_and_a_fixed_part(app, local, character):
    app.start(local.profile(), tool_output_max_chars=1000)
    text = f'"{character}" * 50_000'

    both = await tools.run_code(
        f"import sys; print({text}); print({text}, file=sys.stderr); open('f', 'w').write({text})"
    )
    others = [
        await tools.read_sandbox_file("f"),
        await tools.read_sandbox_file("\x01" * 4000),
        await tools.run_code("1", sandbox_session_id="\ud800" * 9000),
        await tools.check_sandbox_task("\x01" * 9000),
    ]

    assert 1800 < len(both) < 2000 + 300 and all(
        len(other.encode().decode()) < 1000 + 300 for other in others
    )
    assert character != "日" or character in both


async def test_an_installer_in_a_command_fails_at_once_and_is_told_why(app, docker):
    app.start(docker.profile({"network_egress": "deny", "package_install": {}}))

    # With no network, neither looks beyond the sandbox.
    for command in ("python -m pip install six 2>&1 | tail -n 20", "npm install left-pad"):
        said = await reply("run_command", command)
        assert (
            said["notice"].startswith("this sandbox has no network") and said["stdout"].count("Retrying") < 2
        ), said
    assert "notice" not in await reply("run_command", "pip install pip")


async def test_an_unknown_language_is_answered_with_those_that_there_are(app, local):
    app.start(local.profile())

    assert (await reply("run_code", "1", language="cobol"))["error"].startswith(
        "this sandbox cannot run cobol code; its languages are python, bash"
    )


async def test_the_guidance_states_each_profiles_terms(app):
    sealed = {
        "type": "docker",
        "policy": {
            "network_egress": "deny",
            "timeout": 45,
            "package_install": {"allow": {"python": ["pandas", "acme-*"]}},
        },
        "docker": {
            "stateful": True,
            "preinstall": {"python": ["pandas"]},
            "package_registries": {"python": "https://mirror.example.com/simple/"},
        },
    }
    listed = {
        "type": "bubblewrap",
        "policy": {"network_egress": "allowlist", "network_allow": ["api.example.com"]},
    }
    unheld = {
        "type": "local_subprocess",
        "local_subprocess": {},
        "policy": {"network_egress": "deny", "strict": False},
    }
    app.load(profiles={"default": sealed, "listed": listed, "unheld": unheld})
    await (agent := ScriptedAgent()).run()

    first, second, third = tools.get_sandbox_tools()[0].description.splitlines()[-3:]

    for words in (
        "no network",
        "after 45 s",
        "/workspace",
        "imports last",
        "only from wheels",
        "pandas, acme-*",
        "already",
    ):
        assert words in first
    assert "only api.example.com" in second and "do not last" in second and "network" not in third
    assert "offset" in agent.tools["read_sandbox_file"].parameters_json_schema["properties"]
