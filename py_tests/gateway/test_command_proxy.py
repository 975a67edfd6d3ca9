"""The proxy that serves a command's installers: where it may, and for how long."""

import pytest
import test_commands
from agentkernel.sandbox import ExecutionManager
from pydantic import ValidationError
from test_commands import FETCH, IMPORT, PUBLIC

from ak_sandbox.deployment import profiles
from lab.app import reset_host
from lab.projects import output

start = test_commands.start


async def test_an_index_on_the_workers_loopback_needs_no_other_address(start, upstream):
    manager = start(package_registries=upstream.registries)

    assert (
        await output(manager, f"pip install -q lab-app && npm install --silent lab-app && {IMPORT}")
        == "2.0.0"
    )


async def test_a_background_process_trusts_the_next_worker_and_deleted_files_come_back(start):
    manager = start()
    waiting = """
import os, ssl, time, urllib.request as web
context = ssl.create_default_context()
context.verify_flags |= ssl.VERIFY_X509_STRICT
open('ready', 'w')
while not os.path.exists('go'): time.sleep(0.02)
print(web.urlopen('https://public.example.com/simple/lab-lib/', context=context).status)
"""
    await manager.upload("waiting.py", waiting.encode())
    await output(
        manager, "(python waiting.py > said 2>&1; touch done) & until [ -e ready ]; do sleep 0.02; done"
    )
    first = profiles.provider("default")
    reset_host()
    manager = ExecutionManager.get()

    assert (
        await output(manager, "touch go; until [ -e done ]; do sleep 0.02; done; cat said; rm -r /tmp/.ak-g*")
        == "200"
    )
    await output(manager, "pip install -q lab-app")
    assert profiles.provider("default") is not first


async def test_an_allowlist_keeps_its_hosts_beside_the_gateway(start):
    manager = start(policy={"network_egress": "allowlist", "network_allow": ["api.example.invalid"]})

    result = await manager.execute(command=f"pip install -q lab-app && {FETCH} https://other.example.com/")

    assert "403" in result.stderr and "it is not in the profile's network_allow" in result.notice
    assert await output(manager, IMPORT) == "2.0.0"


async def test_a_background_process_is_cut_off_once_the_permission_is_gone(app, start):
    await output(
        start(), f"{FETCH} https://public.example.com/simple/lab-lib/ && env | grep -i -e proxy -e cert > old"
    )
    manager = start({"commands": False})
    app.switch_to(app.conversations[0])

    result = await manager.execute(
        command=f"env $(cat old) {FETCH} https://public.example.com/simple/lab-lib/"
    )

    assert result.exit_code != 0 and "refused" in result.stderr


@pytest.mark.parametrize(
    ("kind", "egress"), [("local_subprocess", "deny"), ("docker", "allow"), ("kubernetes", "deny")]
)
def test_it_is_refused_where_the_proxy_is_not_the_only_way_out(app, kind, egress):
    block = {
        "package_registries": {"python": PUBLIC["python"]},
        "package_installers": {"python": "pip install"},
    }
    policy = {"network_egress": egress, "strict": False, "package_install": {"commands": True}}

    with pytest.raises(
        ValidationError, match="commands serves installers through the sandbox's only way out"
    ):
        app.load({"type": kind, kind: block, "policy": policy})
