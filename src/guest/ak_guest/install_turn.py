"""Holds a sandbox's turn to install, and keeps or undoes the install as the worker says.

It connects once it has the turn, and answers each line with one byte. session/turn.rs is the other end.
If it is killed, or the worker goes, the journal stays for the next holder to undo.
"""

from __future__ import annotations

import contextlib
import fcntl
import glob
import json
import os
import select
import socket
import sys

from ak_guest import journal, python_journal, staging
from ak_guest.places import OWN, PLACE_MARK

DONE, UNCHANGED, UNDONE, PARTLY_UNDONE, NO_JOURNAL, FAILED = b"d", b"s", b"u", b"p", b"n", b"f"
BEAT_SECONDS = 1
# How long after the last beat an installer may still have been at work.
LAST_WORK_NANOSECONDS = 5 * 10**9


def undo(is_late: bool) -> bytes:
    for folder in glob.glob(f"{glob.escape(OWN)}/install-*"):
        journal.remove(folder)
    answer = NO_JOURNAL
    if found := journal.read():
        last_beat = os.stat(journal.OPEN).st_mtime_ns
        python_journal.remove_data_files(found)
        work = journal.Undo(found, last_beat + LAST_WORK_NANOSECONDS if is_late else None)
        work.run()
        answer = PARTLY_UNDONE if not work.is_whole else UNDONE if work.has_changed else UNCHANGED
    journal.close()
    return answer


def answer_to(command: str, argument: str) -> bytes:
    if command == "save":
        python_journal.save_package(**json.loads(argument))
    elif command == "commit":
        staging.commit(**json.loads(argument))
    elif command == "drop_bytecode":
        python_journal.drop_bytecode(module for _, module in python_journal.new_modules())
    elif command == "keep":
        journal.close()
    else:
        return undo(is_late=command == "recover")
    return DONE


def main() -> None:
    request = json.load(sys.stdin)
    os.makedirs(OWN, exist_ok=True)
    try:
        fcntl.flock(os.open(OWN, os.O_RDONLY), fcntl.LOCK_EX | (0 if request["waits"] else fcntl.LOCK_NB))
    except BlockingIOError:
        return
    with contextlib.suppress(OSError):
        os.symlink(OWN, PLACE_MARK)
    connection = socket.create_connection(("127.0.0.1", int(os.environ["AK_TURN_PORT"])))
    lines = connection.makefile(encoding="utf-8")
    while True:
        if not select.select([connection], [], [], BEAT_SECONDS)[0]:
            with contextlib.suppress(OSError):
                os.utime(journal.OPEN)
            continue
        command, _, argument = lines.readline().strip().partition(" ")
        if not command:
            return
        try:
            connection.sendall(answer_to(command, argument))
        except (OSError, ValueError) as error:
            print(error, file=sys.stderr)
            connection.sendall(FAILED)
