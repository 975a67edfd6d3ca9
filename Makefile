# Each target sets up all that it needs, given Rust and Python 3.12 or 3.13.
VENV := $(CURDIR)/.venv
BIN := $(VENV)/bin
export PATH := $(BIN):$(PATH)
export VIRTUAL_ENV := $(VENV)
export PYO3_PYTHON := $(BIN)/python
PROFILE := dev

.PHONY: demo test lint format bench install

demo: install
	cd examples/demo && $(BIN)/python app.py

test: install $(VENV)/.dev
	cargo test --locked
	$(BIN)/pytest $(ARGS)

lint: install $(VENV)/.dev
	cargo fmt --check
	cargo clippy --locked --all-targets --all-features -- -D warnings
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/python -m mypy.stubtest --mypy-config-file pyproject.toml ak_sandbox._native

format: $(VENV)/.dev
	cargo fmt
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

# As root on Debian the services are started. Elsewhere, see docs/performance.md.
bench: SERVICES := $(shell test "$$(id -u)" = 0 && command -v apt-get >/dev/null && echo py_tests/lab/with-services)
bench: PROFILE := release
bench: install $(VENV)/.dev
	$(SERVICES) $(BIN)/python benches/run.py $(ARGS)

# A real wheel, since an editable install leaves out the .pth file that activates the package.
install: $(VENV)/.base
	rm -rf dist
	$(BIN)/maturin build --quiet --locked --profile $(PROFILE) --compression-level 1 --out dist
	$(BIN)/uv pip install --quiet --reinstall-package ak-sandbox dist/*.whl

$(VENV)/.base: pyproject.toml
	python=$$(scripts/find-python 3.12 3.13) && { test -x $(BIN)/python || "$$python" -m venv $(VENV); }
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --group demo
	touch $@

$(VENV)/.dev: $(VENV)/.base
	$(BIN)/uv pip install --quiet --group dev
	touch $@
