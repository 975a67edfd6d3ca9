"""The providers that the shared suites run on."""

import asyncio
import json
import shutil
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from agentkernel.core import config

from lab.packages import static_index
from lab.servers import wait_until
from lab.sharing import DEPLOYMENT

LAB = Path(__file__).parent
INSIDE = "http://127.0.0.1:8099"


@dataclass
class Backend:
    type: str
    block: dict = field(default_factory=dict)

    def profile(self, policy=None, *, scope="per_session", **block):
        return {"type": self.type, "scope": scope, "policy": policy or {}, self.type: self.block | block}

    @property
    def outlives_calls(self):
        """Whether a background process may keep a call's output open."""
        return self.block.get("resident_runner", True)

    def has_file(self, sandbox_id, name):
        """Looks in the workspace without the provider, which runs one call at a time."""
        return Path(sandbox_id, name).exists()


class Bubblewrap(Backend):
    def sandboxes(self):
        return {path.name for path in Path(self.block["workdir"]).iterdir()}

    def has_file(self, sandbox_id, name):
        return Path(self.block["workdir"], sandbox_id, "workspace", name).exists()

    def remove(self, sandbox_id):
        shutil.rmtree(Path(self.block["workdir"], sandbox_id))


def docker_cli(*arguments, check=True, **options):
    return subprocess.run(
        ["docker", *arguments], check=check, capture_output=True, text=True, **options
    ).stdout.strip()


class Docker(Backend):
    def sandboxes(self):
        """The ids of this worker's containers, which have its deployment in their label or their image's name."""
        columns = '{{.ID}} {{.Image}} {{.Label "agentkernel.io/deployment"}}'
        lines = docker_cli("ps", "--all", "--no-trunc", "--format", columns).splitlines()
        return {line.split()[0] for line in lines if DEPLOYMENT in line}

    def has_file(self, sandbox_id, name):
        return name in docker_cli("exec", sandbox_id, "ls", "/workspace").split()

    def inspect(self, sandbox_id):
        return json.loads(docker_cli("inspect", sandbox_id))[0]

    def remove(self, sandbox_id):
        docker_cli("rm", "--force", sandbox_id, check=False)

    def stock_provider(self):
        from agentkernel.sandbox.providers.docker import DockerSandboxProvider

        return DockerSandboxProvider(config._SandboxDockerConfig(**self.block))


async def started(manager):
    """Runs a command, and gives the id of its sandbox."""
    await manager.execute(command="true")
    return manager.list_sessions()[0].sandbox_id


async def call_in_flight(manager, backend, command):
    """Starts `command`, and gives its task once it has begun. It leaves the file `began`."""
    sandbox_id = await started(manager)
    call = asyncio.create_task(manager.execute(command=f"touch began; {command}"))
    await asyncio.to_thread(wait_until, lambda: call.done() or backend.has_file(sandbox_id, "began"))
    return call


async def serve_index_inside(manager):
    """Serves the lab's index at INSIDE, on the sandbox's own loopback, which any engine lets it reach."""
    for path, content in static_index(INSIDE).items():
        await manager.upload(f"index/{path}", content)
    started = await manager.execute(
        code="""
import socket, subprocess, time
quiet = dict(stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
subprocess.Popen('python -m http.server -b 127.0.0.1 -d index 8099'.split(), **quiet)
while socket.socket().connect_ex(('127.0.0.1', 8099)): time.sleep(0.05)
"""
    )
    assert started.exit_code == 0, started


# Lists the command lines of live processes, with no ps.
LIST_PROCESSES = """
import glob
for path in glob.glob('/proc/[0-9]*/cmdline'):
    try:
        print(open(path).read().replace(chr(0), ' ')[:200].strip())
    except (OSError, ValueError):
        pass
"""


async def running(manager, command_line):
    """How many processes in the sandbox have exactly this command line."""
    result = await manager.execute(code=LIST_PROCESSES)
    assert result.exit_code == 0, result
    return result.stdout.splitlines().count(command_line)
