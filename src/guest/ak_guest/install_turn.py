"""Holds a sandbox's turn to install, and keeps or undoes the install as the worker says.

It connects once it has the turn, and answers each line with one byte. session/holder.rs is the other end.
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
from ak_guest.forked import Forked
from ak_guest.places import OWN, PLACE_MARK
from ak_guest.surroundings import use_installed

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


def connect() -> socket.socket:
    connection = socket.create_connection(("127.0.0.1", int(os.environ["AK_TURN_PORT"])))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


class Holder:
    def __init__(self, has_waited: bool) -> None:
        self.forked = Forked()
        # An install that has been undone since this process started may have taken away what its variables name.
        self.may_have_lost_places = has_waited

    def has_current_variables(self) -> bool:
        """Whether a runner would give a new process the variables that this one has."""
        if self.may_have_lost_places or "AK_SANDBOX_DIRECTORY" in os.environ:
            return False
        current = dict(os.environb)
        use_installed(os.getcwd(), current)
        return current == dict(os.environb)

    def fork(self, program: str, source: str, token: str, needs_current_variables: bool) -> bytes:
        self.forked.stop()
        if needs_current_variables and not self.has_current_variables():
            return FAILED
        with connect() as connection:
            connection.sendall(bytes.fromhex(token))
            self.forked.start(program, source, connection)
        return DONE

    def answer_to(self, command: str, argument: str) -> bytes:
        if command == "save":
            python_journal.save_package(**json.loads(argument))
        elif command == "commit":
            staging.commit(**json.loads(argument))
        elif command == "drop_bytecode":
            python_journal.drop_bytecode(module for _, module in python_journal.new_modules())
        elif command == "fork":
            return self.fork(**json.loads(argument))
        elif command == "keep":
            self.forked.stop()
            journal.close()
        else:
            self.forked.stop()
            answer = undo(is_late=command == "recover")
            self.may_have_lost_places |= answer != NO_JOURNAL
            return answer
        return DONE

    def serve(self, connection: socket.socket) -> None:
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
                connection.sendall(self.answer_to(command, argument))
            except (OSError, ValueError) as error:
                print(error, file=sys.stderr, flush=True)
                connection.sendall(FAILED)


def main() -> None:
    request = json.load(sys.stdin)
    os.makedirs(OWN, exist_ok=True)
    turn, has_waited = os.open(OWN, os.O_RDONLY), False
    try:
        fcntl.flock(turn, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        if not request["waits"]:
            return
        fcntl.flock(turn, fcntl.LOCK_EX)
        has_waited = True
    with contextlib.suppress(OSError):
        os.symlink(OWN, PLACE_MARK)
    holder = Holder(has_waited)
    try:
        holder.serve(connect())
    finally:
        holder.forked.stop()
    # The install's reply waits for this, and Python's own ending takes 10 ms.
    os._exit(0)
