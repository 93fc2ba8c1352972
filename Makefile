PYTHON ?= python3
BIN := .venv/bin
# The tests' networks are tiny, so a process for each core beats a thread for each.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses logical --maxprocesses 4 --dist loadfile
SITE := import sysconfig; print(sysconfig.get_path('purelib'))

.PHONY: demo test test-oldest bench

demo: .venv/.demo
	$(BIN)/fewbox demo --overwrite

test: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(PYTEST)

# The tests, with each dependency at its lower bound.
test-oldest:
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/python -m pip install --quiet -e ".[dev]" $(shell sed -n '/^dependencies/,/^dev/p' pyproject.toml | grep -o '"[a-z0-9-]*>=[0-9.]*"' | tr '>' =)
	.venv-oldest/bin/pytest

# One row: make bench ROW=fcos
bench: .venv/.dev .peers/python .peers/ultralytics
	$(BIN)/python benchmarks/speed.py $(ROW)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.demo: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e ".[dev]"
	touch $@

.peers/python:
	$(PYTHON) -m venv $@
	$@/bin/python -m pip install --quiet pycocotools supervision "opencv-python<5" || (rm -r $@ && false)

# It is AGPL, so it has an environment of its own, which borrows torch and OpenVINO from .venv.
.peers/ultralytics: | .venv/.dev
	$(BIN)/python -m venv $@
	$(BIN)/python -c "$(SITE)" > "$$($@/bin/python -c "$(SITE)")/fewbox.pth"
	$@/bin/python -m pip install --quiet ultralytics nncf || (rm -r $@ && false)

# MMDetection's compiled operators are not on PyPI.
.peers/mmdet:
	micromamba create -y -p $(CURDIR)/$@ -c conda-forge python=3.11 mmdet "mmcv=2.2.0=cpu*"
