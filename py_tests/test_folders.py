"""Folders into and out of a sandbox."""

import asyncio
import contextlib
import io
import subprocess
import tarfile

import pytest
from agentkernel.sandbox.errors import SandboxError, SandboxPolicyError

from ak_sandbox.files import folders
from lab.projects import output

LISTING = "find . -mindepth 1 -printf '%p %y %m %l\\n' -type f -exec md5sum {} ';' | LC_ALL=C sort"


def listing(folder):
    return subprocess.check_output(LISTING, shell=True, cwd=folder, text=True).strip()


@pytest.fixture
def source(tmp_path):
    (folder := tmp_path / "source").mkdir()
    make = "mkdir -p 'a b/empty' && echo é > 'a b/é.txt' && echo x > run && chmod 755 run && ln run twin && ln -s 'a b' near"
    subprocess.run(make, shell=True, cwd=folder, check=True)
    return folder


def archive(*members):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as tar:
        for name, target in members:
            member = tarfile.TarInfo(name)
            member.type, member.linkname = (tarfile.SYMTYPE if target else tarfile.REGTYPE), target
            tar.addfile(member)
    return packed.getvalue()


@pytest.mark.parametrize("each_provider", ["local", "bubblewrap", "docker", "kubernetes"], indirect=True)
async def test_a_folder_goes_in_beside_what_is_there_and_comes_out_the_same(
    app, each_provider, source, tmp_path
):
    manager = app.start(each_provider.profile({"strict": False}))
    await output(manager, "mkdir -p repo && echo old > repo/run && echo mine > repo/mine")

    await manager.upload_folder("repo", source)

    assert await output(manager, "cat repo/mine && rm repo/mine") == "mine"
    assert await output(manager, f"cd repo && {LISTING}") == listing(source)
    await manager.download_folder("repo", tmp_path / "out")
    assert listing(tmp_path / "out") == listing(source)


async def test_what_cannot_be_transferred_is_refused_and_nothing_is_lost(app, bubblewrap, source, tmp_path):
    manager = app.start(bubblewrap.profile(max_file_bytes=100_000))
    await output(
        manager, "mkdir -p repo/run bad big && ln -s /etc bad/out && head -c 200000 /dev/zero > big/file"
    )
    before = await output(manager, LISTING)

    for call, error, cause in [
        (manager.upload_folder("repo", source), SandboxError, "only one of the two is a folder"),
        (manager.upload_folder("../repo", source), SandboxPolicyError, "escapes"),
        (manager.upload_folder("bad/out/x", source), SandboxPolicyError, "leaves the workspace"),
        (manager.download_folder("bad/out", tmp_path / "out"), SandboxPolicyError, "leaves the workspace"),
        (manager.download_folder("bad", tmp_path / "out"), SandboxPolicyError, "out' leaves its folder"),
        (manager.download_folder("big", tmp_path / "out"), SandboxPolicyError, "raise max_file_bytes"),
        (manager.download_folder("none", tmp_path / "out"), FileNotFoundError, "no folder at 'none'"),
        (manager.download_folder("repo", source), FileExistsError, "not an empty folder"),
    ]:
        with pytest.raises(error, match=cause):
            await call
    (source / "far").symlink_to("../elsewhere")
    with pytest.raises(SandboxPolicyError, match="far' leaves its folder"):
        await manager.upload_folder("new", source)

    assert await output(manager, LISTING) == before and not (tmp_path / "out").exists()


async def test_a_folder_that_cannot_be_written_stops_an_upload_before_any_change(app, bubblewrap, source):
    manager = app.start(bubblewrap.profile())
    await output(manager, "mkdir -p 'repo/a b' && chmod 555 'repo/a b' && echo old | tee repo/run repo/twin")
    before = await output(manager, LISTING)

    with pytest.raises(SandboxError, match="'repo/a b' is not a folder that can be written"):
        await manager.upload_folder("repo", source)

    assert await output(manager, LISTING) == before


@pytest.mark.parametrize("each_provider", ["local", "bubblewrap", "docker"], indirect=True)
async def test_a_cancelled_upload_leaves_nothing(app, each_provider, source):
    (source / "large").write_bytes(bytes(40_000_000))
    manager, delay = app.start(each_provider.profile({"strict": False})), 0.02
    await output(manager, "true")

    while not (left := await output(manager, "ls -A")):
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(manager.upload_folder("repo", source), delay)
        delay *= 1.3

    assert left == "repo" and delay > 0.03


@pytest.mark.parametrize(
    "members",
    [[("../x", "")], [("up", "..")], [("a", "."), ("b", "a/..")], [("a", "b"), ("b", "a"), ("c", "a/../..")]],
)
def test_an_archive_cannot_leave_its_folder(tmp_path, members):
    with pytest.raises(SandboxPolicyError, match="leaves its folder"):
        folders.unpack(archive(*members), tmp_path / "in" / "out")

    assert not list((tmp_path / "in").iterdir())


async def test_an_environment_can_be_left_out_both_ways(app, bubblewrap, source, tmp_path):
    manager, expected = app.start(bubblewrap.profile()), listing(source)
    (source / ".venv").symlink_to("/usr")

    await manager.upload_folder("repo", source, exclude=[".venv"])
    await output(manager, "mkdir 'repo/a b/.venv' && ln -s /bin/sh 'repo/a b/.venv/python'")
    await manager.download_folder("repo", tmp_path / "out", exclude=[".v*"])

    assert listing(tmp_path / "out") == expected
