PYTHON ?= python3
BIN := .venv/bin

.PHONY: install test demo bench bench-gpu

install: .venv/installed

# torch goes first and pinned: as a dependency, pip would take the newest build, CUDA and all.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --requirement constraints.txt
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

demo: install
	$(BIN)/bertsmith build examples/data/tickets.csv --out runs/demo --overwrite
	$(BIN)/bertsmith predict runs/demo examples/data/new_tickets.txt > runs/demo-answers.txt
	@paste runs/demo-answers.txt examples/data/new_tickets.txt

bench: install
	$(BIN)/python -m benchmarks $(ONLY)

bench-gpu: install
	$(BIN)/python -m benchmarks.gpu
