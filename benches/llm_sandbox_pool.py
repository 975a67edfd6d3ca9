"""llm-sandbox's pool of Docker containers. Unlike ours, it hands a used container to the next user."""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

REQUIREMENT = "llm-sandbox[docker]==0.3.46"
CLIENT = """
import sys, time
from llm_sandbox import SandboxSession
from llm_sandbox.pool import PoolConfig, create_pool_manager
options = dict(image="ak-lab/full", skip_environment_setup=True, keep_template=True, runtime_configs={"command": "sh"})
with create_pool_manager(config=PoolConfig(min_pool_size=2, max_pool_size=2), **options) as pool:
    for _ in sys.stdin:
        began = time.perf_counter()
        with SandboxSession(pool=pool) as session:
            assert session.execute_command("true").exit_code == 0
            print(time.perf_counter() - began, flush=True)
"""


@contextlib.contextmanager
def llm_sandbox_pool():
    """Yields a function that times a new session and its first command."""
    uv = Path(sys.executable).with_name("uv")
    with tempfile.TemporaryDirectory() as directory:
        install = [
            "pip",
            "install",
            "--quiet",
            "--python",
            sys.executable,
            "--target",
            directory,
            REQUIREMENT,
        ]
        subprocess.run([uv, *install], check=True)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(
            [sys.executable, "-c", CLIENT], env=os.environ | {"PYTHONPATH": directory}, **pipes
        ) as client:

            def ask(*_):
                print(file=client.stdin, flush=True)
                return float(client.stdout.readline())

            yield ask
