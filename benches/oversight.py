"""What secrets and recall add to a request and a call, and how `inventory` scales. It needs `py_tests/lab/with-names`."""

import asyncio
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from lab.app import App
from lab.backends import Bubblewrap
from lab.keyed import KEY, serve_keyed
from lab.outside import ADDRESS, NAME

# Both hosts are one server, and only the first has a secret.
CLIENT = """
import http.client, json, os, ssl, statistics, time
context = ssl.create_default_context()
context.load_verify_locations('site.pem')
def connect(host):
    client = http.client.HTTPSConnection('127.0.0.1', int(os.environ['https_proxy'].rpartition(':')[2]), context=context)
    client.set_tunnel(host, PORT)
    return client
def timed(client, key):
    began = time.perf_counter()
    client.request('GET', '/', headers={'X-Api-Key': key})
    assert client.getresponse().read() == b'welcome'
    return time.perf_counter() - began
hosts = [(NAME, os.environ['CRM_KEY']), ('other.lab.test', KEY)]
new = [[timed(connect(host), key) for host, key in hosts] for _ in range(300)]
clients = [(connect(host), key) for host, key in hosts]
kept = [[timed(*client) for client in clients] for _ in range(1000)]
print(json.dumps([[statistics.median(times) for times in zip(*rounds)] for rounds in (new, kept)]))
"""
PACKAGES = 200


def package(number):
    name = f"lab-{number}"
    return {
        "ecosystem": "python",
        "name": name,
        "version": "1.0",
        "file": f"{name}.whl",
        "hash": f"sha256:{number:064}",
    }


async def secret_rows(app, backend, folder):
    with serve_keyed(folder / "site") as site:
        os.environ |= {"SSL_CERT_FILE": site.certificate, "LAB_KEY": KEY}
        policy = {"network_egress": "allowlist", "network_allow": [NAME, "other.lab.test", ADDRESS]}
        manager = app.start(
            backend.profile(policy, secrets={"CRM_KEY": {"from_env": "LAB_KEY", "hosts": [NAME]}})
        )
        await manager.upload("site.pem", Path(site.certificate).read_bytes())
        result = await manager.execute(
            code=f"NAME, KEY, PORT = {NAME!r}, {KEY!r}, {site.url.rpartition(':')[2]}\n{CLIENT}"
        )
        del os.environ["SSL_CERT_FILE"]
    assert result.exit_code == 0, result
    for kind, (keyed, plain) in zip(("a new", "a kept"), json.loads(result.stdout), strict=True):
        figures = f"{keyed * 1000:.2f} ms; without {plain * 1000:.2f} ms; {keyed / plain:.2f}x"
        yield f"A small request with a secret, on {kind} connection", figures, "1.5x", keyed <= 1.5 * plain


def command(app, *arguments):
    began = time.perf_counter()
    subprocess.run(
        [Path(sys.executable).with_name("ak-sandbox"), *arguments],
        cwd=app.directory,
        check=True,
        capture_output=True,
    )
    return time.perf_counter() - began


async def recall_rows(app, backend, folder):
    """Both records have the same packages. A profile with no registry makes no check."""
    registries = {"package_registries": {"python": "https://mirror.example.com/simple/"}}
    profiles = {"default": backend.profile(**registries), "unchecked": backend.profile()}
    manager = app.start(profiles=profiles, state_dir=str(folder / "recall"))
    for name in profiles:
        await manager.execute(command="true", profile=name)
    for path in folder.glob("recall/records-1/*.json"):
        path.write_text(
            json.dumps(json.loads(path.read_text()) | {"packages": [*map(package, range(PACKAGES))]})
        )
    command(app, "revoke", *(f"other-{number}==1.0" for number in range(100)))
    # A call that follows another within a second goes by the last look, and one after a pause looks again.
    for kind, pause, count in (("in a row", 0, 1500), ("after a pause", 0.55, 60)):
        times = {name: [] for name in profiles}
        for _ in range(count):
            for name, taken in times.items():
                await asyncio.sleep(pause)
                began = time.perf_counter()
                await manager.execute(command="true", profile=name)
                taken.append(time.perf_counter() - began)
        checked, unchecked = (statistics.median(taken) * 1000 for taken in times.values())
        figures = f"{checked:.2f} ms; unchecked {unchecked:.2f} ms; {checked - unchecked:+.2f} ms"
        yield (
            f"A no-op {kind}, with {PACKAGES} packages and 100 revoked",
            figures,
            "0.2 ms",
            checked - unchecked < 0.2,
        )


async def inventory_rows(app, backend, folder):
    seconds = []
    for count in (1000, 10000):
        (records := folder / f"state-{count}/records-1").mkdir(parents=True)
        deployment = app.load(backend.profile(), state_dir=str(records.parent)).deployment
        for number in range(count):
            packages = [package((number + offset) % 500) for offset in range(20)]
            record = {
                "v": 1,
                "provider": "docker",
                "id": f"{number:064x}",
                "deployment": deployment,
                "profile": "default",
            }
            (records / f"{number}.json").write_text(json.dumps(record | {"packages": packages}))
        seconds.append(min(command(app, "inventory") for _ in range(3)))
    figures = f"{seconds[1]:.1f} s; of 1,000 {seconds[0]:.1f} s; {seconds[1] / seconds[0]:.1f}x"
    yield (
        "`inventory` of 10,000 sandboxes with 20 packages each",
        figures,
        "10x",
        seconds[1] <= 10 * seconds[0],
    )


async def all_rows(folder):
    found = []
    os.environ["AK_CONFIG_PATH_OVERRIDE"] = f"{folder}/config.yaml"
    for rows in (secret_rows, recall_rows, inventory_rows):
        app = App(folder)
        try:
            found += [
                row
                async for row in rows(app, Bubblewrap("bubblewrap", {"workdir": f"{folder}/work"}), folder)
            ]
        finally:
            await app.close()
    return found


def measure():
    with tempfile.TemporaryDirectory() as directory:
        yield from asyncio.run(all_rows(Path(directory)))
