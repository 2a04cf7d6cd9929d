PYTHON ?= python3
WORKERS ?= 3
BIN := .venv/bin
# The variable carries the pins into the isolated build, which -c does not reach.
INSTALL := PIP_CONSTRAINT=constraints.txt $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt

.PHONY: test lint format bench soak demo constraints

# Pass options to pytest like this: make test ARGS="tests/unit -k retry"
test: lint
	$(BIN)/python -m compileall -q orchestrator events  # for the many subprocesses, where Python may not cache
	$(BIN)/python -m tests.servers
	$(BIN)/pytest -n $(WORKERS) $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: .venv/installed-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

# Against the peers. Options go to tests/benchmarks/peers/run: make bench ARGS="--workload fleet --scale 10"
bench:
	PEERS_PIP="-e ." tests/benchmarks/peers/run --peer-file tests/benchmarks/peer_adapter.py $(ARGS) \
		| $(PYTHON) tests/benchmarks/ratios.py

# Random faults for as long as asked: make soak ARGS="--faults 1000 --brokers 3"
soak: .venv/installed-dev
	$(BIN)/python -m tests.faults.soak $(ARGS)

demo: .venv/installed-runtime
	$(BIN)/orchestrator demo

# Moves every pin to the newest version that pyproject.toml allows.
constraints:
	scratch=$$(mktemp -d) && trap 'rm -rf "$$scratch"' EXIT && \
	$(PYTHON) -m venv "$$scratch" && \
	"$$scratch/bin/pip" install --quiet -e '.[dev]' hatchling editables && \
	"$$scratch/bin/pip" freeze --exclude-editable > "$$scratch/pins" && \
	{ echo '# Written by `make constraints`.'; cat "$$scratch/pins"; } > constraints.txt

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit("Python 3.15 or newer is needed. Name one with PYTHON=..." if sys.version_info < (3, 15) else 0)'
	$(PYTHON) -m venv .venv

.venv/installed-runtime: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) -e .
	@touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) -e '.[dev]'
	@touch .venv/installed-runtime $@
