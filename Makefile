# Each target sets up all that it needs.
BIN := .venv/bin
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo train-demo test test-fast lint benchmark lock

demo:
	@scripts/setup run
	@$(BIN)/uni-agent demo

train-demo:
	@scripts/setup train
	@scripts/loopback-only $(BIN)/python examples/training/verl_cpu.py train-demo

test: lint
	$(BIN)/pytest -n 3 --dist loadfile --no-loadscope-reorder --durations 15

test-fast:
	@scripts/setup dev
	$(BIN)/pytest -n 3 -m "not slow"

lint:
	@scripts/setup dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark:
	@scripts/setup dev
	$(BIN)/python -m benchmarks

lock:
	@scripts/setup run
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --all-extras --group dev \
		--no-header --no-annotate --output-file requirements.lock pyproject.toml
