import os

import pytest
from agentkernel.core.config import AKConfig

from ak_sandbox._calls import call
from ak_sandbox.deployment import profiles
from ak_sandbox.host import stock
from lab import installers, managers
from lab.channel import Channel
from lab.osv import Osv
from lab.servers import serve
from lab.store import StoreLog
from lab.upstream import Upstream


@pytest.fixture
def upstream():
    upstream = Upstream()
    with serve(upstream.handler()) as upstream.url:
        yield upstream
        upstream.faults.clear()


@pytest.fixture
def channel():
    channel = Channel()
    channel.add("lab-lib", "1.0")
    channel.add("lab-lib", "2.0", age=1)
    channel.add("lab-app", "1.0", ["lab-lib >=1", "__glibc >=2.17"], ending=".tar.bz2")
    with serve(channel.handler()) as url:
        channel.url = f"{url}/channel/"
        yield channel


@pytest.fixture
def with_conda(gateway, upstream, channel, bubblewrap, audit_log, tmp_path):
    """Starts an application whose hardened sandboxes have no network, and may install from `channel`."""

    def start(install=None, *, backend=bubblewrap, **block):
        keys = {
            "package_registries": upstream.registries | {"conda": channel.url},
            "hardened": True,
            "package_store": False,
        }
        return gateway(
            {"ecosystems": ["python", "node", "conda"]} | (install or {}),
            backend=backend,
            policy={"network_egress": "deny", "strict": False},
            sandbox={"state_dir": str(tmp_path / "state")} | audit_log.keys,
            **keys | block,
        )

    return start


@pytest.fixture
def osv(tmp_path):
    osv = Osv(tmp_path / "osv")
    with serve(osv.handler()) as osv.url:
        yield osv
        osv.faults.clear()


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def store():
    with StoreLog() as log:
        yield log


@pytest.fixture
def gateway(app, local, upstream, cache):
    """Starts an application whose installs go through the gateway to `upstream`."""

    def start(install=None, *, backend=local, policy=None, sandbox=None, **block):
        install = {"ecosystems": ["python", "node"], "timeout": 60} | (install or {})
        defaults = {
            "package_installers": installers.defaults() if backend.type == local.type else installers.ON_PATH,
            "package_registries": upstream.registries,
            "package_cache_dir": str(cache),
        }
        return app.start(
            backend.profile((policy or {}) | {"package_install": install}, **defaults | block),
            **sandbox or {},
        )

    return start


@pytest.fixture
def explain():
    """Gives the versions of a package that the running application's rules hide, with no installer."""

    async def hidden(name, ecosystem="python"):
        provider, profile = profiles.provider("default"), AKConfig.get().sandbox.profiles["default"]
        found = await call(provider._native.explain, ecosystem, name, stock.policy_of(profile))
        return [release["version"] for release in found["releases"] if release["hidden"]]

    return hidden


@pytest.fixture(params=["pip", "uv"])
def python_installer(request):
    """The block that makes the sandbox's own pip, or uv, the python installer."""
    own = installers.defaults() if "AK_TEST_INSTALLERS" in os.environ else installers.ON_PATH
    return installers.block(python=installers.UV if request.param == "uv" else own["python"])


@pytest.fixture(params=installers.PYTHON)
def any_python_installer(request):
    """The local provider's block for the oldest pip, the newest pip and uv."""
    return installers.block(python=installers.argv(request.param))


@pytest.fixture(params=installers.NODE)
def any_node_installer(request):
    """The local provider's block for the oldest npm and the newest."""
    return installers.block(node=installers.argv(request.param))


@pytest.fixture
def checkout(upstream, tmp_path, monkeypatch):
    """Gives local sandboxes a tool as their image would, and a folder in which it runs with no gateway."""

    def of(tool):
        monkeypatch.setenv("PATH", managers.path_with(tool))
        return managers.Checkout(tmp_path / "checkout", tool, upstream.registries)

    return of


@pytest.fixture
def pnpm():
    """pnpm's argv, for `package_installers`."""
    return installers.argv("pnpm")
