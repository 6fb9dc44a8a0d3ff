PYTHON ?= python3
BIN := .venv/bin
TOKENIZERS_1 := .venv/tokenizers-1

.PHONY: install test lint pytest demo bench bench-gpu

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

# transformers requires tokenizers 0.23, so 1.0 lies in a folder of its own, which the tests put on a child's path.
$(TOKENIZERS_1)/installed: .venv/installed
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target $(TOKENIZERS_1) 'tokenizers>=1,<2'
	touch $@

# Compiling every module takes longer than installing it, and the tests import few of them.
test: PIP_FLAGS = --no-compile
test: install
	$(MAKE) --jobs 2 lint pytest
	$(MAKE) demo

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

pytest: $(TOKENIZERS_1)/installed
	BERTSMITH_TOKENIZERS_1=$(TOKENIZERS_1) OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

demo: install
	$(BIN)/bertsmith build examples/data/tickets.csv --out runs/demo --overwrite
	$(BIN)/bertsmith predict runs/demo examples/data/new_tickets.txt > runs/demo-answers.txt
	@paste runs/demo-answers.txt examples/data/new_tickets.txt

bench: $(TOKENIZERS_1)/installed
	BERTSMITH_TOKENIZERS_1=$(TOKENIZERS_1) $(BIN)/python -m benchmarks $(ONLY)

bench-gpu: install
	$(BIN)/python -m benchmarks.gpu
