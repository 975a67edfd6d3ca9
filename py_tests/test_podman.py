"""The Docker provider on a real Podman, which refuses some of Docker's options and has networks of its own."""

import pytest
from agentkernel.sandbox.errors import SandboxError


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

    # Podman resets the connection of a program that ends with input unread.
    manager = app.start(podman.profile({"network_egress": "deny"}, resident_runner=False, workspace_mb=4))
    await output("mkdir folder")
    with pytest.raises(IsADirectoryError):
        await manager.upload("folder", bytes(20_000_000))
    with pytest.raises(SandboxError, match="No space left"):
        await manager.upload("large", bytes(20_000_000))
    await app.close()

    manager = app.start(podman.profile(network="ak-sandbox"))
    await output("echo private > file; python -m http.server 8000 >/dev/null 2>&1 &")
    fetch = "python -c \"import urllib.request as web; print(web.urlopen('http://{}:8000/file', timeout=3).read())\""
    fetch = fetch.format((await output("hostname -i")).split()[-1])
    assert "private" in await output(f"for _ in $(seq 100); do {fetch} && break; sleep 0.1; done")
    app.new_user()
    other = await manager.execute(command=fetch)
    assert other.exit_code != 0 and "URLError" in other.stderr

    manager = app.start(podman.profile())
    assert await output("ls /sys/class/net; echo $https_proxy") == "lo\nhttp://127.0.0.1:31280"
