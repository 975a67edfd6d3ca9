"""A real Podman, as an engine for the Docker provider."""

import contextlib
import json
import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from lab import installers
from lab.backends import Docker, docker_cli
from lab.servers import unavailable, wait_until

SETTINGS = """
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "file"
helper_binaries_dir = ["{0}/bin", "{0}/lib/podman", "{0}/libexec/podman"]
conmon_path = ["{0}/bin/conmon"]
[containers]
default_ulimits = []
"""


@contextlib.asynccontextmanager
async def podman_service(app, engine):
    """A Podman service with a store of its own, which has the lab's image."""
    if os.getuid() != 0:
        unavailable("the lab's Podman runs as root")
    package = installers.folder("podman") / "package"
    # Podman refuses a run root of more than 50 characters.
    with tempfile.TemporaryDirectory(prefix="podman-", dir="/tmp") as name:
        home = Path(name)
        (home / "containers.conf").write_text(SETTINGS.format(package))
        (home / "policy.json").write_text(json.dumps({"default": [{"type": "insecureAcceptAnything"}]}))
        variables = os.environ | {
            "CONTAINERS_CONF": str(home / "containers.conf"),
            "PATH": f"{package}/bin:{os.environ['PATH']}",
        }
        command = [
            package / "bin/podman",
            f"--root={home}/root",
            f"--runroot={home}/run",
            f"--tmpdir={home}/tmp",
        ]
        docker_cli("save", "--output", home / "image.tar", engine)
        load = ["load", "--quiet", f"--signature-policy={home}/policy.json", f"--input={home}/image.tar"]
        subprocess.run([*command, *load], env=variables, check=True)
        address = f"unix://{home}/socket"
        service = subprocess.Popen([*command, "system", "service", "--time=0", address], env=variables)
        try:
            wait_until((home / "socket").exists)
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("DOCKER_HOST", address)
                backend = Docker("docker", {"image": engine})
                yield backend
                await app.close()
                assert not backend.sandboxes() and not docker_cli("volume", "ls", "--quiet")
        finally:
            subprocess.run([*command, "rm", "--all", "--force", "--time=0"], env=variables, check=True)
            service.terminate()
            service.wait()
            subprocess.run(["umount", "--lazy", "--quiet", home / "root/overlay"])
