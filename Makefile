# `make test STACK=2.11` tests another torch release, in an environment of its own.
PYTHON ?= python3
DEFAULT_STACK := 2.13
STACK ?= $(DEFAULT_STACK)
VENV ?= $(if $(filter $(DEFAULT_STACK),$(STACK)),.venv,.venv-$(STACK))
# TorchX looks for torchrun on PATH.
export PATH := $(abspath $(VENV))/bin:$(PATH)

.PHONY: demo test lint setup

demo: $(VENV)/.has-launch
	$(VENV)/bin/flowtt train --output runs/demo --overwrite

# Each worker may start four ranks of its own, so more workers than this only run out of memory.
# Reordered by their number of tests, the files with one long test would come last, and leave the other workers idle.
# The tests start many processes, each of which would compile the sources again if it may not write bytecode.
# Huge pages spare them most of their page faults.
# gloo's threads spin on locks. Under Linux's batch policy (chrt), one that wakes does not preempt the lock's holder.
test: export GLIBC_TUNABLES = glibc.malloc.hugetlb=1
test: $(VENV)/.has-test
	@$(VENV)/bin/python -m compileall -q flowtt_torchrec tests
	OMP_NUM_THREADS=1 chrt --batch 0 $(VENV)/bin/python -m pytest -n auto --maxprocesses 4 --dist loadfile \
		--no-loadscope-reorder $(PYTEST_FLAGS)

lint: $(VENV)/.has-test $(VENV)/.has-lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

# `make setup FBGEMM=cuda` prepares for GPU jobs on a host without a GPU, such as a cluster's login node.
setup: $(VENV)/.has-launch
	$(if $(FBGEMM),$(VENV)/bin/python scripts/setup_env.py --stack $(STACK) --fbgemm $(FBGEMM))

$(VENV)/bin/pip:
	$(PYTHON) -m venv $(VENV)

# One stamp for each dependency group of pyproject.toml.
$(VENV)/.has-%: pyproject.toml scripts/setup_env.py flowtt_torchrec/environment.py | $(VENV)/bin/pip
	$(VENV)/bin/python scripts/setup_env.py --stack $(STACK) --extras $*
	@touch $@
