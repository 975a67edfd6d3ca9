"""Spans and metrics, through OpenTelemetry's real SDK in an application's own process."""

import json

import pytest
from test_advisories import UV

from lab import telemetry
from lab.app import run_python
from lab.backends import LAB

APPLICATION = """
import asyncio, json
from agentkernel.core.base import Session
from agentkernel.sandbox import ExecutionManager, tools
from lab import telemetry

async def main():
    async with Session("conversation"):
        await tools.run_command("true")  # The SDK may be set up late.
        telemetry.start("spans")
        await tools.destroy_sandbox_session("default:default")
        for name, call in [
            ("first", lambda: tools.run_code("print('secret' * 2_000_000)")),
            ("second", lambda: tools.install_packages(["lab-secret"])),
            ("third", lambda: tools.install_packages(["lab-denied"])),
            ("fourth", lambda: tools.read_sandbox_file("secret")),
        ]:
            with telemetry.tracer.start_as_current_span(name):
                await call()
        await tools.run_command("true")
        during = telemetry.measures()
        await tools.destroy_sandbox_session("default:default")
        print(json.dumps([during, telemetry.measures()]))

asyncio.run(main())
"""


@pytest.mark.parametrize("flavor", ["embedded", "thread"])
async def test_spans_are_children_of_the_tools_and_nothing_has_a_secret(app, gateway, upstream, flavor):
    upstream.add_wheel("lab-secret", "1.0")
    gateway({"deny": {"python": ["lab-denied"]}}, sandbox={"flavor": flavor}, **UV)

    run = run_python(APPLICATION, app.directory, PYTHONPATH=str(LAB.parent))

    assert run.returncode == 0, run.stderr
    spans = telemetry.read(app.directory / "spans")
    assert set(spans) - {"first", "second", "third", "fourth"} == {
        "first > sandbox.create",
        "first > sandbox.run",
        "second > sandbox.attach",
        "second > sandbox.install",
        "second > sandbox.install > sandbox.fetch",
        "fourth > sandbox.attach",
        "fourth > sandbox.run",
        "sandbox.attach",
        "sandbox.run",
    }
    tool, install, fetch = (
        spans[f"second{below}"] for below in ("", " > sandbox.install", " > sandbox.install > sandbox.fetch")
    )
    times = [span["start_time"] for span in (tool, install, fetch)] + [
        span["end_time"] for span in (fetch, install, tool)
    ]
    assert times == sorted(set(times))
    assert install["attributes"] == {
        "sandbox.provider": "local_subprocess",
        "sandbox.operation": "install_packages",
        "sandbox.exit_code": 0,
    }
    assert spans["first > sandbox.run"]["attributes"]["sandbox.notices"] == "output_truncated"
    failed = spans["fourth > sandbox.run"]
    assert (failed["status"]["status_code"], failed["attributes"]["error.type"]) == ("ERROR", "file")
    during, after = json.loads(run.stdout)
    assert (
        during.items()
        >= {
            "sandbox.calls install_packages default succeeded": 1,
            "sandbox.calls install_packages default denied": 1,
            "sandbox.denials install_packages default": 1,
            "sandbox.call.duration execute_code default succeeded": 1,
            "sandbox.live default": 1,
        }.items()
    )
    assert after["sandbox.live default"] == 0
    assert "secret" not in run.stdout + (app.directory / "spans").read_text()


def test_nothing_is_imported_for_an_application_that_does_not_use_it(app, local):
    app.load(local.profile() | {"scope": "per_call"})
    source = """
        import asyncio, sys
        from agentkernel.sandbox import ExecutionManager
        print(asyncio.run(ExecutionManager.get().execute(command="true")).exit_code, "opentelemetry" in sys.modules)
    """

    assert run_python(source, app.directory).stdout == "0 False\n"
