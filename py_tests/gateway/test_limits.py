"""One user's input does not fail another's install. Its cost in time and memory is for the benchmarks."""

import asyncio
import hashlib
import os
import subprocess

import pytest
from test_installs import blocked, receipt

from lab import installers
from lab.servers import wait_until

UV = installers.block(python=installers.UV)
# Fetches one wheel and asks for two pages. A real installer would itself be slow on that wheel.
FETCH = """
import http.client, os
for path in ("lab-app/", "lab-app/lab_app-1.0-py3-none-any.whl", "heavy/", "stranger/"):
    connection = http.client.HTTPConnection(os.environ["http_proxy"].split("/")[2])
    connection.request("GET", os.environ["PIP_INDEX_URL"] + f"/{path}")
    response = connection.getresponse()
    response.read()
    print(response.status)
"""


@pytest.fixture
def as_new_user(app):
    async def install(manager, name, ecosystem="python"):
        app.new_user()
        return await manager.install_packages([name], ecosystem=ecosystem)

    return install


@pytest.fixture
def small_volume(cache):
    """Makes the cache a volume of 1 MiB."""
    cache.mkdir()
    if os.geteuid() or subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "lab", cache]).returncode:
        pytest.skip("filling a volume needs the right to mount a tmpfs")
    yield cache
    subprocess.run(["umount", "--lazy", cache], check=True)


def add_old_file(cache, content, used):
    path = cache / f"sha256-{hashlib.sha256(content).hexdigest()}"
    path.write_bytes(content)
    os.utime(path, (used, used))
    return path


async def test_a_wheel_with_very_many_requirements_ends_within_its_limit(gateway, upstream, as_new_user):
    upstream.add_wheel("lab-app", "1.0", ['a; extra == "x"'] * 40_000 + ["heavy[y]", "lab-app[y]"] * 20_000)
    upstream.add_wheel("heavy", "1.0")
    upstream.add_npm("lab-app", "1.0.0")
    install = {"allow": {"python": ["lab-app"]}, "timeout": 200}
    manager = gateway(install, **installers.block(python=["python", "-c", FETCH]))

    heavy, other = await asyncio.gather(
        as_new_user(manager, "lab-app"), as_new_user(manager, "lab-app", "node")
    )

    assert heavy.stdout.split() == ["200", "200", "200", "403"], heavy
    assert receipt(other) == ["lab-app 1.0.0"]


async def test_junk_pages_fail_only_the_installs_that_read_them(gateway, upstream, as_new_user):
    count = 2_000_000
    upstream.pages = {
        "/simple/lab-zeros/": (b'{"files": [%b0]}' % (b"0, " * count), "application/vnd.pypi.simple.v1+json"),
        "/simple/lab-deep/": (b'{"files": %b' % (b"[" * count), "application/vnd.pypi.simple.v1+json"),
        "/simple/lab-tag/": (b"<a %b>" % b"".join(b"a%d " % n for n in range(count // 2)), "text/html"),
        "/npm/lab-versions": (b'{"versions": {%b"": 0}}' % (b'"1": 0, ' * (count // 2)), "application/json"),
    }
    upstream.add_wheel("lab-app", "1.0")
    junk = {"lab-zeros": "python", "lab-deep": "python", "lab-tag": "python", "lab-versions": "node"}
    manager = gateway(**UV)

    *failed, other = await asyncio.gather(
        *(as_new_user(manager, *request) for request in junk.items()), as_new_user(manager, "lab-app")
    )

    notices = dict(zip(junk, map(blocked, failed), strict=True))
    del notices["lab-tag"]  # That page can be read: it lists no file.
    assert all(f"{name}: " in notice for name, notice in notices.items()), notices
    assert receipt(other) == ["lab-app 1.0"]


async def test_a_hung_download_does_not_hold_up_another_user(gateway, upstream, as_new_user):
    for name in ("lab-slow", "lab-app"):
        upstream.add_wheel(name, "1.0")
    upstream.faults["/files/lab_slow"] = "hang"
    manager = gateway(**UV)
    slow = asyncio.create_task(as_new_user(manager, "lab-slow"))
    await asyncio.to_thread(wait_until, upstream.downloads)

    other, was_waiting = await as_new_user(manager, "lab-app"), not slow.done()
    slow.cancel()
    await asyncio.gather(slow, return_exceptions=True)

    assert receipt(other) == ["lab-app 1.0"] and was_waiting


async def test_a_large_cache_from_an_earlier_worker_is_used_and_trimmed_oldest_first(
    gateway, upstream, cache
):
    upstream.add_wheel("lab-app", "1.0", ["lab-new"])
    cache.mkdir()
    reused = add_old_file(cache, *upstream.files.values(), used=0)
    old = [add_old_file(cache, b"%1000d" % number, used=number + 1) for number in range(3000)]
    upstream.add_wheel("lab-new", "1.0")

    result = await gateway(package_cache_bytes=1_000_000, **UV).install_packages(["lab-app"])

    assert len(receipt(result)) == 2 and upstream.downloads() == ["/files/lab_new-1.0-py3-none-any.whl"]
    wait_until(lambda: not any(path.exists() for path in old[:2000]))
    assert reused.exists() and old[-1].exists()


@pytest.mark.parametrize("filler", ["cached", "foreign"])
async def test_a_full_volume_does_not_fail_an_install(gateway, upstream, small_volume, filler):
    digest = upstream.add_wheel("lab-app", "1.0", files={"padding": "x" * 300_000})
    path = add_old_file(small_volume, b"x" * (2**20 - 8192), used=0)
    if filler == "foreign":
        path = path.rename(small_volume / "not-ours")

    result = await gateway(**UV).install_packages(["lab-app"])

    assert (receipt(result), result.installed[0].hash, result.notice) == (["lab-app 1.0"], digest, None)
    assert filler == "cached" or os.listdir(small_volume) == [path.name]


async def test_a_cache_that_cannot_be_made_does_not_fail_an_install(gateway, upstream, cache):
    upstream.add_wheel("lab-app", "1.0")
    cache.write_text("a file")

    assert receipt(await gateway(**UV).install_packages(["lab-app"])) == ["lab-app 1.0"]


async def test_a_source_build_is_served_when_the_caches_volume_is_full(
    gateway, bubblewrap, upstream, small_volume
):
    upstream.add_buildable("lab-source", "1.0", "FACTS['large'] = 'x' * 3_000_000")
    manager = gateway({"build_from_source": True}, backend=bubblewrap, policy={"network_egress": "deny"})

    assert receipt(await manager.install_packages(["lab-source"])) == ["lab-source 1.0"]
