import uuid

import pytest
import redis

from lab.fleet import Fleet, queue_services


@pytest.fixture(scope="package")
def services(tmp_path_factory):
    with queue_services(tmp_path_factory.mktemp("queue")) as urls:
        yield urls


@pytest.fixture
def fleet(services, tmp_path):
    fleet = Fleet(services, tmp_path, partitions=1)
    fleet.prefix = fleet.broker["response_store"]["redis"]["prefix"]
    with redis.Redis.from_url(services[1], decode_responses=True) as fleet.redis:
        yield fleet
    fleet.stop()


@pytest.fixture
def deployment(monkeypatch):
    """A name that no other test's containers have."""
    monkeypatch.setenv("AK_SANDBOX__DEPLOYMENT", name := f"compat-{uuid.uuid4().hex[:12]}")
    return name
