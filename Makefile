# `make demo` and `make test` need only Debian or Ubuntu, Python 3.11 or later, make, and root or sudo.

PYTHON ?= python3
BIN := .venv/bin
TORCH := torch==2.13.0+cpu
TEST_PACKAGES := git gpg g++ g++-aarch64-linux-gnu ninja-build openssh-client openssl patch python3-dev rsync

AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo)
APT := $(AS_ROOT) env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300
PIP := $(BIN)/python -m pip --disable-pip-version-check install --quiet --no-compile
# pyinfra writes no bytecode, and an editable install has none of ours.
# All cores at once, where pip would use one. Some packages ship files that are not meant to compile.
PRECOMPILE := $(BIN)/python -m compileall -qq -j0 -x '/(tests?|testing|ansible_test)/' .venv/lib roles runtime >/dev/null 2>&1 || true

# A sandbox with real vLLM needs 8 GiB free, and the other tests take up to 4. With less, they take turns.
STREAMS ?= $(shell awk '/^MemAvailable:/ { print ($$2 < 12 * 2^20 ? 1 : 2) }' /proc/meminfo 2>/dev/null || echo 1)

# What runs on the controller, as the newest Python on macOS sees it. The excluded files run only on Linux.
NEWEST_MAC := --platform=darwin --python-version=3.15 --cache-dir=.mypy_cache/macos --follow-imports=silent \
	--exclude='/(broker|kill_members|landlock|syscalls)\.py$$' \
	-p sparkfleet -p sparkfleet_runtime.artifact -p sparkfleet_runtime.node.trees

# Installs those of the given apt packages that are missing.
define apt_install
missing=$$(for name in $(1); do \
	[ "$$(dpkg-query -W -f '$${db:Status-Status}' $$name 2>/dev/null)" = installed ] || echo $$name; done); \
if [ -n "$$missing" ] && command -v apt-get >/dev/null; then \
	echo Installing $$missing; $(APT) update && $(APT) install --no-install-recommends $$missing >/dev/null; fi
endef

.PHONY: setup demo test test-sandbox test-plain test-fast lint streams sandbox-stream plain-stream
MAKEFLAGS += --no-print-directory

# Nothing else may run at once: two pips would write one environment.
ifneq ($(MAKECMDGOALS),streams)
.NOTPARALLEL:
endif

setup: .venv/.development

# make demo HOSTS=3 MODEL=hf://HuggingFaceTB/SmolLM2-135M-Instruct
# These two lines keep out variables of the same names that the shell has for other uses.
export HOSTS :=
export MODEL :=
demo: .venv/.product
	@$(BIN)/sparkfleet demo $${HOSTS:+--hosts="$$HOSTS"} $${MODEL:+--model="$$MODEL"}

test: setup
	@$(MAKE) --jobs=$(STREAMS) --keep-going --output-sync=target streams

streams: sandbox-stream plain-stream

# This stream is the longer, so it prints as it goes. The other gives way to it, and prints each step whole.
sandbox-stream:
	@$(MAKE) --output-sync=none test-sandbox

plain-stream:
	@nice $(MAKE) lint test-plain

# A cache of its own, or the pytest that ends last would overwrite the other's list of failures.
test-sandbox: setup
	$(BIN)/pytest -m sandbox -o cache_dir=.pytest_cache/sandbox

test-plain: setup
	$(BIN)/pytest -m "not sandbox"

test-fast: setup
	$(BIN)/pytest -m "not slow and not sandbox"

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy $(NEWEST_MAC)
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
