"""What a sandbox under an allowlist can reach, and what it and the operator are told."""

import json
import os
import shutil
import subprocess
import sysconfig

import pytest

from ak_sandbox.errors import SandboxConfigError, SandboxPolicyError
from lab import installers
from lab.backends import started
from lab.outside import ADDRESS, NAME
from lab.servers import serve, unavailable, wait_until
from lab.upstream import Upstream


async def test_a_listed_host_is_reached_and_no_other(app, sealed, outside, run, audit_log):
    policy = outside.policy(f"{NAME}:{outside.https}", f"*.{NAME}", "private.lab.test", f"{ADDRESS}/32")
    manager = app.start(sealed.profile(policy), **audit_log.keys)

    allowed = await run(
        manager,
        "for host in (NAME, 'DEEP.' + NAME): print(json.loads(get(f'https://{host}:{HTTPS}/secret'))['path'])",
    )
    refused = await run(
        manager,
        """
        print(attempt(get, f'https://other.lab.test:{HTTPS}/secret'))
        print(attempt(get, f'http://{NAME}:{HTTP}/secret'))
        print(attempt(get, f'https://private.lab.test:{HTTPS}/secret'))
        """,
    )

    assert (allowed.stdout.split(), allowed.notice) == (["/secret"] * 2, None)
    assert outside.requests == ["/secret"] * 2
    for line, reason in zip(
        refused.stdout.splitlines(), ["not in the profile's", "another port", "private"], strict=True
    ):
        assert "403" in line and reason in line and reason in refused.notice
    assert (await manager.execute(command="true")).notice is None
    wait_until(
        lambda: len([event for event in audit_log.events("egress") if event["outcome"] != "open"]) == 5
    )
    events = {(event["host"], event["outcome"]): event for event in audit_log.events("egress")}
    assert events.keys() >= {(f"deep.{NAME}", "succeeded"), ("other.lab.test", "denied"), (NAME, "denied")}
    carried = events[NAME, "succeeded"]
    assert (carried["port"], carried["address"]) == (outside.https, ADDRESS)
    assert carried["bytes_sent"] > 300 and carried["bytes_received"] > 300
    assert (
        carried["sandbox_id"] == await started(manager)
        and carried["ak_session_id"] == app.conversations[0].id
    )
    assert events["private.lab.test", "denied"]["address"] == "127.0.0.8"
    assert "secret" not in audit_log.path.read_text()


async def test_there_is_no_way_out_but_the_proxy(app, offline, outside, run):
    manager = app.start(offline.profile(outside.policy()))

    # The interfaces come first, so that nothing is tried from a sandbox that has a network.
    result = await run(
        manager,
        f"""
        assert [name for _, name in socket.if_nameindex()] == ['lo']
        print(attempt(socket.create_connection, ('{ADDRESS}', HTTPS)))
        print(attempt(socket.getaddrinfo, NAME, 443))
        server = socket.create_server(('127.0.0.1', 0))
        print(attempt(urllib.request.urlopen, f'http://localhost:{{server.getsockname()[1]}}', None, 0.2))
        """,
    )

    direct, lookup, own_server = result.stdout.splitlines()
    assert "refused" in direct and "Errno -" in lookup and "timed out" in own_server
    assert result.notice is None


async def test_the_usual_clients_need_no_settings(app, bubblewrap, outside, tmp_path):
    node = installers.DIRECTORY / "node/package"
    if not (node.exists() and shutil.which("curl") and shutil.which("git")):
        unavailable("this needs curl, git and py_tests/lab/installers.sh")
    script = "git init -q . && git -c user.name=a -c user.email=a@example.com commit -qm cloned --allow-empty"
    (repository := tmp_path / "repository").mkdir()
    subprocess.run(f"{script} && git update-server-info", shell=True, cwd=repository, check=True)
    files = filter(os.path.isfile, (repository / ".git").rglob("*"))
    outside.files = {f"/{path.relative_to(repository)}": path.read_bytes() for path in files}
    outside.files |= {"/page": b"reached"}
    packages = sysconfig.get_path("purelib")
    trust = dict.fromkeys(
        ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "NODE_EXTRA_CA_CERTS"],
        "ca.pem",
    )
    block = {"read_only_paths": [str(node), packages], "env": trust | {"PYTHONPATH": packages}}
    manager = app.start(bubblewrap.profile(outside.policy(), **block))
    await manager.upload("ca.pem", outside.certificate.encode())
    clients = [
        "python -c \"import urllib.request as u; print(u.urlopen('URL/page').read().decode())\"",
        "python -c \"import requests; r = requests.get('URL/page'); r.raise_for_status(); print(r.text)\"",
        "python -c \"import httpx; print(httpx.get('URL/page').raise_for_status().text)\"",
        "curl -fsS URL/page",
        f"{node}/bin/node -e \"fetch('URL/page').then(r => r.ok ? r.text() : process.exit(1)).then(console.log)\"",
        "rm -rf copy; git clone -q URL/.git copy && git -C copy log | grep -q cloned && echo reached",
    ]

    for client in clients:
        for url in (f"https://{NAME}:{outside.https}", f"http://{NAME}:{outside.http}"):
            result = await manager.execute(command=client.replace("URL", url))
            assert (result.stdout.strip(), result.notice) == ("reached", None), (client, url, result.stderr)
        result = await manager.execute(
            command=client.replace("URL", f"https://other.lab.test:{outside.https}")
        )
        assert result.exit_code != 0 and "other.lab.test" in result.notice, client


