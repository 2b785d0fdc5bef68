# `make demo` and `make test` need only Debian or Ubuntu, Python 3.11 or later, make, and root or sudo.

PYTHON ?= python3
BIN := .venv/bin
TORCH := torch==2.13.0+cpu
TEST_PACKAGES := git gpg g++ g++-aarch64-linux-gnu ninja-build openssh-client patch python3-dev rsync

AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo)
APT := $(AS_ROOT) env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300
PIP := $(BIN)/python -m pip --disable-pip-version-check install --quiet --no-compile
# pyinfra writes no bytecode, and an editable install has none of ours.
# All cores at once, where pip would use one. Some packages ship files that are not meant to compile.
PRECOMPILE := $(BIN)/python -m compileall -qq -j0 -x '/(tests?|testing|ansible_test)/' .venv/lib roles runtime >/dev/null 2>&1 || true

# Installs those of the given apt packages that are missing.
define apt_install
missing=$$(for name in $(1); do \
	[ "$$(dpkg-query -W -f '$${db:Status-Status}' $$name 2>/dev/null)" = installed ] || echo $$name; done); \
if [ -n "$$missing" ] && command -v apt-get >/dev/null; then \
	echo Installing $$missing; $(APT) update && $(APT) install --no-install-recommends $$missing >/dev/null; fi
endef

.PHONY: setup demo test test-fast lint
.NOTPARALLEL:

setup: .venv/.development

demo: .venv/.product
	@$(BIN)/sparkfleet demo

test: lint
	$(BIN)/pytest

test-fast: setup
	$(BIN)/pytest -m "not slow and not sandbox"

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/bin/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo 'sparkfleet needs Python 3.11 or later. Name one: make PYTHON=python3.11' >&2; exit 1; }
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || \
		{ $(call apt_install,$$($(PYTHON) -c 'import sys; print("python%d.%d-venv" % sys.version_info[:2])')); }
	$(PYTHON) -m venv .venv

# The demo's controller needs no torch: the hosts get theirs from the sandbox's mirror.
.venv/.product: pyproject.toml | .venv/bin/pip
	$(PIP) --editable .
	@$(call apt_install,git)
	@$(PRECOMPILE)
	@touch $@

.venv/.development: pyproject.toml Makefile | .venv/bin/pip
	@echo Installing $(TORCH)
	@$(PIP) $(TORCH) 2>/dev/null || \
		{ $(PIP) uv && $(BIN)/uv pip install --quiet --python $(BIN)/python --torch-backend=cpu $(TORCH); }
	$(PIP) --editable '.[dev]'
	@$(call apt_install,$(TEST_PACKAGES))
	@$(PRECOMPILE)
	@touch .venv/.product $@
