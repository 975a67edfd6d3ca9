"""What conda's packages do for the sandbox's commands, its Python and its projects."""

import pytest
from test_conda import ENVIRONMENT, install
from test_installs import blocked, receipt

from lab.channel import PYTHON, library_files
from lab.projects import output, put, refusal

LOAD = "import ctypes.util; print(ctypes.CDLL(ctypes.util.find_library('lab')).lab_answer())"
COMPILE = """echo '#include <lab.h>
int main(void) { return lab_answer(); }' | gcc -xc - -o answer -llab && env -i ./answer"""
VERSION = "import sys; print('%d.%d' % sys.version_info[:2])"


async def test_only_a_program_that_was_asked_for_comes_before_the_images(with_conda, channel):
    for name in ("python3", "node", "tar"):
        channel.add(name, "1.0")
    channel.add(
        "lab-tool",
        "1.0",
        ["python3", "node", "tar"],
        dict.fromkeys(["lib/libz.so.1", "lib/libm.so.6", "include/stdio.h"], "junk"),
    )
    manager = with_conda()
    look = "command -v python3 node tar; python3 -c 'import zlib'; printf '#include <stdio.h>\\nint main() {}' | gcc -xc - -Wl,--no-as-needed -lm && ./a.out"
    before = await output(manager, look)

    await install(manager, "lab-tool")
    assert await output(manager, look) == before

    channel.add("archivers", "1.0", ["tar", "nodejs"], {})
    channel.add("nodejs", "1.0", files={"bin/node": ""})
    await install(manager, "archivers")
    assert await output(manager, "command -v node") in before
    assert await output(manager, "tar") == f"tar 1.0 {ENVIRONMENT}"


async def test_a_library_is_found_at_once_by_python_the_loader_and_a_compiler(with_conda, channel):
    channel.add("liblab", "1.0", files=library_files())
    manager = with_conda(stateful=True)
    await manager.execute(code="import ctypes.util; kept = 1")

    await install(manager, "liblab")

    result = await manager.execute(code=f"print(kept, ctypes.CDLL('liblab.so.1').lab_answer()); {LOAD}")
    assert result.stdout == "1 42\n42\n", result
    assert await output(manager, f'PATH=/nowhere "$(command -v python)" -c "{LOAD}"') == "42"
    assert await output(manager, f'PYTHONPATH=src PATH=/nowhere "$(command -v python)" -c "{LOAD}"') == "42"
    assert (await manager.execute(command=COMPILE)).exit_code == 42


async def test_a_source_build_has_the_sandboxs_libraries_and_is_not_shared_with_one_that_has_none(
    app, with_conda, channel, upstream
):
    channel.add("liblab", "1.0", files=library_files())
    upstream.add_buildable(
        "lab-source", "1.0", f"import subprocess; FACTS['code'] = subprocess.call({COMPILE!r}, shell=True)"
    )
    manager = with_conda({"build_from_source": True})
    look = "python -c 'import lab_source; print(lab_source.FACTS[\"code\"])'"

    await install(manager, "liblab")
    assert receipt(await manager.install_packages(["lab-source"])) == ["lab-source 1.0"]
    assert await output(manager, look) == "42"

    app.new_user()
    await manager.install_packages(["lab-source"])
    assert await output(manager, look) == "1"


async def test_a_build_that_lacks_a_header_is_sent_to_conda(with_conda, upstream):
    upstream.add_buildable("lab-source", "1.0", "raise SystemExit('fatal error: zlib.h: No such file')")

    failed = await with_conda({"build_from_source": True}).install_packages(["lab-source"])

    assert 'install that with install_packages and ecosystem="conda"' in failed.notice
    assert 'call install_packages(["zlib"], ecosystem="conda")' in failed.notice


async def test_a_project_that_needs_a_newer_python_gets_it(with_conda, channel, upstream, docker, audit_log):
    channel.add_python()
    tag = f"cp{PYTHON.replace('.', '')}"
    upstream.add_wheel("lab-native", "1.0", tag=f"{tag}-none-any")
    upstream.add_buildable("lab-source", "1.0", "import sys; FACTS['minor'] = sys.version_info[1]")
    manager = with_conda({"build_from_source": True}, backend=docker, stateful=True)
    own = (await manager.execute(code=VERSION)).stdout
    await put(
        manager, {"new/requirements.txt": "lab-native\nlab-source", "new/.python-version": f"{PYTHON}.4\n"}
    )

    result = await manager.install_project("new")

    assert (
        receipt(result) == ["lab-native 1.0", "lab-source 1.0"]
        and f"python={PYTHON} from conda" in result.notice
    )
    ran = await manager.execute(
        code=f"import lab_native, lab_source; print(lab_source.FACTS['minor']); {VERSION}"
    )
    assert ran.stdout == f"{PYTHON[2:]}\n{PYTHON}\n" != own
    assert [
        event["packages"] for event in audit_log.events("install_packages") if event.get("for_project")
    ] == [[f"python={PYTHON}"]]

    await put(manager, {"old/requirements.txt": "lab-source"})
    await manager.install_project("old")
    assert (await manager.execute(code=VERSION)).stdout == own


