"""What the proxy does with HTTP and with tunnels. One provider stands for all, since the proxy is the worker's."""

import base64
import json
import os
import select
import socket
import struct

import pytest

from lab.outside import ADDRESS, NAME, make_certificate
from lab.servers import Handler, free_port, serve, unavailable


@pytest.fixture
async def manager(app, bubblewrap, outside, audit_log):
    return app.start(bubblewrap.profile(outside.policy()), **audit_log.keys)


async def test_every_request_on_a_connection_is_checked_and_cleaned(manager, outside, run):
    result = await run(
        manager,
        """
        import http.client
        client = http.client.HTTPConnection('')
        client.sock = proxy()
        headers = {'Host': 'other.lab.test', 'Proxy-Authorization': 'x', 'Connection': 'X-Hop', 'X-Hop': '1', 'X-kept': '1'}
        for host, body in [(NAME, 'whole'), (NAME, iter([b'in ', b'chunks'])), ('other.lab.test', None)]:
            client.request('POST', f'http://{host}:{HTTP}?q=1', body, headers)
            response = client.getresponse()
            print(json.dumps([response.status, response.headers['X-Private'], response.read().decode()]))
        """,
    )

    whole, chunked, refused = map(json.loads, result.stdout.splitlines())
    seen = json.loads(whole[2])
    assert whole[:2] == [200, None] and (seen["path"], seen["body"]) == ("/?q=1", "whole")
    assert seen["headers"] == {
        "Host": f"{NAME}:{outside.http}",
        "X-kept": "1",
        "Content-Length": "5",
        "Accept-Encoding": "identity",
    }
    assert json.loads(chunked[2])["body"] == "in chunks"
    assert refused[0] == 403 and "not in the profile's network_allow" in refused[2]
    assert len(outside.requests) == 2


async def test_a_tunnel_to_port_80_carries_only_that_hosts_requests(manager, outside, run):
    if os.geteuid():
        unavailable("only root can listen on port 80")
    with serve(outside.handler(), (ADDRESS, 80)):
        result = await run(
            manager,
            r"""
            for host in (NAME, 'other.lab.test'):
                client = connect(80)
                client.sendall(f'GET /{host} HTTP/1.1\r\nHost: {host}\r\n\r\n'.encode())
                print(head(client).split()[1])
            client = connect(80)
            client.sendall(f'GET /ws HTTP/1.1\r\nHost: {NAME}\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n'.encode())
            print(head(client).split()[1])
            client.sendall(b'quiet\n')
            print(client.makefile().readline())
            """,
        )

    assert result.stdout.split() == ["200", "403", "101", "QUIET"] and "Host header" in result.notice
    assert outside.requests == [f"/{NAME}", "/ws"]


async def test_a_websocket_url_has_a_variable_and_is_carried(manager, outside, run):
    result = await run(
        manager,
        r"""
        print(urllib.request.getproxies()['ws'] == urllib.request.getproxies()['wss'] == os.environ['http_proxy'])
        client = proxy()
        client.sendall(f'GET ws://{NAME}:{HTTP}/ws HTTP/1.1\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n'.encode())
        print(head(client).split()[1])
        """,
    )

    assert (result.stdout.split(), outside.requests) == (["True", "101"], ["/ws"])


async def test_a_login_that_takes_two_requests_has_one_connection(manager, outside, run):
    result = await run(
        manager,
        r"""
        for client in (proxy(), proxy()):
            for _ in range(3):
                client.sendall(f'GET http://{NAME}:{HTTP}/login HTTP/1.1\r\n\r\n'.encode())
                print(head(client).split()[1])
        """,
    )

    assert result.stdout.split() == ["401", "200", "200"] * 2


async def test_what_is_not_a_proxy_request_is_refused_and_never_quoted(manager, outside, run, audit_log):
    result = await run(
        manager,
        r"""
        for line in ['GET /secret', f'GET https://{NAME}/secret', f'GET http://secret@{NAME}/', f'CONNECT {NAME}',
                     f'CONNECT {NAME}:99999', 'CONNECT secret\0:1', 'CONNECT [fe80::1%25secret]:1', 'secret']:
            client = proxy()
            client.sendall(f'{line} HTTP/1.1\r\nHost: {NAME}:{HTTP}\r\n\r\n'.encode())
            print(head(client).split()[1])
        client = proxy()
        attempt(client.sendall, b'GET / HTTP/1.1\r\nX: ' + b'secret' * 100_000)
        print(head(client).split()[1])
        """,
    )

    assert result.stdout.split() == ["400"] * 8 + ["431"] and outside.requests == []
    assert {event["outcome"] for event in audit_log.events("egress")} == {"rejected"}
    assert "secret" not in result.notice + audit_log.path.read_text()


