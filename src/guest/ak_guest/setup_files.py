"""Keeps the files that point an agent's installers at the gateway, and have them trust it."""

from __future__ import annotations

import posix as os

from ak_guest.system import attempt, read_file, write_file

# Variables that name this file replace the trust store, so it has the system's roots too.
BUNDLE = "bundle.pem"
AUTHORITY = "ca.pem"
SYSTEM_ROOTS = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/cert.pem")
MAX_ROOTS_BYTES = 2 << 20


def make_parents(path: str) -> None:
    for end in (at for at, sign in enumerate(path) if at and sign == "/"):
        attempt(os.mkdir, path[:end])


def link_in_home(path: str, name: str) -> None:
    """For a tool that takes no variable for its config file. A file of the image's own stays."""
    place = f"{os.environ.get(b'HOME', b'/tmp').decode()}/{name}"
    if attempt(os.readlink, place) and os.readlink(place).startswith("/tmp/.ak-gateway"):
        attempt(os.unlink, place)
    make_parents(place)
    attempt(os.symlink, path, place)


class SetupFiles:
    def __init__(self, arguments: list[str]) -> None:
        """`arguments` are a folder and then each file's name and text, or nothing."""
        self.folder = arguments[0] if arguments else ""
        self.files = dict(zip(arguments[1::2], (text.encode() for text in arguments[2::2])))

    def restore(self) -> None:
        """Write those that are missing, as they are at first and once a command has deleted them."""
        # Only a folder that exists is put on PATH, and one command may both install a program and run it.
        home = os.environ.get(b"HOME", b"")
        for folder in (b"/.local", b"/.local/bin") if self.folder else ():
            attempt(os.mkdir, (home if os.access(home, os.W_OK) else b"/tmp") + folder)
        for name in [*self.files, BUNDLE] if self.folder else ():
            path = f"{self.folder}/{name}"
            if not os.access(path, os.F_OK):
                make_parents(path)
                write_file(path, self.bundle() if name == BUNDLE else self.files[name])
                attempt(os.chmod, path, 0o755)
                if name.startswith("~/"):
                    link_in_home(path, name[2:])

    def bundle(self) -> bytes:
        paths = [os.environ.get(b"SSL_CERT_FILE", b""), *map(str.encode, SYSTEM_ROOTS)]
        roots = next(filter(None, (read_file(path, MAX_ROOTS_BYTES) for path in paths)), b"")
        return roots + b"\n" + self.files[AUTHORITY]
