"""What Docker and Kubernetes sandboxes must both do, beyond the shared fault suite."""

import asyncio
import contextlib

import pytest
from agentkernel.sandbox import SandboxPolicy, SandboxPrincipal
from agentkernel.sandbox.errors import (
    SandboxCapabilityError,
    SandboxGoneError,
    SandboxProvisionError,
    SandboxTimeoutError,
)
from agentkernel.sandbox.factory import SandboxProviderFactory

from lab.backends import INSIDE, call_in_flight, running, serve_index_inside
from lab.packages import installers
from lab.servers import free_port

ACCESS = {"principal": SandboxPrincipal(subject="agent"), "policy": SandboxPolicy()}
INSTALLS = {"package_install": {"ecosystems": ["python", "node"]}}
READ_ONLY = {"fs_allow_write": ["/workspace"]}
RUNTIMES = {"python": ["python", "-c"], "node": ["node", "-e"]}


@pytest.mark.parametrize(
    ("image", "policy", "shell"),
    [("full", {}, True), ("nonroot", {}, True), ("nonroot", READ_ONLY, True), ("noshell", READ_ONLY, False)],
)
async def test_pip_and_npm_install_and_their_packages_run(app, containers, image, policy, shell):
    block = {"package_installers": installers(INSIDE), "language_runtimes": RUNTIMES, "shell": shell}
    manager = app.start(containers.profile(INSTALLS | policy, image=f"ak-lab/{image}", **block))
    await serve_index_inside(manager)

    for ecosystem, spec in [("python", "lab-greeter>=1"), ("node", "lab-pad@^1")]:
        installed = await manager.install_packages([spec], ecosystem=ecosystem)
        assert installed.exit_code == 0, installed

    assert (await manager.execute(code="import lab_words; print(lab_words.VERSION)")).stdout == "1.0\n"
    long_program = f"console.log(require('lab-pad')) //{'x' * 200_000}"
    assert (await manager.execute(code=long_program, language="node")).stdout == "1.2.0\n"


def test_capabilities_belong_to_the_instance(app, resident):
    rich = resident.profile(package_installers=installers(INSIDE), language_runtimes=RUNTIMES, shell=False)
    app.load(profiles={"default": resident.profile(), "rich": rich})

    plain, rich = (SandboxProviderFactory.get(name).capabilities for name in ("default", "rich"))

    assert (plain.languages, plain.package_ecosystems, plain.shell) == (["python"], ["python"], True)
    assert (rich.languages, rich.package_ecosystems, rich.shell) == (
        ["python", "node"],
        ["python", "node"],
        False,
    )


@pytest.mark.parametrize("image", ["full", "nonroot"])
async def test_under_a_filesystem_policy_only_the_root_is_read_only(app, containers, image):
    manager = app.start(containers.profile(READ_ONLY, image=f"ak-lab/{image}"))
    await manager.upload("script", b"#!/bin/sh\necho ran")

    result = await manager.execute(
        command="chmod +x script; ./script; cp /bin/true .; ./true && touch /tmp/a ~/b && echo wrote; touch /var/tmp/c"
    )

    assert result.stdout == "ran\nwrote\n" and "Read-only" in result.stderr
    assert await manager.download("script") == b"#!/bin/sh\necho ran"


async def test_a_non_root_user_owns_its_uploads(app, containers):
    manager = app.start(containers.profile(image="ak-lab/nonroot"))
    await manager.upload("folder/file", b"a")

    result = await manager.execute(
        command="id -u; echo b >> folder/file; touch folder/new new; cat folder/file"
    )

    assert (result.stdout, result.stderr) == ("1234\nab\n", "")


@pytest.mark.parametrize(("image", "shell"), [("full", True), ("busybox", True), ("noshell", False)])
async def test_a_program_that_ends_with_its_input_unread_is_not_waited_for(app, kubernetes, image, shell):
    block = {"image": f"ak-lab/{image}", "shell": shell, "resident_runner": False}
    manager = app.start(kubernetes.profile({"timeout": 20}, **block))
    await manager.upload("folder/file", b"kept")

    # The cluster loses such an exit only now and then.
    for _ in range(12):
        with pytest.raises(IsADirectoryError):
            await manager.upload("folder", bytes(20_000_000))

    await manager.upload("folder/large", bytes(200_000))
    assert [await manager.download(f"folder/{name}") for name in ("file", "large")] == [
        b"kept",
        bytes(200_000),
    ]


