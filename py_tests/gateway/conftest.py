import sys
from pathlib import Path

import pytest

from lab.servers import serve
from lab.upstream import Upstream

INSTALLERS = {"python": ["pip", "install"], "node": ["npm", "install"]}
UV = [str(Path(sys.executable).with_name("uv")), "pip", "install"]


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
            "package_installers": INSTALLERS,
            "package_registries": upstream.registries,
            "package_cache_dir": str(cache),
        }
        return app.start(backend.profile((policy or {}) | {"package_install": install}, **defaults | block))

    return start


@pytest.fixture(params=["pip", "uv"])
def python_installer(request):
    """The block that makes pip or uv the python installer."""
    return {"package_installers": INSTALLERS | ({"python": UV} if request.param == "uv" else {})}
