"""Each service is a stand-in, unless AK_TEST_LIVE names it: then your own keys reach the real one."""

import os
from dataclasses import dataclass

import pytest

from lab.backends import Backend
from lab.clouds.base import StandIn
from lab.clouds.daytona import Daytona
from lab.clouds.e2b import E2B
from lab.clouds.ssm import INSTANCE, Ssm
from lab.servers import serve


@dataclass
class Cloud(Backend):
    stand_in: StandIn = None

    @property
    def service(self):
        return self.stand_in or pytest.skip("this test looks inside the stand-in")

    def profile(self, policy=None, **keys):
        return super().profile(policy, **keys) | {
            "environment": "attached" if self.type == "ec2_ssm" else "managed"
        }


def cloud_fixture(name, stand_in_class, block, live_block=dict):
    @pytest.fixture(name=name)
    async def fixture(app, monkeypatch, tmp_path):
        if name in os.environ.get("AK_TEST_LIVE", "").split(","):
            yield Cloud(name, block | live_block())
            return
        service = stand_in_class(tmp_path / name)
        with serve(service.handler()) as service.url:
            for variable, value in service.environment().items():
                monkeypatch.setenv(variable, value)
            yield Cloud(name, block, service)
            service.close()
            await app.close()

    return fixture


_e2b = cloud_fixture("e2b", E2B, {"template": "code-interpreter-v1"})
_daytona = cloud_fixture("daytona", Daytona, {})
_ssm = cloud_fixture(
    "ec2_ssm", Ssm, {"attach_to": INSTANCE}, lambda: {"attach_to": os.environ["AK_TEST_INSTANCE"]}
)


@pytest.fixture(params=["e2b", "daytona"])
def hosted(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["e2b", "daytona", "ec2_ssm"])
def cloud(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def each_provider(cloud):
    return cloud
