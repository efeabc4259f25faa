PYTHON ?= python3
BIN := .venv/bin

# uv is much quicker; pip is the fallback where only it knows the package index.
define install
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode --constraint constraints.txt --editable '$(1)' \
		|| $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '$(1)'
	touch $@
endef

.PHONY: quickstart test lint benchmarks

quickstart: .venv/.base
	$(BIN)/loaderspec train -n 2 quickstart

test: .venv/.all lint
	$(BIN)/pytest --numprocesses 2 --dist worksteal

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
	$(call install,.[text$(comma)peft$(comma)hdf5$(comma)remote$(comma)plots$(comma)tensorflow$(comma)dev])

comma := ,