async def test_the_kill_of_a_program_with_input_pending_is_confirmed(app, kubernetes):
    manager = app.start(kubernetes.profile({"timeout": 3}, resident_runner=False))
    # The upload's helper calls `head` to read its input, and this one reads none.
    await manager.execute(command="printf '#!/bin/sh\\nsleep 99' > /usr/bin/head")

    with pytest.raises(SandboxTimeoutError, match="it was killed"):
        await manager.upload("file", bytes(20_000_000))

    # Nor does what discarded the input stay.
    left = "until ! grep -qx cat /proc/[0-9]*/comm; do sleep 0.1; done"
    assert (await manager.execute(command=left)).exit_code == 0


async def test_what_the_image_has_in_the_workspace_is_there(app, resident):
    manager = app.start(resident.profile(image="ak-lab/seeded", scope="per_call"))

    assert [await manager.download("file") for _ in range(2)] == [b"shipped\n"] * 2


async def test_orphans_are_reaped(app, containers):
    manager = app.start(containers.profile())
    await manager.execute(command="for i in $(seq 50); do (sleep 0.1 >/dev/null 2>&1 &); done")

    zombies = await manager.execute(command="sleep 0.5; grep -l '^State:.Z' /proc/[0-9]*/status")

    assert zombies.stdout == ""


async def test_each_call_has_a_fresh_marker_and_the_same_surroundings(app, containers):
    manager = app.start(containers.profile())
    show = "import os; print(os.environ.pop('AK_EXEC_ID'), os.getcwd(), os.getuid())"

    first, second = [(await manager.execute(code=show)).stdout.split() for _ in range(2)]

    assert first[0] != second[0] and first[1:] == second[1:] == ["/workspace", "0"]


async def test_a_command_that_closes_its_output_is_waited_for(app, containers):
    manager = app.start(containers.profile())

    assert (await manager.execute(command="exec >&- 2>&-; sleep 3; exit 4")).exit_code == 4


async def test_a_fork_storm_is_killed(app, containers):
    manager = app.start(containers.profile({"timeout": 2}))
    storm = "import os, time\nend = time.time() + 20\nwhile time.time() < end:\n  if os.fork(): os._exit(0)\n  os.setsid()"
    await manager.upload("storm.py", storm.encode())

    with pytest.raises(SandboxTimeoutError, match="it was killed"):
        await manager.execute(command="env -i /usr/bin/python3 storm.py >/dev/null 2>&1; sleep 99")

    last_id = "sleep 0.3 & a=$!; wait; true & echo $(($! - a))"
    assert int((await manager.execute(command=last_id)).stdout) < 20


async def test_an_image_with_only_busybox_runs_commands_moves_files_and_kills(app, containers, sleeper):
    manager = app.start(containers.profile({"timeout": 2}, image="ak-lab/busybox"))
    await manager.upload("a/file", b"content")
    await manager.execute(command=f"{sleeper}0 >/dev/null 2>&1 &")

    with pytest.raises(SandboxTimeoutError, match="it was killed"):
        await manager.execute(command=f"(env -i /bin/setsid /bin/{sleeper} >/dev/null 2>&1 &); {sleeper}")

    processes = (await manager.execute(command="ps -o args")).stdout.split()
    assert [word for word in processes if word.startswith(sleeper.split()[1])] == [sleeper.split()[1] + "0"]
    assert await manager.download("a/file") == b"content"


async def test_without_a_shell_code_and_files_work_and_timeouts_kill(app, containers):
    manager = app.start(containers.profile({"timeout": 2}, image="ak-lab/noshell", shell=False))
    await manager.upload("a/spin.py", b"while True: pass")

    with pytest.raises(SandboxCapabilityError, match="shell"):
        await manager.execute(command="true")
    with pytest.raises(SandboxTimeoutError, match="it was killed"):
        await manager.execute(
            code="import subprocess; subprocess.run(['python', 'a/spin.py'], start_new_session=True)"
        )

    assert await running(manager, "python a/spin.py") == 0
    assert await manager.download("a/spin.py") == b"while True: pass"
    for path, error in [("a", IsADirectoryError), ("b", FileNotFoundError)]:
        with pytest.raises(error):
            await manager.download(path)


