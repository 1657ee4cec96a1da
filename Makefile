PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
# The pinned versions need Python 3.11. On 3.10, pip chooses.
PINS = $(shell $(PYTHON) -c "import sys; print('--constraint constraints.txt' * (sys.version_info >= (3, 11)))")

.PHONY: train test lint docs install

# Train with the Zoo's own command. For example: make train ARGS="--env Pendulum-v1"
train: $(INSTALLED)
	$(BIN)/python -m rl_zoo3.train --algo coherent_ppo $(ARGS)

test: $(INSTALLED)
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(INSTALLED)
	$(BIN)/mkdocs build --strict

install: $(INSTALLED)

# An editable install copies the start-up hook, so a change to it needs a new install.
$(INSTALLED): pyproject.toml constraints.txt $(wildcard sb3_coherent_lktd/zoo/startup/*.*)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet $(PINS) --editable ".[dev]"
	touch $@
