PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
EXTRA := $(CURDIR)/.tools/tensorflowjs
INSTALL := $(BIN)/uv pip install --quiet --system-certs --compile-bytecode
PIN := $(BIN)/uv pip compile --quiet --upgrade --system-certs --universal --python-version 3.11 --no-annotate --no-header
export PATH := $(BIN):$(PATH):$(CURDIR)/.tools/node/bin

.PHONY: setup demo test test-slow test-extra lint conformance random-programs faults bench check-install constraints

setup: .venv/installed
	@scripts/ensure-node

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	test -x $(BIN)/uv || $(BIN)/python -m pip install --quiet uv
	$(INSTALL) --python $(BIN)/python -c constraints.txt -e '.[dev]'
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

# The tensorflowjs extra holds TensorFlow and protobuf back, so it gets an environment of its own.
test-extra: setup
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(EXTRA)
	$(INSTALL) --python $(EXTRA) -c constraints-tensorflowjs.txt -e '.[tensorflowjs]' pytest
	$(EXTRA)/bin/pytest tests/tfjs/test_tfjs_files.py tests/saved_model

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	scripts/check-source

faults: setup
	$(BIN)/pytest -m slow tests/operations/test_faults.py

conformance: setup
	$(BIN)/python -m conformance

random-programs: setup
	$(BIN)/python -m conformance.random_programs $(SEEDS)

bench: setup
	$(BIN)/python -m benchmarks $(JOBS)

check-install: setup
	scripts/check-install $(PYTHONS)

constraints:
	$(PIN) --extra dev pyproject.toml -o constraints.txt
	$(PIN) --extra tensorflowjs pyproject.toml -o constraints-tensorflowjs.txt