async def test_a_tool_that_runs_on_the_projects_python_is_fetched_for_that(
    with_conda, channel, upstream, docker
):
    channel.add_python()
    for version, python in (("2024.1", f"=={PYTHON}.*"), ("2026.1", f"!={PYTHON}.*")):
        files = {
            "stand_in.py": f"import sys\ndef main(): print({version!r}, sys.version)",
            f"pipenv-{version}.dist-info/entry_points.txt": "[console_scripts]\npipenv = stand_in:main",
        }
        upstream.add_wheel("pipenv", version, files=files, **{"requires-python": python})
    manager = with_conda(backend=docker)
    await put(manager, {"Pipfile": f'[requires]\npython_version = "{PYTHON}"'})

    assert (await manager.install_project()).stdout.startswith(f"2024.1 {PYTHON}.")


async def test_a_python_that_is_asked_for_takes_pips_packages(with_conda, channel, upstream, docker):
    channel.add_python()
    channel.add("lab-module", "1.0", ["python"], {f"lib/python{PYTHON}/site-packages/lab_module.py": ""})
    upstream.add_wheel("lab-words", "1.0")
    manager = with_conda({"allow_scripts": {"conda": ["lab-broken"]}}, backend=docker)

    assert "python and run_code do not use" in (await install(manager, "lab-module")).notice
    assert (await manager.execute(code=VERSION)).stdout != f"{PYTHON}\n"
    assert f"now use conda's Python {PYTHON}" in (await install(manager, "python")).notice
    assert receipt(await manager.install_packages(["lab-words"])) == ["lab-words 1.0"]

    assert (await manager.execute(code=f"import lab_module, lab_words; {VERSION}")).stdout == f"{PYTHON}\n"

    site = f"lib/python{PYTHON}/site-packages"
    files = {f"{site}/lab_words.py": "VERSION = 'conda'", f"{site}/lab_words-2.0.dist-info/METADATA": ""}
    channel.add("lab-words", "2.0", ["python"], files)
    channel.add("lab-broken", "1.0", ["lab-words"], {"bin/.lab-broken-post-link.sh": "false"})
    look = "python -c 'import lab_words; print(lab_words.VERSION)'"
    assert (await manager.install_packages(["lab-broken"], ecosystem="conda")).exit_code != 0
    assert await output(manager, look) == "1.0"
    assert "lab-words replaced what pip had installed" in (await install(manager, "lab-words")).notice
    assert await output(manager, look) == "conda"


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        ({}, "python=3.20 could not be installed"),
        ({"allow": {"conda": ["git"]}}, "python=3.20 is not permitted"),
        (
            {"approver": "lab.plugins.Desk"},
            'needs approval: call install_packages(["python=3.20"], ecosystem="conda")',
        ),
        ({"ecosystems": ["python"]}, "use a profile with another image"),
    ],
)
async def test_a_python_that_cannot_be_had_is_explained(with_conda, channel, desk, rules, cause):
    project = {"pyproject.toml": '[project]\nname = "app"\nversion = "1"\nrequires-python = ">=3.20"'}

    assert cause in await refusal(with_conda(rules), project, ".")
    assert bool(channel.requests) == (not rules)


async def test_a_python_that_is_too_old_to_use_is_not_passed_over_in_silence(with_conda, upstream):
    upstream.add_wheel("lab-words", "1.0")
    manager = with_conda()
    await put(manager, {"requirements.txt": "lab-words", ".python-version": "3.7.9"})

    assert "asks for Python 3.7, and no such version" in (await manager.install_project()).notice


async def test_a_project_has_its_node_in_its_own_folder(with_conda, channel, upstream):
    manager = with_conda()
    own = await output(manager, "command -v node")
    channel.add("nodejs", "58.1.0", files={"bin/node": f'#!/bin/sh\nLAB_NODE=58 exec {own} "$@"\n'})
    record = {"install": "node -e \"fs.writeFileSync('by', process.env.LAB_NODE)\""}
    for name in ("lab-first", "lab-later"):
        upstream.add_npm(name, "1.0.0", scripts=record)
    manager = with_conda({"allow_scripts": {"node": ["lab-*"]}})
    await put(
        manager, {"app/package.json": {"engines": {"node": ">=57"}, "dependencies": {"lab-first": "1"}}}
    )

    assert "nodejs=58 from conda" in (await manager.install_project("app")).notice
    await manager.install_packages(["lab-later"], ecosystem="node", path="app")

    look = "node -p process.env.LAB_NODE"
    assert (
        await output(manager, f"{look}; cd app; {look}; cat node_modules/lab-*/by") == "undefined\n58\n5858"
    )


async def test_a_missing_tool_is_answered_with_the_call_that_works(with_conda, channel, docker):
    channel.add("poppler", "1.0")
    manager = with_conda({"deny": {"conda": ["ffmpeg"]}}, backend=docker)
    call = 'install_packages(["poppler"], ecosystem="conda")'

    assert call in (await manager.execute(command="apt-get install -y poppler-utils 2>&1 | tail")).notice
    assert call in (await manager.execute(code="import subprocess; subprocess.run(['pdftotext'])")).notice
    assert (await manager.execute(command="ffmpeg")).notice is None
    assert "conda-forge has it as poppler" in blocked(await install(manager, "poppler-utils"))