async def test_an_image_with_no_shell_fails_and_names_the_key(app, resident):
    manager = app.start(resident.profile(image="ak-lab/noshell"))

    with pytest.raises(SandboxProvisionError, match="shell: false"):
        await manager.execute(code="1")


async def test_the_memory_limit_is_named_when_it_is_hit(app, containers):
    manager = app.start(containers.profile({"memory_mb": 64}))

    result = await manager.execute(code="hog = [b'x' * 10**7 for _ in range(100)]")

    assert result.exit_code == 137 and "memory limit of 64 MB" in result.notice


async def test_a_sandbox_removed_in_a_call_is_gone_and_the_next_call_heals(app, containers):
    manager = app.start(containers.profile())
    call = await call_in_flight(manager, containers, "sleep 99")

    await asyncio.to_thread(containers.remove, manager.list_sessions()[0].sandbox_id)

    with pytest.raises(SandboxGoneError):
        await call
    assert "recreated" in (await manager.execute(command="true")).notice


async def test_a_sandbox_removed_between_calls_is_replaced(app, containers):
    manager = app.start(containers.profile())
    await manager.execute(command="true")

    containers.remove(manager.list_sessions()[0].sandbox_id)

    assert "recreated" in (await manager.execute(command="true")).notice


async def test_a_missing_image_is_named(app, resident):
    # A pod waits for a registry that refuses connections, since that may pass.
    block = {"create_timeout": 5} if resident.type == "kubernetes" else {}
    manager = app.start(resident.profile(image=f"127.0.0.1:{free_port()}/no-such-image", **block))

    with pytest.raises(SandboxProvisionError, match="no-such-image"):
        await manager.execute(command="true")


@pytest.mark.parametrize("delay", [0.005, 0.05, 0.2])
async def test_a_cancelled_create_leaves_nothing(app, resident, delay):
    app.load(resident.profile())
    provider, before = SandboxProviderFactory.get(), resident.sandboxes()

    with contextlib.suppress(TimeoutError):
        await provider.destroy((await asyncio.wait_for(provider.create(**ACCESS), delay)).id)

    assert resident.sandboxes() == before


@pytest.mark.parametrize("sandbox_id", ["../version", "x/../../y?z", "", "a b\n"])
async def test_an_id_is_never_more_than_an_id(app, resident, sandbox_id):
    app.load(resident.profile())
    provider = SandboxProviderFactory.get()

    await provider.destroy(sandbox_id)
    with pytest.raises(SandboxGoneError):
        await provider.attach(sandbox_id, **ACCESS)


async def test_calls_in_many_sandboxes_at_once_are_independent(app, containers):
    manager = app.start(containers.profile())

    async def user(number):
        app.new_user()
        await manager.upload("mine", str(number).encode())
        return {(await manager.execute(command="cat mine")).stdout for _ in range(5)}

    assert await asyncio.gather(*map(user, range(4))) == [{str(number)} for number in range(4)]


async def test_a_sandbox_made_by_the_stock_provider_is_attached_to(app, containers, sleeper):
    stock = containers.stock_provider()
    made = await stock.create(**ACCESS)
    try:
        await made.execute_command("echo kept > file")
        app.load(containers.profile())

        ours = await SandboxProviderFactory.get().attach(made.id, **ACCESS)

        assert await ours.download_file("file") == b"kept\n"
        with pytest.raises(SandboxTimeoutError, match="it was killed"):
            await ours.execute_command(sleeper, 1)
    finally:
        containers.remove(made.id)


async def test_an_attach_to_target_is_never_killed_in_or_removed(app, resident, sleeper):
    app.load(resident.profile())
    target = await SandboxProviderFactory.get().create(**ACCESS)
    try:
        manager = app.start(
            resident.profile({"timeout": 1}, attach_to=target.id) | {"environment": "attached"}
        )

        with pytest.raises(SandboxTimeoutError, match=r"could not be confirmed.*attach_to"):
            await manager.execute(command=f"{sleeper}; true")

        assert await running(manager, sleeper) == 1
        assert (await manager.execute(command="echo $AK_EXEC_ID; pwd")).stdout == "\n/workspace\n"
        await manager.destroy_session("default:default")
        assert target.id in resident.sandboxes()
    finally:
        resident.remove(target.id)
