# Each target sets up what it needs. `make report PYTHON=python3` uses an environment of your own instead.
PYTHON ?= .venv/bin/python
READY = $(if $(filter .venv/%,$(PYTHON)),.venv/installed)
LENS_3 = .venv/lens39
# `make gpu` may have no network, so it sets nothing up: without .venv it takes python3.
AT_HAND = $(if $(READY),$(if $(wildcard $(READY)),$(PYTHON),python3),$(PYTHON))
DEVICE = cuda
OUT ?= build/gpu
WHEELS = build/wheels
WHEELS_FOR = --python-version 3.12 --platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64

.PHONY: report test test-slow benchmarks gpu wheels

report: $(READY)
	$(PYTHON) -m workbench.report

test: $(READY) $(LENS_3)/installed
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest -q -n 2 --dist loadfile
	OMP_NUM_THREADS=1 PYTHONPATH=$(LENS_3) $(PYTHON) -m pytest -q -n 2 --dist loadfile tests/probes tests/workbench/models

test-slow: $(READY)
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest -q -n 2 --dist loadfile -m slow -rs --durations 20

benchmarks: $(READY)
	$(PYTHON) -m benchmarks --device cpu

gpu:
	$(AT_HAND) -m benchmarks.gpu --device $(DEVICE) --out "$(OUT)" $(if $(WHEELS),--wheels "$(WHEELS)")

wheels:
	rm -f "$(WHEELS)"/*.whl
	$(AT_HAND) -m pip download -q --no-deps --only-binary :all: $(WHEELS_FOR) -c constraints.txt -r benchmarks/offline.txt -d "$(WHEELS)"

.venv/installed: pyproject.toml constraints.txt
	test -d .venv || python3 -m venv .venv
	.venv/bin/python -m pip install -q -c constraints.txt -e ".[cluster,dev]"
	touch $@

# TransformerLens 3.9 still has its own HookedTransformer, which the tests use as an oracle.
$(LENS_3)/installed: | $(READY)
	$(PYTHON) -m pip install -q --upgrade --no-deps --target $(LENS_3) transformer-lens==3.9.0 better-abc==0.0.3
	touch $@
