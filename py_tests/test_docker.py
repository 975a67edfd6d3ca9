"""The Docker provider's policy mapping, and kills that need Docker to arrange."""

import json
import subprocess

import pytest
from agentkernel.sandbox.errors import SandboxProvisionError, SandboxTimeoutError

from ak_sandbox import ProcessKiller
from lab.backends import docker_cli, running, started


@pytest.fixture
async def with_entry_point(app, docker, engine):
    """Makes a variant of the image that has an entry point and `more` instructions, and gives its name."""
    image = f"{engine}:entry-point"

    def make(argv, *more):
        source = docker_cli("create", engine, "true")
        changes = [f"--change={line}" for line in (f"ENTRYPOINT {json.dumps(argv)}", *more)]
        docker_cli("commit", *changes, source, image)
        docker_cli("rm", source)
        return image

    yield make
    await app.close()
    docker_cli("rmi", "--force", image)


async def test_the_policy_becomes_the_containers_settings(app, docker):
    manager = app.start(
        docker.profile({"network_egress": "deny", "cpu": 0.5, "memory_mb": 128}, runtime="runc")
    )

    (container,) = json.loads(docker_cli("inspect", await started(manager)))

    settings = [
        container["HostConfig"][key]
        for key in ("NetworkMode", "NanoCpus", "Memory", "Runtime", "ReadonlyRootfs")
    ]
    assert settings == ["none", 500_000_000, 128 * 2**20, "runc", False]
    assert container["Config"]["Labels"]["agentkernel.io/profile"] == "default"


async def test_an_unknown_runtime_is_named(app, docker):
    with pytest.raises(SandboxProvisionError, match="no-such-runtime"):
        await started(app.start(docker.profile(runtime="no-such-runtime")))


async def test_a_stopped_container_is_started_again(app, docker):
    manager = app.start(docker.profile())
    await manager.upload("file", b"kept")

    docker_cli("stop", await started(manager))

    assert await manager.download("file") == b"kept"


@pytest.mark.parametrize(
    ("argv", "block"),
    [
        (["/bin/bash"], {}),
        (["/bin/bash"], {"resident_runner": False, "hardened": True}),
        (["/bin/sh", "-c"], {}),
        (["python"], {"shell": False}),
    ],
)
async def test_an_entry_point_that_does_not_run_its_arguments_is_no_obstacle(
    app, docker, with_entry_point, argv, block
):
    manager = app.start(docker.profile(image=with_entry_point(argv), **block))

    for _ in range(2):  # The provider remembers what the first sandbox showed.
        app.new_user()
        await manager.upload("file", b"kept")
        result = await manager.execute(code="print(open('file').read())")

        assert (result.stdout, result.notice) == ("kept\n", None)


@pytest.mark.parametrize("set_up", ["echo ready >/tmp/state", "sleep 0.5; echo ready >/tmp/state"])
async def test_an_entry_point_that_sets_things_up_has_run_before_the_first_call(
    app, docker, with_entry_point, set_up
):
    manager = app.start(docker.profile(image=with_entry_point(["sh", "-c", f'{set_up}; exec "$@"', "sh"])))

    assert (await manager.execute(command="cat /tmp/state")).stdout == "ready\n"


async def test_a_set_up_script_that_fails_is_never_left_out(app, docker, with_entry_point):
    manager = app.start(docker.profile(image=with_entry_point(["sh", "-c", 'false && exec "$@"', "sh"])))

    for _ in range(2):
        with pytest.raises(SandboxProvisionError, match=r"entry point .* exit code 1"):
            await started(manager)

    assert docker.sandboxes() == set()


async def test_an_images_volumes_are_warned_of_under_a_read_only_root(app, docker, with_entry_point, logs):
    manager = app.start(
        docker.profile(image=with_entry_point([], "VOLUME /data /workspace"), hardened=True, workspace_mb=64)
    )

    for _ in range(2):
        app.new_user()
        await started(manager)

    (warning,) = logs("ak.sandbox.provider")
    assert "/data" in warning and "/workspace" not in warning


async def test_a_child_of_another_user_is_killed(app, docker, sleeper):
    manager = app.start(docker.profile({"timeout": 2}))

    with pytest.raises(SandboxTimeoutError, match="it was killed"):
        await manager.execute(command=f"(setsid setpriv --reuid 99 {sleeper} >/dev/null 2>&1 &); sleep 99")

    assert await running(manager, sleeper) == 0


async def test_at_the_pid_limit_the_kill_works_or_says_that_it_did_not(app, docker, sleeper):
    manager = app.start(docker.profile({"timeout": 2}))
    container = await started(manager)
    docker_cli("update", "--pids-limit", "40", container)
    fill = (
        f"import subprocess\nwhile True:\n  try: subprocess.Popen({sleeper.split()})\n  except OSError: pass"
    )

    with pytest.raises(SandboxTimeoutError) as timeout:
        await manager.execute(code=fill)

    assert (sleeper in docker_cli("top", container)) == ("could not be confirmed" in str(timeout.value))


async def test_process_killer_serves_providers_written_in_python(app, docker, sleeper):
    manager = app.start(docker.profile())
    container, doomed, spared = await started(manager), ProcessKiller.new_marker(), ProcessKiller.new_marker()
    marked = [f"--env={name}={value}" for name, value in ProcessKiller.environment(doomed).items()]
    docker_cli("exec", "-d", *marked, container, *sleeper.split())
    docker_cli("exec", "-d", container, *ProcessKiller.wrap(["env", "-i", *sleeper.split()], doomed))
    docker_cli("exec", "-d", container, *ProcessKiller.wrap(sleeper.split(), spared))
    assert await running(manager, sleeper) == 3

    subprocess.run(["docker", "exec", container, *ProcessKiller.argv(doomed)], check=True)

    assert await running(manager, sleeper) == 1
    assert (ProcessKiller.MARKER_ENV, ProcessKiller.KILL_TIMEOUT_SECONDS) == ("AK_EXEC_ID", 5)
