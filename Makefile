PYTHON ?= python3
NEWER_PYTHON ?= 3.13
BIN := .venv/bin
CURRENT := .venv/current
LOWEST := .venv/lowest
EVERYTHING := .[text,arrays,audio,timm,cluster,peft,harness,hdf5,remote,plots,tensorflow,dev]
PYTEST := pytest --numprocesses 2 --dist worksteal $(OPTIONS)

# uv is much quicker; pip is the fallback where only it knows the package index.
define install
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode --constraint constraints.txt --editable '$(1)' \
		|| $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '$(1)'
	touch $@
endef

.PHONY: quickstart test test-full test-current test-lowest test-gpu lint docs benchmarks

quickstart: .venv/.base
	$(BIN)/loaderspec train -n 2 quickstart

# Compiled first, or each process that a test starts would do it again wherever Python may not write bytecode.
test: .venv/.all lint
	$(BIN)/python -m compileall -q src
	$(BIN)/$(PYTEST) -m 'not slow'

test-full: .venv/.all lint
	$(BIN)/python -m compileall -q src
	$(BIN)/$(PYTEST)

test-current: $(CURRENT)/.all
	$(CURRENT)/bin/$(PYTEST)

test-lowest: $(LOWEST)/.all
	$(LOWEST)/bin/$(PYTEST) -m 'not slow'

# Installs nothing. It takes the environment that the other targets make, or else the Python that is there.
test-gpu: INSTALLED := $(firstword $(wildcard $(BIN)/python) $(PYTHON))
test-gpu: export PYTHONPATH := src:$(PYTHONPATH)
test-gpu: export HF_HUB_OFFLINE := 1
test-gpu:
	$(INSTALLED) -m pytest -rs --confcutdir tests/gpu tests/gpu $(OPTIONS)
	$(INSTALLED) benchmarks/gpu_waiting.py

lint: .venv/.all .venv/linter/bin/lint-imports docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check src tests benchmarks scripts
	$(BIN)/mypy
	PYTHONPATH=src .venv/linter/bin/lint-imports --no-cache

docs: .venv/docs/.all
	mkdir -p build/manual
	ln -sf ../../README.md ../../CHANGELOG.md ../../docs build/manual/
	PATH=.venv/docs/bin:$$PATH PYTHONPATH=src NO_MKDOCS_2_WARNING=1 mkdocs build --strict

benchmarks: .venv/.all
	$(BIN)/python benchmarks/run.py $(SUITES)

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt uv

# In an environment of its own: it needs a newer rich than Composer allows.
.venv/linter/bin/lint-imports: | $(BIN)/uv
	$(PYTHON) -m venv .venv/linter
	.venv/linter/bin/pip install --quiet import-linter==2.18 grimp==3.21

# The reference is read from the source, so this needs no torch.
.venv/docs/.all: docs-requirements.txt | $(BIN)/uv
	$(PYTHON) -m venv .venv/docs
	.venv/docs/bin/pip install --quiet --requirement docs-requirements.txt
	touch $@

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

# The lowest version of each package that pyproject.toml gives a floor.
$(LOWEST)/.all: pyproject.toml | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(LOWEST)
	grep -oE '"[A-Za-z0-9_-]+>=[0-9.]+"' pyproject.toml | tr -d '"' | sed 's/>=/==/' > $(LOWEST)/floors.txt
	$(BIN)/uv pip install --quiet --python $(LOWEST) --no-deps mosaicml-streaming
	$(BIN)/uv pip install --quiet --python $(LOWEST) --compile-bytecode --constraint $(LOWEST)/floors.txt --editable '$(EVERYTHING)'
	touch $@
