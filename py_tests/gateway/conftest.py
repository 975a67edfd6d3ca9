import os

import pytest

from lab import installers
from lab.servers import serve
from lab.upstream import Upstream


@pytest.fixture
def upstream():
    upstream = Upstream()
    with serve(upstream.handler()) as upstream.url:
        yield upstream
        upstream.faults.clear()


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def gateway(app, local, upstream, cache):
    """Starts an application whose installs go through the gateway to `upstream`."""

    def start(install=None, *, backend=local, policy=None, **block):
        install = {"ecosystems": ["python", "node"], "timeout": 60} | (install or {})
        defaults = {
            "package_installers": installers.defaults() if backend.type == local.type else installers.ON_PATH,
            "package_registries": upstream.registries,
            "package_cache_dir": str(cache),
        }
        return app.start(backend.profile((policy or {}) | {"package_install": install}, **defaults | block))

    return start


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
def pnpm():
    """pnpm's argv, for `package_installers`."""
    return installers.argv("pnpm")
