"""The Docker provider on a real Podman, which refuses some of Docker's options and has networks of its own."""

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


@pytest.fixture
async def podman(app, engine):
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


# Loading the image takes most of the time, so one test has every case.
async def test_hardened_sandboxes_work_and_open_ones_are_apart(app, podman):
    async def output(command):
        result = await manager.execute(command=command)
        assert (result.exit_code, result.notice) == (0, None), result
        return result.stdout.strip()

    for block, is_in_memory in ({}, False), ({"workspace_mb": 64}, True):
        policy = {"network_egress": "deny", "memory_mb": 512}
        manager = app.start(podman.profile(hardened=True, policy=policy, **block))
        assert await output("touch file /tmp/file && ! touch /file && id -u") != "0"
        assert (await output("stat --file-system --format %T .") == "tmpfs") == is_in_memory
        await app.close()

    manager = app.start(podman.profile())
    await output("echo private > file; python -m http.server 8000 >/dev/null 2>&1 &")
    fetch = "python -c \"import urllib.request as web; print(web.urlopen('http://{}:8000/file', timeout=3).read())\""
    fetch = fetch.format((await output("hostname -i")).split()[-1])
    assert "private" in await output(f"for _ in $(seq 100); do {fetch} && break; sleep 0.1; done")
    app.new_user()
    other = await manager.execute(command=fetch)
    assert other.exit_code != 0 and "URLError" in other.stderr
