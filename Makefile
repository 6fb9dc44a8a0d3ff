PYTHON ?= python3
BIN := .venv/bin
TESTS ?= not slow

.PHONY: install test test-all lint pytest demo bench bench-gpu

# The tests start many processes, and each would compile its imports anew.
unexport PYTHONDONTWRITEBYTECODE

install: .venv/installed

# torch goes first and pinned: as a dependency, pip would take the newest build, CUDA and all.
# The pip that comes with Python 3.11 takes a minute longer to resolve the rest.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --upgrade pip
	$(BIN)/python -m pip install --quiet $(PIP_FLAGS) --requirement constraints.txt
	$(BIN)/python -m pip install --quiet $(PIP_FLAGS) --constraint constraints.txt --editable '.[dev]'
	touch $@

# Compiling every module takes longer than installing it, and the tests import few of them.
test: PIP_FLAGS = --no-compile
test: install
	$(MAKE) --jobs 2 lint pytest

test-all:
	$(MAKE) test TESTS=

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

pytest: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile -m "$(TESTS)"

demo: install
	$(BIN)/bertsmith build examples/data/tickets.csv --out runs/demo --overwrite
	$(BIN)/bertsmith predict runs/demo examples/data/new_tickets.txt > runs/demo-answers.txt
	@paste runs/demo-answers.txt examples/data/new_tickets.txt

bench: install
	$(BIN)/python -m benchmarks $(ONLY)

bench-gpu: install
	$(BIN)/python -m benchmarks.gpu
