import contextlib
import functools
import logging
import os
import random
import shutil
import subprocess
import tempfile

import pytest

from lab import packages, sharing, tiers
from lab.app import App, AuditLog
from lab.backends import LAB, Backend, Bubblewrap, Docker, docker_cli
from lab.cluster import Cluster
from lab.environments import installed_wheel
from lab.plugins import Desk
from lab.podman import podman_service
from lab.servers import Handler, serve, unavailable


def pytest_configure(config):
    # No test may ask the public service. One that needs advisories names a stand-in.
    os.environ["AK_SANDBOX_INIT_ADVISORIES"] = "none"
    # Nor the conda channel that this machine is set up for.
    os.environ["AK_SANDBOX_INIT_CONDA"] = "none"
    # Nor may one leave records in the user's own state.
    state = os.environ["XDG_STATE_HOME"] = tempfile.mkdtemp(prefix="ak-state-")
    os.chmod(state, 0o711)
    config.add_cleanup(lambda: shutil.rmtree(state, ignore_errors=True))
    for plugin in (tiers, sharing):
        config.pluginmanager.register(plugin)


@pytest.fixture
async def app(tmp_path, monkeypatch):
    application = App(tmp_path / "app")
    monkeypatch.setenv("AK_CONFIG_PATH_OVERRIDE", str(application.directory / "config.yaml"))
    monkeypatch.setenv("npm_config_cache", str(tmp_path / "npm-cache"))
    yield application
    await application.close()


@pytest.fixture
def logs(caplog):
    """Gives the messages that one logger has written at WARNING, or at another level."""
    caplog.set_level(logging.INFO, "ak")
    return lambda name, level=logging.WARNING: [
        record.getMessage() for record in caplog.records if (record.name, record.levelno) == (name, level)
    ]


@pytest.fixture(scope="session")
def index():
    """The URL of a Python index and an npm registry on loopback."""

    class Index(Handler):
        def do_GET(self):
            path = self.path[1:] + ("index.html" if self.path.endswith("/") else "")
            self.reply(200 if path in files else 404, files.get(path, b""), Content_Type="text/html")

        do_HEAD = do_GET

    with serve(Index) as url:
        files = packages.static_index(url)
        yield url


@pytest.fixture
def desk(monkeypatch):
    """The approver lab.plugins.Desk, which says yes until its `decide` is set."""
    monkeypatch.setattr(Desk, "asked", [])
    monkeypatch.setattr(Desk, "decide", Desk.decide)
    return Desk


@pytest.fixture
def wheel():
    return installed_wheel()


@pytest.fixture
def audit_log(tmp_path):
    return AuditLog(tmp_path / "audit.jsonl")


@pytest.fixture
def sleeper():
    """A long command that no other test runs."""
    return f"sleep {random.randrange(10**6, 10**7)}"


@pytest.fixture
def workdir(tmp_path):
    (tmp_path / "sandboxes").mkdir()
    return tmp_path / "sandboxes"


@pytest.fixture
def local(workdir):
    return Backend("local_subprocess", {"workdir": str(workdir)})


@pytest.fixture(scope="session")
def engine():
    """The engine that the docker command uses, with the test images in it.

    Gives this worker's own name for ak-lab/full. That name shows whose a container is when it lacks the
    worker's deployment label, as when the stock host or a provider that was built directly made it.
    """
    if not shutil.which("docker") or subprocess.run(["docker", "info"], capture_output=True).returncode:
        unavailable("no Docker engine answers; py_tests/lab/engine.sh starts one")
    with sharing.locked("images"):
        built = subprocess.run([LAB / "images.sh"], capture_output=True, text=True)
    if built.returncode:
        unavailable(f"the test images could not be built: {built.stderr[-500:]}")
    image = f"ak-lab/{sharing.DEPLOYMENT}"
    docker_cli("tag", "ak-lab/full", image)
    yield image
    docker_cli("rmi", image)


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@contextlib.asynccontextmanager
async def leaving_nothing(backend, app):
    before = backend.sandboxes()
    yield backend
    await app.close()
    left = backend.sandboxes() - before
    for sandbox in left:
        backend.remove(sandbox)
    assert not left


@pytest.fixture
async def docker(engine, app):
    async with leaving_nothing(Docker("docker", {"image": engine}), app) as backend:
        yield backend


@pytest.fixture
async def podman(app, engine):
    async with podman_service(app, engine) as backend:
        yield backend


@functools.cache
def bubblewrap_problem():
    command = "bwrap --unshare-all --ro-bind / / --proc /proc true"
    return subprocess.run(command, shell=True, capture_output=True, text=True).stderr


@pytest.fixture
async def bubblewrap(app, workdir):
    if bubblewrap_problem():
        unavailable(f"bubblewrap does not run here: {bubblewrap_problem()}")
    async with leaving_nothing(Bubblewrap("bubblewrap", {"workdir": str(workdir)}), app) as backend:
        yield backend


@pytest.fixture
async def kubernetes(cluster, app):
    async with leaving_nothing(cluster.backend(), app) as backend:
        yield backend


def backend_fixture(name, *choices):
    @pytest.fixture(name=name, params=choices)
    def fixture(request):
        provider, _, plain = request.param.partition("-")
        backend = request.getfixturevalue(provider)
        if plain:
            backend.block["resident_runner"] = False
        return backend

    return fixture


_resident = backend_fixture("resident", "docker", "kubernetes")
_containers = backend_fixture("containers", "docker", "kubernetes", "docker-plain", "kubernetes-plain")
_backend = backend_fixture(
    "backend", "local", "bubblewrap", "docker", "kubernetes", "docker-plain", "kubernetes-plain"
)
_provider = backend_fixture("each_provider", "local", "bubblewrap", "docker", "kubernetes")
