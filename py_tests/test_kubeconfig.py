"""Reaching the cluster in each way that kubectl can."""

import base64
import json
import select
import socket
import ssl
from urllib.parse import parse_qs, urlsplit

from lab.connections import certificates, works
from lab.relay import Relay
from lab.servers import Handler, free_port, serve


async def works_with(kubeconfig, app, kubernetes, folder):
    (folder / "kubeconfig").write_text(json.dumps(kubeconfig))
    return await works(app, kubernetes, kubeconfig=str(folder / "kubeconfig"))


async def test_a_kubeconfig_whose_oidc_token_has_expired(app, kubernetes, cluster, tmp_path, monkeypatch):
    kubeconfig = json.loads(cluster.worker_kubeconfig.read_text())
    token, refreshed = kubeconfig["users"][0]["user"]["token"], []

    class Issuer(Handler):
        def do_GET(self):
            self.reply(200, json.dumps({"token_endpoint": f"{issuer}/token"}).encode())

        def do_POST(self):
            form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
            refreshed.extend(form["refresh_token"])
            self.reply(200, json.dumps({"id_token": token}).encode())

    trusted, tls = certificates(tmp_path / "trusted"), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(trusted / "server.pem", trusted / "server.key")
    monkeypatch.setenv("SSL_CERT_FILE", str(trusted / "ca.pem"))
    with (
        serve(Issuer) as url,
        Relay(lambda: socket.create_connection(("127.0.0.1", urlsplit(url).port)), tls) as relay,
    ):
        issuer = f"https://127.0.0.1:{relay.port}"
        login = {
            "id-token": "e30." + base64.b64encode(b'{"exp":1}').decode() + ".e30",
            "refresh-token": "refresh",
            "idp-issuer-url": issuer,
            "client-id": "lab",
            "client-secret": "s3cret",
        }
        kubeconfig["users"][0]["user"] = {"auth-provider": {"name": "oidc", "config": login}}

        assert await works_with(kubeconfig, app, kubernetes, tmp_path)

    assert refreshed == ["refresh"]


async def test_a_kubeconfig_with_a_socks_proxy(app, kubernetes, cluster, tmp_path):
    kubeconfig = json.loads(cluster.worker_kubeconfig.read_text())
    entry = kubeconfig["clusters"][0]["cluster"]
    server, closed_port, asked = urlsplit(entry["server"]), free_port(), set()

    class Socks(Handler):
        """Leads to the cluster, whatever it is asked for."""

        def handle(self):
            client = self.connection
            client.recv(257)
            client.sendall(b"\5\0")
            asked.add(int.from_bytes(client.recv(262)[-2:]))
            client.sendall(b"\5\0\0\1" + bytes(6))
            with socket.create_connection((server.hostname, server.port)) as upstream:
                while data := (source := select.select([client, upstream], [], [])[0][0]).recv(1 << 16):
                    (upstream if source is client else client).sendall(data)

    with serve(Socks) as url:
        entry |= {"server": f"https://127.0.0.1:{closed_port}", "proxy-url": url.replace("http", "socks5")}

        assert await works_with(kubeconfig, app, kubernetes, tmp_path)

    assert asked == {closed_port}
