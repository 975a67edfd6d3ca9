"""The egress proxy, beside a container with an open network. The server is this process, on the engine's bridge."""

import contextlib
import ipaddress
import json
import os
import statistics
import tempfile
from pathlib import Path

from containers import interleaved
from driver import application
from lab.backends import Bubblewrap, Docker, docker_cli
from lab.outside import make_certificate
from lab.servers import Handler, serve
from swe_rex import LAB_NETWORK

MEGABYTES, BLOCK = 500, bytes(10**6)

CLIENT = """
import http.client, json, ssl, statistics, sys, time, urllib.request
context = ssl.create_default_context(cadata=CERTIFICATE)
opener = urllib.request.build_opener(urllib.request.HTTPSHandler(context=context))
def small():
    assert opener.open(URL).read() == b'ok'
def down():
    response, size = opener.open(URL + '/large'), 0
    while chunk := response.read(1 << 20):
        size += len(chunk)
    assert size == SIZE
def up():
    body = (bytes(10**6) for _ in range(SIZE // 10**6))
    assert opener.open(urllib.request.Request(URL, body, {'Content-Length': SIZE})).read() == b'ok'
def timed(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began
"""


class Site(Handler):
    def do_GET(self):
        if self.path != "/large":
            return self.reply(200, b"ok")
        self.reply(200, Content_Length=MEGABYTES * len(BLOCK))
        for _ in range(MEGABYTES):
            self.wfile.write(BLOCK)

    def do_POST(self):
        for _ in range(MEGABYTES):
            assert len(self.rfile.read(len(BLOCK))) == len(BLOCK)
        self.reply(200, b"ok")


@contextlib.contextmanager
def engine_network():
    """The lab's engine has its bridge in a network of its own, which the server and the workers must share."""
    if "/ak-lab/" not in os.environ.get("DOCKER_HOST", ""):
        yield
        return
    with open("/proc/self/ns/net") as ours, open(LAB_NETWORK) as engines:
        os.setns(engines)
        try:
            yield
        finally:
            os.setns(ours)


def measure():
    bridge = json.loads(docker_cli("network", "inspect", "bridge"))[0]["IPAM"]["Config"][0]
    address = bridge.get("Gateway") or str(ipaddress.ip_network(bridge["Subnet"])[1])
    docker = Docker("docker", {"image": "ak-lab/full"})
    allowlist = {"network_egress": "allowlist", "network_allow": [address]}
    with engine_network(), tempfile.TemporaryDirectory() as folder:
        tls, certificate = make_certificate(Path(folder), f"IP:{address}")
        with serve(Site, (address, 0), tls) as url, contextlib.ExitStack() as stack:
            apps = {}
            # Each has its own baseline, since their Pythons and TLS libraries differ.
            bubblewrap = Bubblewrap("bubblewrap", {"workdir": folder})
            for name, backend, network in (("Docker", docker, "bridge"), ("bubblewrap", bubblewrap, "host")):
                apps[name] = stack.enter_context(application(backend.profile(allowlist)))
                apps[f"open {name}"] = stack.enter_context(application(backend.profile(network=network)))
            client = f"URL, CERTIFICATE, SIZE = {url!r}, {certificate!r}, {MEGABYTES * len(BLOCK)}{CLIENT}"
            interleaved(apps, 1, "grow", 1)
            yield from rows(apps, client)


def rows(apps, client):
    def seconds(rounds, action, count=1):
        code = f"{client}print(statistics.median(timed({action}) for _ in range({count})))"
        answers = interleaved(apps, rounds, "code", code)
        medians = {name: statistics.median(float(said) for said, _ in runs) for name, runs in answers.items()}
        for name in ("Docker", "bubblewrap"):
            yield name, medians[name], medians[f"open {name}"], max(grew for _, grew in answers[name])

    for name, taken, direct, _ in seconds(7, "small", 50):
        result = f"{taken * 1000:.1f} ms; open network {direct * 1000:.1f} ms; {taken / direct:.2f}x"
        yield f"A small HTTPS request, {name}", result, "2x", taken <= 2 * direct
    for direction in ("down", "up"):
        for name, taken, direct, growth in seconds(3, direction):
            rates = f"{MEGABYTES / taken:.0f} MB/s; open network {MEGABYTES / direct:.0f} MB/s"
            result = f"{rates}; the worker grew by {growth:.1f} MB"
            yield f"{MEGABYTES} MB {direction}, {name}", result, "under 50 MB", growth < 50
    quiet = interleaved({"Docker": apps["Docker"]}, 150, "no_op")["Docker"]
    apps["Docker"]("code", f"{client}import os\nif not os.fork():\n    while True: down()")
    busy = interleaved({"Docker": apps["Docker"]}, 150, "no_op")["Docker"]
    quiet, busy = statistics.median(quiet), statistics.median(busy)
    result = f"{busy * 1000:.1f} ms; with no download {quiet * 1000:.1f} ms"
    yield "A no-op command beside a download in the same sandbox", result, "under 50 ms", busy < 0.05
