"""The guest's journal of an install by itself, on the oldest Python that it supports and on the worker's."""

import os
import subprocess

import pytest

from test_guest import GUEST, python  # noqa: F401 (a fixture)

START = """
import os, pathlib, time
from ak_guest import install_turn, journal

def write(path, text, seconds_ahead=0):
    os.makedirs(os.path.dirname(path) or '.', exist_ok=True)
    pathlib.Path(f'{path}.new').write_text(text)
    os.utime(f'{path}.new', (time.time() + seconds_ahead,) * 2)
    os.replace(f'{path}.new', path)

write('modules/old/index', 'old')
write('manifest', 'old')
journal.begin(map(os.path.abspath, ['modules', 'manifest', 'lock']), writes_into_files=True)
holder = install_turn.Holder(has_waited=False)
"""


@pytest.fixture
def undo(python, tmp_path):  # noqa: F811
    """Runs `install` under a journal, and gives the answer to `command` and the files that are left."""

    def run(install, command):
        code = f"{START}{install}\nprint(holder.answer_to({command!r}, '').decode())"
        variables = {"PYTHONPATH": GUEST, "PYTHONDONTWRITEBYTECODE": "1", "AK_SANDBOX_DIRECTORY": tmp_path}
        answer = subprocess.check_output([python, "-c", code], cwd=tmp_path, env=variables, text=True)
        files = (path for path in tmp_path.rglob("*") if path.is_file())
        return answer.strip(), {str(path.relative_to(tmp_path)): path.read_text() for path in files}

    return run


def test_what_was_added_replaced_or_removed_is_put_back(undo):
    install = "journal.remove('modules/old'); write('modules/old', 'file'); write('manifest', 'new'); write('lock', 'new')"

    assert undo(install, "undo") == ("u", {"modules/old/index": "old", "manifest": "old"})


def test_the_folders_that_were_made_for_a_tree_go_with_it_unless_they_have_more(undo, tmp_path):
    install = """
journal.close()
os.mkdir('empty')
journal.begin(map(os.path.abspath, ['empty/a/b/site', 'empty/a/bin', 'shared/lib/site']))
for path in 'empty/a/b/site/new', 'empty/a/bin/new', 'shared/lib/site/new', 'shared/mine':
    write(path, 'new')
"""

    assert undo(install, "undo")[0] == "u"
    assert [os.listdir(tmp_path / name) for name in ("empty", "shared")] == [[], ["mine"]]


def test_a_tree_whose_file_was_written_into_is_removed(undo):
    assert undo("open('modules/old/index', 'a').write('half')", "undo") == ("p", {"manifest": "old"})


def test_what_the_agent_wrote_after_its_worker_died_stays(undo):
    install = "write('modules/new/index', 'half'); write('modules/new/mine', 'mine', 60); write('manifest', 'mine', 60)"
    left = {"modules/old/index": "old", "modules/new/mine": "mine", "manifest": "mine"}

    assert undo(install, "recover") == ("p", left)


@pytest.mark.parametrize("line", [b"\xff", b"1"])
def test_a_spoilt_line_does_not_stop_the_undo(undo, line):
    install = f"write('manifest', 'new'); open(journal.SAVED, 'ab').write({line!r})"

    assert undo(install, "undo") == ("u", {"modules/old/index": "old", "manifest": "old"})


def test_a_journal_that_is_no_table_is_as_none(undo):
    assert undo("open(journal.OPEN, 'w').write('1')", "undo") == undo("journal.close()", "undo")


def test_an_undo_first_kills_the_program_that_was_forked(undo):
    install = """
import socket, subprocess, sys, types
sys.modules['busy'] = types.SimpleNamespace(main=lambda: subprocess.run('echo; sleep 99', shell=True, stdout=theirs))
ours, theirs = socket.socketpair()
holder.forked.start('busy', '', theirs)
theirs.close()
ours.settimeout(30)
assert ours.recv(1) == b'\\n' and holder.answer_to('undo', '') == b's' and ours.recv(1) == b''
"""

    assert undo(install, "undo")[0] == "n"


@pytest.mark.parametrize(
    ("change", "is_current"),
    [
        ("", True),
        ("os.makedirs('.ak-sandbox/venv/site')", False),
        ("os.makedirs('node_modules/.bin')", False),
        ("holder.answer_to('recover', '')", False),
        ("holder = install_turn.Holder(has_waited=True)", False),
    ],
)
def test_a_survey_is_forked_only_while_a_new_process_would_have_the_same_variables(undo, change, is_current):
    in_a_container = "os.environ.update(HOME=os.environ.pop('AK_SANDBOX_DIRECTORY'), PATH='/bin')"
    install = f"{in_a_container}\n{change}\nwrite('answer', str(holder.has_current_variables()))"

    assert undo(install, "keep")[1]["answer"] == str(is_current)
