"""Takes a file from the worker, and sends back a result. `gateway/serve/handover.rs` is the other end."""

from __future__ import annotations

import contextlib
import os
import shutil
import socket
import sys
import tempfile

from ak_guest.places import OWN

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import IO

BLOCK = 1 << 20


@contextlib.contextmanager
def handover() -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    """Give the worker's file, and one for the result, which is sent at the end."""
    connection = socket.create_connection(("127.0.0.1", int(os.environ["AK_HANDOVER_PORT"])))
    stream = connection.makefile("rwb")
    os.makedirs(OWN, exist_ok=True)
    # Either may be in memory, with a small share of the sandbox's limit.
    writable = (folder for folder in (OWN, os.getcwd()) if os.access(folder, os.W_OK))
    folder = max(writable, key=lambda folder: shutil.disk_usage(folder).free)
    with tempfile.TemporaryFile(dir=folder) as given, tempfile.TemporaryFile(dir=folder) as result:
        left = int.from_bytes(stream.read(8), "big")
        while left and (block := stream.read(min(left, BLOCK))):
            left -= given.write(block)
        if left:
            sys.exit("the worker did not send the file")
        yield given, result
        stream.write(result.tell().to_bytes(8, "big"))
        result.seek(0)
        shutil.copyfileobj(result, stream, BLOCK)
    stream.flush()
    if not stream.read(1):
        sys.exit("the worker did not take the result")
