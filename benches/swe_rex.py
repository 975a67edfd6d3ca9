"""SWE-ReX, the fastest peer that runs without a cloud, with its server mounted into a lab container."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from lab.backends import docker_cli
from lab.servers import free_port

REQUIREMENTS = ["swe-rex==1.4.0", "aiohttp"]
LAB_NETWORK = "/run/netns/ak-lab-engine"
CLIENT = """
import asyncio, sys, time
from swerex.runtime.abstract import Command
from swerex.runtime.remote import RemoteRuntime
async def main():
    runtime = RemoteRuntime(host="http://127.0.0.1", port=int(sys.argv[1]), auth_token="bench")
    await runtime.wait_until_alive(timeout=120)
    for _ in sys.stdin:
        began = time.perf_counter()
        assert (await runtime.execute(Command(command="true", shell=True))).exit_code == 0
        print(time.perf_counter() - began, flush=True)
asyncio.run(main())
"""


@contextlib.contextmanager
def swe_rex():
    """Yields a function that times one no-op command."""
    install = [
        Path(sys.executable).with_name("uv"),
        "pip",
        "install",
        "--quiet",
        "--python",
        sys.executable,
        *REQUIREMENTS,
    ]
    version = docker_cli("run", "--rm", "ak-lab/full", "python", "-V").split()[1]
    with tempfile.TemporaryDirectory() as directory:
        subprocess.run([*install, "--target", f"{directory}/client"], check=True)
        subprocess.run([*install, "--target", f"{directory}/server", "--python-version", version], check=True)
        port = free_port()
        options = f"-d -p 127.0.0.1:{port}:8000 -v {directory}/server:/rex:ro -e PYTHONPATH=/rex"
        container = docker_cli(
            "run", *options.split(), "ak-lab/full", "python", "-m", "swerex", "--auth-token", "bench"
        )
        # The lab's engine publishes ports in its own network.
        enter = ["nsenter", f"--net={LAB_NETWORK}"] if "/ak-lab/" in os.environ.get("DOCKER_HOST", "") else []
        environment = os.environ | {"PYTHONPATH": f"{directory}/client", "SWE_REX_LOG_STREAM_LEVEL": "ERROR"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        try:
            with subprocess.Popen(
                [*enter, sys.executable, "-c", CLIENT, str(port)], env=environment, **pipes
            ) as client:

                def ask(_):
                    print(file=client.stdin, flush=True)
                    return json.loads(client.stdout.readline())

                yield ask
        finally:
            docker_cli("rm", "--force", container)
