PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH):$(CURDIR)/.tools/node/bin

.PHONY: setup demo test test-slow lint conformance faults bench check-install constraints

setup: .venv/installed
	@scripts/ensure-node

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	test -x $(BIN)/uv || $(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --system-certs --compile-bytecode --python $(BIN)/python -c constraints.txt -e '.[dev]'
	$(BIN)/python -m compileall -q coldchain flows tasks
	touch $@

demo: out/digits/checkpoint.msgpack out/digits/examples.npz | setup
	$(BIN)/coldchain run configs/digits.yaml

out/digits/checkpoint.msgpack out/digits/examples.npz &: examples/digits/*.py | setup
	$(BIN)/python examples/digits/train.py

test: setup
	$(BIN)/pytest -n 2 --dist loadfile

test-slow: setup
	$(BIN)/pytest -m slow

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	scripts/check-source

faults: setup
	$(BIN)/pytest -m slow tests/operations/test_faults.py

conformance: setup
	$(BIN)/python -m conformance

bench: setup
	$(BIN)/python -m benchmarks $(JOBS)

check-install: setup
	scripts/check-install $(PYTHONS)

constraints:
	$(BIN)/uv pip compile --quiet --upgrade --system-certs --universal --python-version 3.11 --extra dev --no-annotate --no-header \
		pyproject.toml -o constraints.txt
