"""What the guest compiles first beside pip, and when it waits, on the oldest Python that it supports and on the worker's."""

import json
import subprocess
import zipfile

import pytest

from test_guest import GUEST, python  # noqa: F401 (a fixture)

APP = {
    "app/lazy.py": "",
    "app/unused/__init__.py": "",
    "app/__init__.py": '''"""Use it so:
from app.unused import nothing
"""
import os, lib.a.b as b
from . import first
try:
    from .deep.er import (
        one,  # The first.
        two as other,
    )
except ImportError:
    pass
def later():
    import app.lazy
    from lib.spare import thing
''',
    "app/first.py": "from lib import last",
    "app/deep/__init__.py": "",
    "app/deep/sibling.py": "",
    "app/deep/er/__init__.py": "",
    "app/deep/er/one.py": "from .. import sibling",
    "app/deep/er/two.py": "from ...deep.er.three import *",
    "app/deep/er/three.py": "",
}
LIB = dict.fromkeys(
    ["lib/a/other.py", "lib/spare.py", "lib/__init__.py", "lib/a/__init__.py", "lib/a/b.py", "lib/last.py"],
    "",
)
# Each read of the orders takes the next of the steps, so that no clock decides what is compiled.
COMPILE = """
import json, os, sys
from ak_guest import python_early_bytecode as early

steps = iter(json.loads(sys.argv[1]))
def read(orders, seconds):
    orders.folder, step = '.', next(steps, None)
    orders.has_pip_ended = step is None
    orders.names += [step] if step else []
early.Orders.read, early.POLL_SECONDS = read, 0
print(json.dumps(list(early.compile_until_pip_ends(early.Wheels(), has_few_cores={}))))
"""
IMPORTED = """
import json, sys
sys.path += ['pip/app-1-py3-none-any.whl', 'pip/lib-1-py3-none-any.whl']
import app
print(json.dumps([m.__file__.partition('.whl/')[2] for n, m in sys.modules.items() if n[:3] in ('app', 'lib')]))
"""


@pytest.fixture
def run(python, tmp_path):  # noqa: F811
    (tmp_path / "pip").mkdir()
    for name, files in [("app", APP), ("lib", LIB)]:
        with zipfile.ZipFile(tmp_path / f"pip/{name}-1-py3-none-any.whl", "w") as wheel:
            for path, source in files.items():
                wheel.writestr(path, source)

    def run(code, steps=()):
        command = [python, "-B", "-c", code, json.dumps(steps)]
        return json.loads(subprocess.check_output(command, cwd=tmp_path, env={"PYTHONPATH": GUEST}))

    return run


def test_what_python_imports_is_compiled_first_and_then_the_shallowest(run):
    imported = run(IMPORTED)

    compiled = run(COMPILE.format(True), ["app", "lib", *[""] * 20])

    assert set(compiled[: len(imported)]) == set(imported)
    assert compiled[len(imported) :] == [
        "app/lazy.py",
        "app/unused/__init__.py",
        "lib/spare.py",
        "lib/a/other.py",
    ]


@pytest.mark.parametrize(
    ("downloading", "has_few_cores", "count"),
    [("half", True, 1), ("half", False, len(APP)), ("never-a-wheel", True, len(APP))],
)
def test_few_cores_are_left_to_a_download(run, tmp_path, downloading, has_few_cores, count):
    (tmp_path / "pip/half-1-py3-none-any.whl").write_bytes(b"PK\3\4")

    assert len(run(COMPILE.format(has_few_cores), ["app", downloading, *[""] * 20])) == count
