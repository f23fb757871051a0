# Every target sets up what it needs in .venv, without root.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

# Without byte code, each of the thousands of commands that the tests start would compile the project.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint bench docs lock clean

demo: .venv/installed
	rm -rf build/demo && mkdir -p build && cp -R examples/dags/demo build/demo
	cd build/demo && $(BIN)/dag submit demo.dag
	@echo && cat build/demo/published/report.txt
	@echo && echo "The run and its files are in build/demo."

test: .venv/installed-for-tests
	$(BIN)/pytest -n 4 --dist loadgroup $(ARGS)

lint: .venv/installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The peers stay out of our own environment. Makeflow and DAGMan's checker are not on PyPI.
bench: .venv/installed-for-tests build/peers
	PATH="$$PATH:$(CURDIR)/build/peers/bin:$(CURDIR)/build/conda/bin" PEERS_PYTHON=$(CURDIR)/build/peers/bin/python \
		$(BIN)/python benchmarks/run.py $(ARGS)

build/peers:
	$(PYTHON) -m venv $@ && $@/bin/pip install --quiet doit luigi ninja snakemake parsl scikit-learn --editable .
	-micromamba create --quiet --yes --prefix $(CURDIR)/build/conda -c conda-forge ndcctools htcondor-utils

docs: .venv/installed-for-tests
	$(BIN)/python -m tests.docs.reference > docs/reference/commands.md

# Needs uv.
lock:
	uv pip compile --quiet --universal --python-version 3.11 --all-extras --no-header --no-annotate \
		pyproject.toml --output-file requirements.lock

clean:
	rm -rf .venv build

.venv/installed: pyproject.toml requirements.lock
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint requirements.lock --editable .
	touch $@

# The tests import little of these packages, so compiling them whole would double the wait.
.venv/installed-for-tests: .venv/installed
	$(BIN)/pip install --quiet --no-compile --constraint requirements.lock --editable '.[test,lint]'
	touch $@
