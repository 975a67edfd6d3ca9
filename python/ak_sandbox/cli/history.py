"""What an audit log says was installed, and by whom."""

import gzip
import json
import sys
import zlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import IO, Any, NamedTuple

import click

_FORMAT_VERSION = 1
_WHO = ("agent", "subject", "ak_session_id", "sandbox_session_id", "sandbox_id")
# The lists of an install's event, and what is said of a release in each.
_LISTS = {"installed": "installed", "build_tools": "build tool", "served": "served"}


class Release(NamedTuple):
    """A release, under the rules of one profile."""

    ecosystem: str
    name: str
    version: str
    profile: str


@dataclass(frozen=True)
class Install:
    """Who got a release. `how` is `served` where the install left no receipt that could be believed."""

    how: str
    time: str
    agent: str | None
    subject: str | None
    ak_session_id: str | None
    sandbox_session_id: str | None
    sandbox_id: str | None
    is_removed: bool


@dataclass
class History:
    """The installs of some logs."""

    releases: dict[Release, list[Install]] = field(default_factory=lambda: defaultdict(list))
    _removed: set[str] = field(default_factory=set)
    _events: int = 0
    _unreadable: int = 0
    _without_receipt: int = 0

    def of(self, release: Release) -> list[Install]:
        """Who got `release`, earliest first."""
        installs = sorted(self.releases[release], key=lambda install: install.time)
        return [replace(one, is_removed=one.sandbox_id in self._removed) for one in installs]

    def warnings(self) -> list[str]:
        """What the logs leave unknown."""
        counts = {
            "lines are not events, and were skipped": self._unreadable,
            "installs did not go through the gateway, so what they added is not known": self._without_receipt,
        }
        return [f"{count} {what}" for what, count in counts.items() if count]

    def add(self, lines: Iterable[bytes], profile: str | None) -> None:
        """Read one log. Raise `ValueError` if it is not one of a format that this release knows."""
        events, unreadable = self._events, self._unreadable
        for line in filter(bytes.strip, lines):
            try:
                event = json.loads(line)
                version = event["v"]
                if version == _FORMAT_VERSION and profile in (None, event["profile"]):
                    self._take(event)
                self._events += 1
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
                self._unreadable += 1
                continue
            if version != _FORMAT_VERSION:
                raise ValueError("it has events of a later format; upgrade ak-sandbox")
        if self._events == events and self._unreadable > unreadable:
            raise ValueError("none of its lines is an event of an audit log")

    def _take(self, event: dict[str, Any]) -> None:
        if event["event"] == "sandbox_removed":
            self._removed.add(event["sandbox_id"])
        if not event["event"].startswith("install_"):
            return
        self._without_receipt += event.get("installed") is None and event["outcome"] == "succeeded"
        who = {key: event.get(key) for key in _WHO}
        seen = set()
        for key, how in _LISTS.items():
            install = Install(how, str(event["time"]), **who, is_removed=False)
            for line in event.get(key) or ():
                fields = (event["ecosystem"], line["name"], line["version"], event["profile"] or "")
                if (release := Release(*map(sys.intern, fields))) not in seen:
                    seen.add(release)
                    self.releases[release].append(install)


def read(logs: Iterable[str], profile: str | None) -> History:
    """The installs in `logs`, of one profile or of all. Raise `ValueError` if a log cannot be read."""
    history = History()
    for log in logs:
        try:
            with _open(log) as lines:
                history.add(lines, profile)
        except (OSError, EOFError, ValueError, zlib.error) as error:
            raise ValueError(f"{log} cannot be read: {getattr(error, 'strerror', None) or error}") from error
    return history


def _open(log: str) -> IO[bytes] | gzip.GzipFile:
    return gzip.open(log) if log.endswith(".gz") else click.open_file(log, "rb")
