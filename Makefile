PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: train test lint install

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

install: $(INSTALLED)

# An editable install copies the start-up hook, so a change to it needs a new install.
$(INSTALLED): pyproject.toml constraints.txt $(wildcard sb3_coherent_lktd/zoo/startup/*.*)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
