"""Shuts the core down before the host's pipeline ends a process, which it does without running `atexit`."""

import logging
import os
from collections.abc import Callable

from agentkernel.pipeline.thread_runner import ThreadRunner

from ak_sandbox import _native
from ak_sandbox.host.patching import wrap


def _run(
    original: Callable[..., object],
    tasks: list[ThreadRunner.Task],
    max_workers: int | None = None,
    exit_on_shutdown: bool = True,
) -> object:
    results = original(tasks, max_workers, exit_on_shutdown=False)
    if tasks and exit_on_shutdown and ThreadRunner.shutdown_event.is_set():
        try:
            _native.shut_down()
        finally:
            logging.shutdown()
            os._exit(ThreadRunner.shutdown_exit_code)
    return results


def hook() -> None:
    """Extend the runner of a queue worker, and of the host's other pipeline processes."""
    wrap(ThreadRunner, "run", _run)
