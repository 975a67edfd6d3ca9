"""Jobs, on bubblewrap and Docker: how soon their output is seen, and what they cost the worker and other calls."""

import asyncio
import os
import statistics
import tempfile
import time
from pathlib import Path

from lab.app import App
from lab.backends import Bubblewrap, Docker
from memory import PeakGrowth

TICKS = "python -c 'import time\nwhile True: time.sleep(0.5); print(time.time())'"


async def no_op(manager):
    times = []
    for _ in range(300):
        began = time.perf_counter()
        await manager.execute(command="true")
        times.append(time.perf_counter() - began)
    return statistics.median(times)


async def rows(name, manager):
    job, delays = await manager.execute(command=TICKS, background=True), []
    for _ in range(21):
        found = await manager.check_task(job.task_id, wait=10)
        delays.append(time.time() - float(found.output.split()[-1]))
    await manager.cancel_task(job.task_id)
    median, worst = statistics.median(delays) * 1000, max(delays) * 1000
    yield (
        f"{name}: output reaches a waiting check",
        f"{median:.0f} ms, at worst {worst:.0f}",
        "100 ms",
        worst <= 100,
    )

    with PeakGrowth() as growth:
        job = await manager.execute(command="yes | head -c 1000000000", background=True)
        while (found := await manager.check_task(job.task_id, wait=10)).status == "pending":
            pass
    kept = (
        int((await manager.execute(command=f"cat ~/.ak-sandbox/jobs-1/{job.task_id}/* | wc -c")).stdout) / 1e6
    )
    result = f"the worker grows by {growth.megabytes:.1f} MB, and the sandbox keeps {kept:.1f} MB"
    is_met = found.next_offset == 10**9 and growth.megabytes <= 8 and kept <= 1.6
    yield f"{name}: a job prints 1 GB, and is read all along", result, "8 MB, 1.6 MB", is_met

    alone = await no_op(manager)
    for _ in range(16):
        await manager.execute(command="while sleep 1; do date; done", background=True)
    beside = await no_op(manager)
    result = f"{beside * 1000:.1f} ms; alone {alone * 1000:.1f} ms; {beside / alone:.2f}x"
    yield f"{name}: a no-op beside 16 jobs that print each second", result, "2x", beside <= 2 * alone


async def all_rows(directory):
    found = []
    os.environ["AK_CONFIG_PATH_OVERRIDE"] = f"{directory}/config.yaml"
    for backend in (
        Bubblewrap("bubblewrap", {"workdir": f"{directory}/work"}),
        Docker("docker", {"image": "ak-lab/full"}),
    ):
        app = App(Path(directory))
        try:
            found += [row async for row in rows(backend.type, app.start(backend.profile()))]
        finally:
            await app.close()
    return found


def measure():
    with tempfile.TemporaryDirectory() as directory:
        yield from asyncio.run(all_rows(directory))
