"""`edit_sandbox_file` on each provider. `src/edit` has the tests of what is matched."""

import asyncio
import json

from agentkernel.sandbox import tools


async def edit(*arguments, **options):
    return json.loads(await tools.edit_sandbox_file(*arguments, **options))


async def test_an_edit_keeps_the_mode_the_line_ends_and_a_link(app, backend):
    manager = app.start(backend.profile())
    await manager.execute(command=r"printf 'a = 1\r\nb = 2\r\n' >real; chmod 750 real; ln -s real link")

    reply = await edit("link", "1\nb", "1\nc = 3\nb")
    left = await manager.execute(command="stat -c %a real; readlink link; cat real; ls -A | grep -c ak")

    assert reply == {"path": "link", "replacements": 1, "lines": [1], "sandbox_session_id": "default:default"}
    assert left.stdout == "750\nreal\na = 1\r\nc = 3\r\nb = 2\r\n0\n"


async def test_parallel_edits_of_one_file_lose_nothing(app, bubblewrap):
    manager = app.start(bubblewrap.profile(), flavor="thread")
    await manager.upload("notes", b"abcdefgh")

    await asyncio.gather(*(edit("notes", letter, letter.upper()) for letter in "abcdefgh"))

    assert await manager.download("notes") == b"ABCDEFGH"


async def test_a_refused_edit_changes_nothing_and_the_log_has_no_text(app, local, audit_log):
    manager = app.start(local.profile(), **audit_log.keys)
    await manager.upload("a.py", b"secret\nsecret\n")

    several, missing = await edit("a.py", "secret", "other"), await edit("b.py", "secret", "other")
    outside = await edit("/etc/hosts", "secret", "other")

    assert "occurs 2 times, on lines 1, 2" in several["error"] and "b.py" in missing["error"]
    assert "outside the workspace" in outside["error"]
    assert await manager.download("a.py") == b"secret\nsecret\n"
    assert (await edit("a.py", "secret", "other", replace_all=True))["lines"] == [1, 2]
    assert audit_log.events("upload_file")[-1]["new"]["bytes"] == 5
    assert "secret" not in audit_log.path.read_text()


async def test_an_edit_in_a_folder_that_cannot_be_written_says_so(app, bubblewrap):
    manager = app.start(bubblewrap.profile())
    await manager.execute(command="mkdir closed; printf a > closed/file; chmod 555 closed")

    assert "its folder cannot be written" in (await edit("closed/file", "a", "b"))["error"]
    assert await manager.download("closed/file") == b"a"
