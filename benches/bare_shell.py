"""The floor of a no-op on Docker: one byte each way on an open exec stream, and the start of bash between them."""

import contextlib
import statistics
import time

import docker

LOOP = """
import os
environment = {**os.environ, "SHELL": "/bin/bash"}
while os.read(0, 1):
    os.waitpid(os.posix_spawn("/bin/bash", ["/bin/bash", "-c", "true"], environment), 0)
    os.write(1, b".")
"""
# The engine puts a header of eight bytes before the answer.
ANSWER_BYTES = 9


@contextlib.contextmanager
def bare_shell():
    """Yields a function that gives the median seconds of a number of no-ops in a row."""
    with contextlib.closing(docker.from_env()) as client:
        container = client.containers.run("ak-lab/full", "sleep infinity", detach=True, network_mode="none")
        try:
            _, stream = container.exec_run(["python", "-I", "-S", "-c", LOOP], stdin=True, socket=True)

            def no_op():
                began = time.perf_counter()
                stream._sock.sendall(b".")
                assert len(stream.read(ANSWER_BYTES)) == ANSWER_BYTES
                return time.perf_counter() - began

            no_op()
            yield lambda _, count=1: statistics.median(no_op() for _ in range(count))
        finally:
            container.remove(force=True)


def floor_row(measure, seconds):
    """How far any runner could get, with no host, no checks and no output to carry."""
    speed = seconds["stock"] / seconds["floor"]
    return f"{measure}, the floor", f"{seconds['floor'] * 1000:.1f} ms; {speed:.2f}x", "none", True