async def test_a_body_is_sent_whole_or_not_at_all(manager, outside, run):
    class Refusing(Handler):
        def handle_expect_100(self):
            return True

        def do_PUT(self):
            self.reply(413, Connection="close")

    with serve(Refusing, (ADDRESS, 0)) as url:
        result = await run(
            manager,
            f"""
            request = urllib.request.Request(f'http://{{NAME}}:{{HTTP}}/', iter([b'a ', b'query']), method='GET')
            print(json.loads(get(request))['body'])
            for expect in ['Expect: 100-continue\\r\\n'] + [''] * 10:
                client = proxy()
                client.sendall(f'PUT {url}/ HTTP/1.1\\r\\n{{expect}}Content-Length: 5000000\\r\\n\\r\\n'.encode())
                attempt(client.sendall, bytes(0 if expect else 5000000))
                print(head(client).split()[1])
            """,
        )

    assert result.stdout.splitlines() == ["a query"] + ["413"] * 11


async def test_a_servers_reset_reaches_the_client(manager, run, audit_log):
    class Resetting(Handler):
        def handle(self):
            self.wfile.write(b"part")
            self.rfile.read(1)
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()

    with serve(Resetting, (ADDRESS, 0)) as url:
        port = url.rpartition(":")[2]
        result = await run(
            manager, f"c = connect({port}); print(c.recv(4), c.send(b'.'), attempt(c.recv, 1))"
        )

    assert result.stdout.startswith("b'part' 1") and "reset" in result.stdout
    assert [event["outcome"] for event in audit_log.events("egress")] == ["failed"]


async def test_a_host_that_is_down_is_a_502_with_a_notice(manager, run, audit_log):
    result = await run(manager, f"print(attempt(connect, {free_port()}))")

    assert "502" in result.stdout and "could not be reached" in result.notice
    assert [event["outcome"] for event in audit_log.events("egress")] == ["failed"]


async def test_a_refusal_is_told_even_if_the_call_times_out(app, bubblewrap, outside, program):
    manager = app.start(bubblewrap.profile(outside.policy(timeout=4)))

    with pytest.raises(Exception, match=r"other\.lab\.test:443 was refused.*exceeded timeout"):
        await manager.execute(code=program("attempt(connect, 443, 'other.lab.test'); time.sleep(60)"))


async def test_nothing_connects_while_the_audit_log_cannot_be_written(app, bubblewrap, outside, run, workdir):
    (workdir.parent / "log").symlink_to(workdir.parent)
    manager = app.start(
        bubblewrap.profile(outside.policy()), audit_log=str(workdir.parent / "log/audit.jsonl")
    )
    await manager.execute(command="true")
    [sandbox] = workdir.iterdir()
    # The log's folder becomes one that the code can remove.
    (sandbox / "workspace/log").mkdir()
    (workdir.parent / "log").unlink()
    (workdir.parent / "log").symlink_to(sandbox / "workspace/log")

    result = await run(
        manager, "os.rename('log', 'away'); print(attempt(connect, LINES)); os.rename('away', 'log')"
    )

    assert "503" in result.stdout and "audit log" in result.notice


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_the_workers_own_proxy_is_used(app, bubblewrap, outside, run, monkeypatch, tmp_path, scheme):
    asked = []

    class Corporate(Handler):
        def do_GET(self):
            asked.append((self.path, self.headers["Proxy-Authorization"]))
            self.reply(200, b"by-proxy")

        def do_CONNECT(self):
            asked.append((self.path, self.headers["Proxy-Authorization"]))
            if self.path.startswith("deep"):
                return self.reply(407)
            with socket.create_connection((ADDRESS, outside.https)) as server:
                self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
                other = {self.connection: server, server: self.connection}
                while data := (source := select.select(list(other), [], [])[0][0]).recv(1 << 16):
                    other[source].sendall(data)
            self.close_connection = True

    (folder := tmp_path / "proxy").mkdir()
    tls, _ = make_certificate(folder, "IP:127.0.0.1", "basicConstraints=critical,CA:FALSE")
    monkeypatch.setenv("SSL_CERT_FILE", str(folder / "certificate.pem"))
    with serve(Corporate, tls=tls if scheme == "https" else None) as url:
        for name in ("http_proxy", "HTTPS_PROXY"):
            monkeypatch.setenv(name, url.replace("://", "://worker:secret@"))
        monkeypatch.setenv("no_proxy", ADDRESS)
        manager = app.start(
            bubblewrap.profile(outside.policy(NAME, f"*.{NAME}", "private.lab.test", ADDRESS))
        )

        result = await run(
            manager,
            f"""
            print(get(f'http://{{NAME}}:1/a'), len(get(f'https://{{NAME}}:2/b')) > 0, len(get(f'http://{ADDRESS}:{{HTTP}}/c')) > 0)
            for host in ('deep.' + NAME, 'private.lab.test', 'other.lab.test'):
                print(attempt(connect, 3, host).split()[1])
            """,
        )

    login = "Basic " + base64.b64encode(b"worker:secret").decode()
    assert asked == [(f"http://{NAME}:1/a", login), (f"{NAME}:2", login), (f"deep.{NAME}:3", login)]
    assert result.stdout.split() == ["by-proxy", "True", "True", "502", "403", "403"]
    assert outside.requests == ["/b", "/c"] and "407" in result.notice and "secret" not in result.notice
