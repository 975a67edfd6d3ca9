"""Ends what a call has left in the interpreter that would harm the next."""

from __future__ import annotations

import contextlib
import gc
import os
import sys
import threading
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

CLEAN_UP_SECONDS = 0.6


def forget_forkserver() -> None:
    """Its children would have the mark and the output of the call that started it. It exits once they have."""
    with contextlib.suppress(KeyError, AttributeError, TypeError):
        server = sys.modules["multiprocessing.forkserver"]._forkserver
        os.close(server._forkserver_alive_fd)
        server._forkserver_address = server._forkserver_alive_fd = server._forkserver_pid = None


def retire_loky_workers() -> None:
    """joblib would use them again, and they too have the output of the call that started them."""
    for name in ("joblib.externals.loky.reusable_executor", "loky.reusable_executor"):
        executor = getattr(sys.modules.get(name), "_executor", None)
        # One with work in hand belongs to a generator that a later call may read.
        if executor is not None and not executor._pending_work_items:
            with contextlib.suppress(Exception):
                executor.shutdown(wait=False)


def close_pools(threads: set[threading.Thread]) -> None:
    """End the pools of an interrupted call. `terminate` would wait for ever for a lock that a killed worker held."""
    module: Any = sys.modules.get("multiprocessing.pool")
    for pool in [found for found in gc.get_objects() if type(found) is module.Pool] if module else ():
        if threads & {getattr(pool, f"_{name}_handler", None) for name in ("worker", "task", "result")}:
            with contextlib.suppress(Exception):
                close_pool(pool, module.TERMINATE)
        elif getattr(pool, "_state", None) == module.TERMINATE:
            # A `with` block has ended it, and the traceback would keep its pipes until some later collection.
            with contextlib.suppress(Exception):
                close_pipes(pool)


def close_pool(pool: Any, state: str) -> None:
    pool._terminate.cancel()
    handlers = (pool._worker_handler, pool._task_handler, pool._result_handler)
    for part in (pool, *handlers):
        part._state = state
    pool._change_notifier.put(None)
    pool._worker_handler.join(CLEAN_UP_SECONDS / 4)
    for worker in pool._pool:
        worker.kill()
    # With its other ends closed, a thread that reads or writes a pipe is woken.
    for end in (pool._inqueue._reader, pool._outqueue._writer):
        end.close()
    with contextlib.suppress(ValueError):
        pool._outqueue._wlock.release()
    pool._taskqueue.put(None)
    for handler in handlers:
        handler.join(CLEAN_UP_SECONDS / 4)
    for worker in pool._pool:
        worker.join(CLEAN_UP_SECONDS / 4)
    close_pipes(pool)


def close_pipes(pool: Any) -> None:
    for worker in pool._pool:
        worker.close()
    for queue in (pool._inqueue, pool._outqueue, pool._change_notifier):
        queue._reader.close()
        queue._writer.close()


def is_at_work(thread: threading.Thread) -> bool:
    """Whether it is alive, and is not a pool's thread that waits for work."""
    frame = sys._current_frames().get(thread.ident or 0)
    return frame is not None and not (
        frame.f_code.co_name == "_worker" and frame.f_globals.get("__name__") == "concurrent.futures.thread"
    )


def stop_threads(threads: set[threading.Thread], ctypes: Any) -> None:
    """End the work of an interrupted call's threads, or else this process."""
    queues = getattr(sys.modules.get("concurrent.futures.thread"), "_threads_queues", {})
    for queue in {queues[thread] for thread in threads if thread in queues}:
        items = []
        with contextlib.suppress(Exception):
            while True:
                items.append(queue.get_nowait())
        for item in items:
            item.future.cancel() if item else queue.put(None)  # None is the pool's signal to shut down.
    for thread in filter(is_at_work, threads) if ctypes else ():
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident), ctypes.py_object(SystemExit))
    deadline = time.monotonic() + CLEAN_UP_SECONDS
    while any(is_at_work(thread) for thread in threads if not thread.daemon):
        if time.monotonic() > deadline:
            os._exit(1)
        time.sleep(0.01)
