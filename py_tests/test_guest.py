"""The guest package by itself, on the oldest Python that it supports and on the worker's."""

import contextlib
import socket
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from lab import installers

GUEST = Path(__file__).parents[1] / "src/guest"
MODULES = sorted(path.stem for path in (GUEST / "ak_guest").glob("[a-z]*.py"))


@pytest.fixture(params=["3.8", "the worker's"])
def python(request):
    return (
        installers.folder("python-oldest") / "package/bin/python"
        if request.param == "3.8"
        else sys.executable
    )


class Program:
    """One of the package's programs, and our end of its frames."""

    def __init__(self, process):
        self.process = process
        assert self.receive() == ("H", 0, b"ak-sandbox runner 3")

    def send(self, kind, number, body=b""):
        self.process.stdin.write(struct.pack(">cII", kind.encode(), number, len(body)) + body)
        self.process.stdin.flush()

    def receive(self):
        kind, number, length = struct.unpack(">cII", self.process.stdout.read(9))
        return kind.decode(), number, self.process.stdout.read(length)

    def run(self, number, command, input_bytes=0, *more):
        fields = ["mark=7", "seconds=60", f"input_bytes={input_bytes}", *more]
        self.send(
            "R", number, "\0".join([*fields, "argument=sh", "argument=-c", f"argument={command}"]).encode()
        )


@pytest.fixture
def start(python, bubblewrap, tmp_path):
    """Starts a program among processes of its own, since a runner may kill any that it can see."""
    with contextlib.ExitStack() as stack:

        def start(name, *arguments):
            source = f"import sys; sys.path.append({str(GUEST)!r}); from ak_guest.{name} import main; main()"
            argv = ["bwrap", "--unshare-pid", "--die-with-parent", "--dev-bind", "/", "/", "--proc", "/proc"]
            argv += [python, "-I", "-S", "-B", "-c", source, *map(str, arguments)]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            process = stack.enter_context(
                subprocess.Popen(argv, **pipes, env={"HOME": str(tmp_path), "PATH": "/usr/bin:/bin"})
            )
            stack.callback(process.kill)
            return Program(process)

        yield start


@pytest.fixture
def runner(start, tmp_path):
    return start("runner", 60, 4, tmp_path, tmp_path, *(tmp_path / name for name in ("used", "a", "b", "c")))


@pytest.mark.parametrize("module", MODULES)
def test_each_module_imports_with_only_the_standard_library(python, module):
    run = subprocess.run(
        [python, "-E", "-S", "-B", "-c", f"import ak_guest.{module}"],
        cwd=GUEST,
        capture_output=True,
        text=True,
    )

    assert (run.returncode, run.stderr) == (0, "")


def test_output_comes_while_a_command_runs_and_each_frame_has_its_request(runner):
    runner.run(5, "echo first; read line; echo $line $A >&2; exit 3", 3, "variable=A=b=c", "later_field=1")
    assert runner.receive() == ("O", 5, b"first\n")

    runner.send("I", 4, b"no\n")
    runner.send("I", 5, b"hi\n")

    assert [runner.receive(), runner.receive()] == [("E", 5, b"hi b=c\n"), ("X", 5, b"\0\0\0\3")]


def test_a_kill_ends_only_the_request_that_it_names_with_all_its_processes(runner):
    runner.run(1, "setsid sleep 600 & echo $!; sleep 600")
    pid = int(runner.receive()[2])

    runner.send("K", 9)
    assert runner.receive() == ("K", 9, b"\0")
    runner.send("K", 1)
    assert runner.receive() == ("K", 1, b"\1")

    runner.run(2, f"test -e /proc/{pid}")
    assert runner.receive() == ("X", 2, b"\0\0\0\1")


def test_a_connection_on_the_loopback_becomes_a_numbered_stream(runner):
    runner.send("L", 0)
    port = int.from_bytes(runner.receive()[2])

    with socket.create_connection(("127.0.0.1", port), timeout=60) as client:
        assert runner.receive() == ("A", 1, b"")
        client.sendall(b"ask")
        assert runner.receive() == ("D", 1, b"ask")
        runner.send("D", 1, b"answer")
        runner.send("C", 1)

        assert client.makefile("rb").read() == b"answer"


def test_the_runner_ends_with_its_worker(runner):
    runner.run(1, "echo started; sleep 600")
    runner.receive()

    runner.process.stdin.close()

    assert runner.receive() == ("B", 0, b"")
    assert runner.process.wait(60) == 0
