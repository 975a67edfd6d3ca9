"""Reads the blocks that the store's packs come in. `gateway/upstream/blocks.rs` has the format."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from io import BufferedReader

    # Gives the content of a payload, which the next call overwrites.
    Decompress = Callable[[bytes], memoryview]

HEADER_BYTES = 12
MAX_CONTENT_BYTES = 1 << 20


def load_zstd() -> Decompress | None:
    """The image's libzstd, if it has one. Every image with apt does."""
    try:
        import ctypes

        function = ctypes.CDLL("libzstd.so.1").ZSTD_decompress
    except (ImportError, OSError, AttributeError):
        return None
    function.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p, ctypes.c_size_t)
    function.restype = ctypes.c_ssize_t
    content = bytearray(MAX_CONTENT_BYTES)
    target = (ctypes.c_char * MAX_CONTENT_BYTES).from_buffer(content)

    def decompress(payload: bytes) -> memoryview:
        # The library's errors are small negative numbers.
        return memoryview(content)[: max(function(target, MAX_CONTENT_BYTES, payload, len(payload)), 0)]

    return decompress


class Blocks:
    """The content of the blocks on `source`. It never ends, since the last record says when to stop."""

    def __init__(self, source: BufferedReader, decompress: Decompress | None) -> None:
        self.source, self.decompress = source, decompress
        self.unread = memoryview(b"")

    def next_block(self) -> memoryview:
        header = self.source.read(HEADER_BYTES)
        payload_bytes, content_bytes = int.from_bytes(header[:4], "big"), int.from_bytes(header[4:8], "big")
        payload = self.source.read(payload_bytes)
        content = (
            self.decompress(payload)
            if self.decompress and payload_bytes != content_bytes
            else memoryview(payload)
        )
        if not 0 < len(content) == content_bytes:
            raise EOFError
        return content

    def take(self, most: int) -> memoryview:
        """The next bytes, up to `most`, with no copy made. They hold until the next call."""
        unread = self.unread or self.next_block()
        self.unread = unread[most:]
        return unread[:most]

    def read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            data += self.take(size - len(data))
        return data
