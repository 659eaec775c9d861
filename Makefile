PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
TORCH := $(shell grep '^torch==' constraints.txt)

.PHONY: run demo test test-vllm lint bench install

run: .venv/.installed
	$(BIN)/persist3 serve $(ARGS)

demo: .venv/.installed
	$(BIN)/persist3 demo

test: .venv/.developing
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

test-vllm: .venv/.developing
	@test -n "$$PERSIST3_TEST_VLLM" || { echo "Set PERSIST3_TEST_VLLM: see docs/vllm.md."; exit 2; }
	$(BIN)/pytest tests/vllm $(ARGS)

lint: .venv/.developing
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.developing
	$(BIN)/python -m benchmarks $(ARGS)

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 14) and "Python 3.14 is needed.")'
	@test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(PIP) --editable '.[evaluate]'
	@touch $@

# On Linux the default torch brings gigabytes of CUDA, so look for a CPU build first: among pip's
# own sources, then through uv, which knows where PyTorch keeps them.
.venv/.torch: | .venv/.installed
	@echo "Installing torch. The first run takes a few minutes."
	@$(PIP) '$(TORCH)+cpu' 2>/dev/null \
		|| { $(PIP) uv && $(BIN)/uv pip install -q -p .venv --torch-backend cpu '$(TORCH)'; } \
		|| $(PIP) torch
	@touch $@

.venv/.developing: .venv/.installed .venv/.torch
	$(PIP) --editable '.[local,dev]'
	@touch $@
