"""Runs the benchmarks named as arguments, or all of them, and prints a Markdown table for each."""

import importlib
import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parents[1] / "py_tests"))

BENCHMARKS = [
    "core",
    "containers",
    "bubblewrap",
    "pool",
    "egress",
    "gateway",
    "store",
    "conda",
    "retain",
    "stateful",
    "jobs",
    "oversight",
    "projects",
    "advisories",
    "junk_pages",
    "fleet",
]

for name in sys.argv[1:] or BENCHMARKS:
    if name not in BENCHMARKS:
        sys.exit(f"no benchmark {name!r}; choose from {BENCHMARKS}")
    print(f"\n## {name}\n\n| Measure | Result | Target | Met |\n|---|---|---|---|", flush=True)
    try:
        for measure, result, target, is_met in importlib.import_module(name).measure():
            print(f"| {measure} | {result} | {target} | {'yes' if is_met else 'NO'} |", flush=True)
    except pytest.skip.Exception as missing:
        print(f"\nThe rest is skipped: {missing}")
