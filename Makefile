# PYTHON=... uses that interpreter as it is: no .venv, no network.
BASE_PYTHON ?= python3
PYTHON ?= .venv/bin/python
READY := $(if $(filter .venv/bin/python,$(PYTHON)),.venv/ready)

.PHONY: run setup bytecode test test-oldest test-gpu lint bench

run: $(READY)
	$(PYTHON) -m app serve --load examples

setup: $(READY)

# Under PYTHONDONTWRITEBYTECODE, each of the hundreds of processes would compile the source anew.
bytecode: $(READY)
	$(PYTHON) -m compileall -q app gpu client/graphreel

# Tests often wait for a process, so four at once fill even two cores. The slow files sort first.
test: bytecode
	$(PYTHON) -m pytest -q -n 4 --dist loadfile --no-loadscope-reorder

# The routes, the store and the commands, on the oldest libraries that pyproject.toml allows.
test-oldest: bytecode
	$(PYTHON) .ci/oldest.py .venv/oldest
	PYTHONPATH=$(CURDIR)/.venv/oldest $(PYTHON) -m pytest -q -n 3 --dist loadfile \
		-k "not uvicorn" tests/cli/test_commands.py tests/store/test_old_data.py \
		$(addprefix tests/http/test_,application.py inference.py replay.py routes.py)

# Fails, rather than skips, where there is no GPU.
test-gpu: bytecode
	$(PYTHON) -m app devices --device cuda
	GRAPHREEL_TEST_DEVICE=cuda $(PYTHON) -m pytest -q -n auto --maxprocesses 8 --dist loadfile \
		-m "not software and not host"

lint: $(READY)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(PYTHON) -c 'from importlinter.cli import lint_imports_command as main; main()' --no-cache

bench: bytecode
	$(PYTHON) -m bench

# pip would write bytecode on one core, and for every package's own tests too.
.venv/ready: pyproject.toml client/pyproject.toml constraints.txt
	$(BASE_PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --no-compile --constraint constraints.txt -e ".[dev]" -e client
	-.venv/bin/python -m compileall -qq -j0 -x '/(tests?|examples)/' .venv/lib
	touch $@
