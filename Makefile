# Each target sets up what it needs, in a virtual environment inside the checkout.
PYTHON ?= python3
VENV ?= .venv
BENCH_VENV ?= .venv-bench
BIN := $(VENV)/bin
LOCAL_UV := .venv-uv/bin/uv
UV ?= $(or $(shell command -v uv),$(LOCAL_UV))
INSTALL = $(UV) pip install --quiet --python $(@D)

.PHONY: demo test check bench lock

demo: $(VENV)/.base
	$(BIN)/gpupca demo

test: $(VENV)/.dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal $(ARGS)

check: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(BENCH_VENV)/.peers
	$(BENCH_VENV)/bin/python -m bench $(ARGS)

# Locks the latest release of every library. Run after changing the dependencies in pyproject.toml.
lock: | $(UV)
	$(UV) pip compile pyproject.toml --extra all --group dev --universal --python-version 3.12 --upgrade \
		--no-annotate --custom-compile-command "make lock" --quiet --output-file requirements.lock

$(LOCAL_UV):
	$(PYTHON) -m venv .venv-uv
	.venv-uv/bin/python -m pip install --quiet uv

# uv finds or downloads the version in .python-version. If it can do neither, $(PYTHON) is used.
$(VENV)/pyvenv.cfg $(BENCH_VENV)/pyvenv.cfg: .python-version | $(UV)
	@$(UV) venv --quiet --clear $(@D) 2>/dev/null || { \
		echo "Python $$(cat $<) is not available; using $$($(PYTHON) --version)."; \
		$(UV) venv --quiet --clear --python $(PYTHON) $(@D); }

$(VENV)/.base: pyproject.toml requirements.lock $(VENV)/pyvenv.cfg
	$(INSTALL) --constraint requirements.lock --editable .
	touch $@

$(VENV)/.dev: pyproject.toml requirements.lock $(VENV)/pyvenv.cfg
	$(INSTALL) --requirement requirements.lock --editable .
	touch $@

$(BENCH_VENV)/.peers: pyproject.toml bench/requirements.txt $(BENCH_VENV)/pyvenv.cfg
	$(INSTALL) --upgrade --editable ".[all]" --requirement bench/requirements.txt
	touch $@
