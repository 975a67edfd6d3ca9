import textwrap

import pytest

from lab.outside import NAME, serve_outside

# What the tests' programs start with, in the sandbox.
PRELUDE = """
import json, os, socket, ssl, time, urllib.error, urllib.request
os.environ['SSL_CERT_FILE'] = 'ca.pem'
def proxy():
    return socket.create_connection(('127.0.0.1', int(os.environ['https_proxy'].rpartition(':')[2])), 30)
def head(client):
    said = b''
    while not said.endswith(b'\\r\\n\\r\\n') and (byte := client.recv(1)):
        said += byte
    return said.decode()
def connect(port, host=NAME):
    client = proxy()
    client.sendall(f'CONNECT {host}:{port} HTTP/1.1\\r\\n\\r\\n'.encode())
    status = head(client).splitlines()[0]
    if status.split()[1] != '200':
        raise OSError(status)
    return client
def get(url):
    return urllib.request.urlopen(url, timeout=30).read().decode()
def attempt(action, *arguments):
    try:
        return action(*arguments)
    except OSError as error:
        return str(error)
"""


@pytest.fixture
def outside(tmp_path, monkeypatch):
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    with serve_outside(tmp_path) as site:
        yield site


@pytest.fixture(params=["bubblewrap", "docker", "kubernetes"])
def sealed(request):
    """Each provider that has the proxy, hardened."""
    backend = request.getfixturevalue(request.param)
    backend.block |= {
        "docker": {"hardened": True},
        "kubernetes": {"hardened": True, "network_policy": True},
    }.get(request.param, {})
    return backend


@pytest.fixture(params=["bubblewrap", "docker"])
def offline(request):
    """Those whose sandboxes have no network here. The lab's cluster enforces no NetworkPolicy."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def program(outside):
    """Puts the prelude, and the servers' ports, before some code."""
    ports = {name.upper(): getattr(outside, name) for name in ("http", "https", "lines", "flood")}
    names = "".join(f"{name} = {value!r}\n" for name, value in (ports | {"NAME": NAME}).items())
    trust = f"open('ca.pem', 'w').write({outside.certificate!r})\n"
    return lambda code: names + trust + PRELUDE + textwrap.dedent(code)


@pytest.fixture
def run(program):
    """Runs code that must succeed, and gives its result."""

    async def run(manager, code):
        result = await manager.execute(code=program(code))
        assert result.exit_code == 0, result.stderr
        return result

    return run
