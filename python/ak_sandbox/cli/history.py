"""What an audit log says was installed, and by whom."""

import glob
import gzip
import json
import os
import sys
import zlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import IO, Any, NamedTuple

import click

_FORMAT_VERSION = 1
_MAX_CUT_SHORT = 256
_WHO = ("agent", "subject", "ak_session_id", "sandbox_session_id", "sandbox_id")
# The lists of an install's event, and what is said of a release in each.
_LISTS = {"installed": "installed", "build_tools": "build tool", "served": "served"}


class Release(NamedTuple):
    """A release, under the rules of one profile. With no version, `name` is a spec that was asked for."""

    ecosystem: str
    name: str
    version: str
    profile: str


@dataclass(frozen=True)
class Install:
    """Who got a release. `how` says which list of its install had it."""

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
    # The times of the first event and of the last.
    period: list[str] = field(default_factory=list)
    # The lines that cannot be read. A full disk cuts one short, and its worker later writes it again whole.
    _cut_short: list[bytes] = field(default_factory=list)
    # Each sandbox that was removed, and the one that took over its workspace if any did.
    _removed: dict[str, str | None] = field(default_factory=dict)
    _unreadable: int = 0
    _without_receipt: int = 0

    @property
    def damaged(self) -> int:
        """How many installs' events cannot be read, and were not written again."""
        return sum(b'"event":"install_' in line for line in self._cut_short)

    def of(self, release: Release) -> list[Install]:
        """Who got `release`, earliest first, and which sandbox has it now."""
        return [self._follow(one) for one in sorted(self.releases[release], key=lambda one: one.time)]

    def _follow(self, install: Install) -> Install:
        sandbox_id, seen = install.sandbox_id or "", set()
        while sandbox_id not in seen and (successor := self._removed.get(sandbox_id)):
            seen.add(sandbox_id)
            sandbox_id = successor
        return replace(install, sandbox_id=sandbox_id or None, is_removed=sandbox_id in self._removed)

    def warnings(self) -> list[str]:
        """What the logs leave unknown."""
        counts = {
            "lines are not events, and were skipped": self._unreadable,
            "installs did not go through the gateway, so only what they asked for is known": self._without_receipt,
        }
        return [f"{count} {what}" for what, count in counts.items() if count] + ["there is no event"] * (
            not self.period
        )

    def add(self, lines: Iterable[bytes], profile: str | None) -> None:
        """Read one log. Raise `ValueError` if it is not one of a format that this release knows."""
        has_events, unreadable = False, self._unreadable
        for line in filter(bytes.strip, lines):
            try:
                # On standard error, other text may come before an event.
                line = line[max(line.find(b'{"v":'), 0) :].strip()
                event = json.loads(line)
                is_later = event["v"] > _FORMAT_VERSION and "event" in event
                if not is_later:
                    self._take(event, profile)
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
                self._unreadable += 1
                # A shorter one lacks the time, by which it is known again.
                self._cut_short += [line] if b'"event":' in line else []
                continue
            if is_later:
                raise ValueError("it has events of a later format; upgrade ak-sandbox")
            has_events = True
            self._forget_starts_of(line)
        if not has_events and self._unreadable > unreadable:
            raise ValueError("none of its lines is an event of an audit log")

    def _forget_starts_of(self, whole: bytes) -> None:
        # A worker writes a line again before any other of its own, so only the latest are looked at.
        latest = self._cut_short[-_MAX_CUT_SHORT:]
        if starts := [line for line in latest if whole.startswith(line)]:
            self._cut_short[-_MAX_CUT_SHORT:] = [line for line in latest if line not in starts]
            self._unreadable -= len(starts)

    def _take(self, event: dict[str, Any], profile: str | None) -> None:
        kind, time = event["event"], str(event["time"])
        self.period = [min([time, *self.period]), max([time, *self.period])]
        if kind == "sandbox_restored":
            self._removed[event["restored_from"]] = event["sandbox_id"]
        if kind == "sandbox_removed":
            self._removed[event["sandbox_id"]] = event.get("replaced_by") or self._removed.get(
                event["sandbox_id"]
            )
        if not kind.startswith("install_") or profile not in (None, event["profile"]):
            return
        lists = {how: event.get(key) or () for key, how in _LISTS.items()}
        if (
            event.get("installed") is None
            and event.get("sandbox_id")
            and event["outcome"] != "needs_approval"
        ):
            self._without_receipt += 1
            lists["requested"] = [{"name": spec, "version": ""} for spec in event.get("packages") or ()]
        who, seen = {key: event.get(key) for key in _WHO}, set()
        for how, lines in lists.items():
            install = Install(how, time, **who, is_removed=False)
            for line in lines:
                fields = (event["ecosystem"], line["name"], line["version"], event["profile"] or "")
                if (release := Release(*map(sys.intern, fields))) not in seen:
                    seen.add(release)
                    self.releases[release].append(install)


def with_rotated(log: str) -> list[str]:
    """`log`, after the files that rotation has made of it, such as `audit.jsonl.1` and `audit.jsonl-20260301.gz`."""
    rotated = sorted(glob.glob(f"{glob.escape(log)}[.-][0-9]*"))
    return rotated + [log] * (os.path.exists(log) or not rotated)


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
