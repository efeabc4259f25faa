PYTHON ?= python3
NEWER_PYTHON ?= 3.13
BIN := .venv/bin
CURRENT := .venv/current
EVERYTHING := .[text,peft,hdf5,remote,plots,tensorflow,dev]
PYTEST := pytest --numprocesses 2 --dist worksteal $(OPTIONS)

# uv is much quicker; pip is the fallback where only it knows the package index.
define install
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode --constraint constraints.txt --editable '$(1)' \
		|| $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '$(1)'
	touch $@
endef

.PHONY: quickstart test test-current lint benchmarks

quickstart: .venv/.base
	$(BIN)/loaderspec train -n 2 quickstart

# Compiled first, or each process that a test starts would do it again wherever Python may not write bytecode.
test: .venv/.all lint
	$(BIN)/python -m compileall -q src
	$(BIN)/$(PYTEST)

test-current: $(CURRENT)/.all
	$(CURRENT)/bin/$(PYTEST)

lint: .venv/.all .venv/linter/bin/lint-imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check src tests benchmarks scripts
	$(BIN)/mypy
	PYTHONPATH=src .venv/linter/bin/lint-imports --no-cache

benchmarks: .venv/.all
	$(BIN)/python benchmarks/run.py $(SUITES)

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt uv

# In an environment of its own: it needs a newer rich than Composer allows.
.venv/linter/bin/lint-imports: | $(BIN)/uv
	$(PYTHON) -m venv .venv/linter
	.venv/linter/bin/pip install --quiet import-linter==2.18 grimp==3.21

.venv/.base: pyproject.toml constraints.txt | $(BIN)/uv
	$(call install,.)

# The tests use Streaming's writer, whose pins conflict with ours.
.venv/.all: pyproject.toml constraints.txt | $(BIN)/uv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --no-deps mosaicml-streaming
	$(call install,$(EVERYTHING))

# The newest torch, and the newest of all else, on a newer Python. Delete the folder to move it on.
$(CURRENT)/.all: pyproject.toml current-torch.toml | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(NEWER_PYTHON) $(CURRENT)
	$(BIN)/uv pip install --quiet --python $(CURRENT) --no-deps mosaicml-streaming
	$(BIN)/uv pip install --quiet --python $(CURRENT) --compile-bytecode --config-file current-torch.toml --editable '$(EVERYTHING)'
	touch $@