async def test_tls_must_name_the_host_that_was_asked_for(app, bubblewrap, outside, run):
    manager = app.start(bubblewrap.profile(outside.policy()))

    result = await run(
        manager,
        f"""
        context = ssl.create_default_context()
        context.check_hostname = False
        for host, name in [(NAME, NAME), ('{ADDRESS}', None), (NAME, 'other.lab.test'), (NAME, None), ('{ADDRESS}', NAME)]:
            print(attempt(lambda: context.wrap_socket(connect(HTTPS, host), server_hostname=name).version()))
        """,
    )

    lines = result.stdout.splitlines()
    assert (
        lines[:2] == ["TLSv1.3"] * 2
        and all("ACCESS_DENIED" in line for line in lines[2:])
        and len(lines) == 5
    )
    assert "TLS server name" in result.notice


async def test_installs_go_only_through_the_gateway(app, docker, outside, run, tmp_path):
    upstream = Upstream()
    with serve(upstream.handler(), (ADDRESS, 0)) as url:
        upstream.url = url.replace(ADDRESS, "mirror.lab.test")
        upstream.add_wheel("lib", "1.0")
        index, port = upstream.registries["python"], url.rpartition(":")[2]
        block = {"package_registries": {"python": index}, "package_cache_dir": str(tmp_path / "cache")}
        manager = app.start(docker.profile(outside.policy(package_install={}), hardened=True, **block))

        by_command = await manager.execute(
            command=f"pip install --retries 0 --trusted-host mirror.lab.test -i {index} lib"
        )
        by_address = await run(manager, f"print(attempt(get, 'http://{ADDRESS}:{port}/'))")
        installed = await manager.install_packages(["lib"])

    assert by_command.exit_code != 0 and "package registry" in by_command.notice
    assert "403" in by_address.stdout and "package registry" in by_address.notice
    assert [line.name for line in installed.installed] == ["lib"]


async def test_with_no_gateway_an_installer_uses_the_proxy(app, bubblewrap, outside):
    upstream = Upstream()
    with serve(upstream.handler(), (ADDRESS, 0)) as upstream.url:
        upstream.add_wheel("lib", "1.0")
        pip = {"python": ["pip", "install", "--index-url", upstream.registries["python"]]}
        manager = app.start(bubblewrap.profile(outside.policy(package_install={}), package_installers=pip))

        assert (await manager.install_packages(["lib"])).exit_code == 0


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("*.example.com", "covers mirror.example.com:443 of package_registries.python"),
        ("https://api.example.org", "no scheme or path"),
        ("*.com", "two labels"),
    ],
)
def test_a_bad_list_is_a_config_error_unless_strict_is_off(app, logs, entry, message):
    def profile(**policy):
        block = {"package_registries": {"python": "https://mirror.example.com/simple/"}}
        policy |= {"network_egress": "allowlist", "network_allow": [entry]}
        return {"type": "docker", "docker": block, "policy": policy}

    with pytest.raises((SandboxConfigError, ValueError), match=message):
        app.start(profile())
    app.start(profile(strict=False))

    assert message in json.dumps(logs("ak.sandbox"))


async def test_with_no_runner_an_allowlist_fails_closed_unless_strict_is_off(app, docker, logs):
    allowlist = {"network_egress": "allowlist", "network_allow": [NAME]}
    with pytest.raises(SandboxPolicyError, match="remove resident_runner: false"):
        await started(app.start(docker.profile(allowlist, resident_runner=False)))

    await started(app.start(docker.profile(allowlist | {"strict": False}, resident_runner=False)))

    assert "strict=false" in logs("ak.sandbox.provider")[0]


async def test_an_image_with_no_python_has_no_way_out_and_says_why(app, docker, outside):
    manager = app.start(docker.profile(outside.policy(), image="ak-lab/busybox"))

    result = await manager.execute(command="ls /sys/class/net; echo $https_proxy")

    assert result.stdout.split() == ["lo"] and "Python 3.8" in result.notice


async def test_a_pod_reaches_listed_networks_itself(app, kubernetes, outside):
    async def variables(*entries):
        manager = app.start(kubernetes.profile(outside.policy(*entries), network_policy=True))
        result = await manager.execute(command="echo $HTTPS_PROXY $NO_PROXY")
        await app.close()
        return result.stdout.split()

    assert await variables("192.0.2.0/24") == []
    assert await variables("192.0.2.0/24", "198.51.100.1", NAME) == [
        "http://127.0.0.1:31280",
        "localhost,127.0.0.1,::1,0.0.0.0,sandbox,192.0.2.0/24,198.51.100.1",
    ]
