VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := bash scripts/install.sh $(VENV)

.PHONY: install demo test test-fast pytest lint peers docs

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt .python-version
	$(INSTALL) --editable ".[test]"
	touch $@

# Tests and benchmarks use only the peers' layers, and Salt pins another torch.
peers: $(VENV)/.peers

$(VENV)/.peers: $(VENV)/.installed
	$(INSTALL) --no-deps weaver-core salt-ml
	touch $@

demo: install
	$(BIN)/ectsearch tune ect

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# In parallel: a first mypy run takes minutes, and the tests leave a core idle while processes start.
test: peers
	$(MAKE) --jobs 2 lint pytest

# One file per core. The default order, by test count, would start the slowest files last.
pytest: peers
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

test-fast: peers
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile -m "not slow"

docs: install
	$(BIN)/python -m scripts.generate_references
