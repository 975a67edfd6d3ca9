# Each target sets up all that it needs, given Rust and Python 3.12 or 3.13.
VENV := $(CURDIR)/.venv
BIN := $(VENV)/bin
export PATH := $(BIN):$(PATH)
export VIRTUAL_ENV := $(VENV)
export PYO3_PYTHON := $(BIN)/python
# Tests start many interpreters, and without bytecode each would compile the host again.
unexport PYTHONDONTWRITEBYTECODE
PROFILE := dev
TARGET := $(or $(CARGO_TARGET_DIR),target)
# For two cores. Tests mostly wait, but more workers would starve those that have short limits.
WORKERS := 4
PYTEST := $(BIN)/pytest --numprocesses $(WORKERS) --dist worksteal

.PHONY: demo dist check test test-all frameworks lint quick-lint format bench soak install

# Only root can install bubblewrap. Anyone else is told how, and gets the demo with no isolation.
demo: install
	@command -v bwrap >/dev/null || test "$$(id -u)" != 0 || ! command -v apt-get >/dev/null || py_tests/lab/apt.sh bubblewrap || true
	$(BIN)/python examples/run.py demo

# It takes ARGS="x86_64-unknown-linux-gnu" for fewer wheels.
dist: PROFILE := release
dist: $(VENV)/.base
	$(BIN)/uv pip install --quiet --group dist
	PROFILE=$(PROFILE) scripts/dist $(ARGS)

check: quick-lint install
	cargo test --locked
	$(PYTEST) -m quick $(ARGS)

# The compiler keeps only one core busy, so Rust's tests are built in the time that Python's leave idle.
test: SELECTION := -m "not thorough"
test test-all: install $(VENV)/.dev
	nice -n 19 cargo test --locked --no-run --quiet & $(PYTEST) $(SELECTION) $(ARGS); status=$$?; wait; exit $$status
	cargo test --locked

frameworks: install $(VENV)/.dev
	AK_TEST_FRAMEWORKS=all $(BIN)/pytest py_tests/test_frameworks.py $(ARGS)

quick-lint: $(VENV)/.dev
	cargo fmt --check
	$(BIN)/ruff check
	$(BIN)/ruff format --check

lint: quick-lint install
	cargo clippy --locked --all-targets --all-features -- -D warnings
	$(BIN)/mypy
	$(BIN)/python -m mypy.stubtest --mypy-config-file pyproject.toml ak_sandbox._native

format: $(VENV)/.dev
	cargo fmt
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

# As root on Debian the services are started. Elsewhere, see docs/performance.md.
bench soak: SERVICES := $(shell test "$$(id -u)" = 0 && command -v apt-get >/dev/null && echo py_tests/lab/with-services)
bench soak: PROFILE := release
bench: install $(VENV)/.dev
	$(SERVICES) $(BIN)/python benches/run.py $(ARGS)

# It takes ARGS="--calls 2000 --seed 7".
soak: install $(VENV)/.dev
	$(SERVICES) $(BIN)/python benches/soak $(ARGS)

# A real wheel, since an editable install leaves out the .pth file that activates the package.
# Checkouts may share the build folder, and maturin packs the library from there after cargo has unlocked it.
install: $(VENV)/.base
	rm -rf $(VENV)/wheel
	mkdir -p $(TARGET)
	flock --close $(TARGET)/wheel.lock $(BIN)/maturin build --quiet --locked --profile $(PROFILE) --compression-level 1 --out $(VENV)/wheel
	$(BIN)/uv pip install --quiet --reinstall-package ak-sandbox $(VENV)/wheel/*.whl

$(VENV)/.base: pyproject.toml
	python=$$(scripts/find-python 3.12 3.13) && { test -x $(BIN)/python || "$$python" -m venv $(VENV); }
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --group demo
	touch $@

$(VENV)/.dev: $(VENV)/.base
	$(BIN)/uv pip install --quiet --group dev
	touch $@
