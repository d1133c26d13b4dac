PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
DEMO_READY := .venv/.demo-ready
ARCHIVE ?= gpu-check-out/gpu-check.zip
GPU_ARCH ?= x86_64
export ENGINES ?= .venv-engines
STAND_IN ?= .venv-stand-in
STAND_IN_PYTHON ?= python3.12

.PHONY: demo test engines engine-check gpu-pack gpu-check gpu-rows gpu-rehearsal wheel-check lint types

# A full install serves the demo too. Python compiles what the demo imports, and must be let to keep it.
demo: $(if $(wildcard $(READY)),$(READY),$(DEMO_READY))
	PYTHONDONTWRITEBYTECODE= $(BIN)/gpuscope demo

test: $(READY)
	$(BIN)/pytest -n 2 --dist loadfile

engine-check: $(READY) engines
	$(BIN)/python -m pytest tests/live $(ARGS)

engines: $(ENGINES)/sglang/.ready $(ENGINES)/vllm/.ready $(ENGINES)/sglang/.stand-ins

# uv is many times quicker, but only pip follows its own settings to a CPU build of torch.
$(ENGINES)/%/.ready: benchmarks/engine_check/%.txt
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet --no-compile -c constraints.txt torch uv
	$(@D)/bin/uv pip install --quiet --python $(@D)/bin/python --no-deps -r $<
	touch $@

$(ENGINES)/sglang/.stand-ins: benchmarks/engine_check/stand_ins.py $(ENGINES)/sglang/.ready
	site=$$(echo $(@D)/lib/*/site-packages) && cp $< "$$site" && echo 'import stand_ins' > "$$site/stand_ins.pth"
	touch $@

# What an offline GPU machine lacks. psutil is compiled, and one wheel of it suits every Python.
gpu-pack:
	rm -rf gpu-check-wheels
	$(PYTHON) -m pip download --quiet --no-deps --only-binary :all: -c constraints.txt -d gpu-check-wheels \
		--platform manylinux2014_$(GPU_ARCH) narwhals platformdirs plotly psutil

# It builds no environment, as there may be no network. OUT names the folder for its archive.
gpu-check:
	$(if $(wildcard $(READY)),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu_check $(if $(OUT),-o "$(OUT)") $(ARGS)

# Prints the archive's rows of the accuracy record. SAMPLES names a new folder for its small traces.
gpu-rows: $(READY)
	@$(BIN)/python -m benchmarks.pairs.rows "$(ARCHIVE)" $(if $(SAMPLES),--samples "$(SAMPLES)") $(ARGS)

gpu-rehearsal: GPU_ARCH = $(shell uname -m)
gpu-rehearsal: gpu-pack $(STAND_IN)/.ready
	$(PYTHON) -m benchmarks.gpu_check.rehearsal $(STAND_IN)/bin/python $(ARGS)

$(STAND_IN)/.ready: benchmarks/gpu_check/machine.txt
	$(STAND_IN_PYTHON) -m venv $(STAND_IN)
	$(STAND_IN)/bin/pip install --quiet -r $<
	touch $@

wheel-check: $(READY)
	$(BIN)/python .ci/check_wheel.py

# import-linter and mypy cannot follow setuptools' package-dir, so they read links in the installed layout.
IN_INSTALLED_LAYOUT = tree=$$(mktemp -d) && trap 'rm -r "$$tree"' EXIT && \
	cp -Rs "$(CURDIR)/gpuscope" "$$tree/" && \
	for part in collectors dashboards reference_kernels traces; do cp -Rs "$(CURDIR)/$$part" "$$tree/gpuscope/"; done && \
	cd "$$tree" &&

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(IN_INSTALLED_LAYOUT) "$(CURDIR)/$(BIN)/lint-imports" --no-cache --no-logo "$(CURDIR)/pyproject.toml"

types: $(READY)
	$(IN_INSTALLED_LAYOUT) "$(CURDIR)/$(BIN)/mypy" --config-file "$(CURDIR)/pyproject.toml" \
		--cache-dir "$(CURDIR)/.mypy_cache" gpuscope

define MAKE_VENV
@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "gpuscope needs Python 3.11 or later: make PYTHON=python3.12")'
$(PYTHON) -m venv .venv
endef

# No index is named, so pip's own settings choose torch's build. PyPI's uses NVIDIA GPUs on Linux.
$(DEMO_READY): pyproject.toml constraints.txt
	$(MAKE_VENV)
	$(BIN)/pip install --quiet --no-compile -c constraints.txt -e '.[torch]'
	touch $@

# Some packages ship files for a newer Python, which do not compile and are never imported.
$(READY): pyproject.toml constraints.txt
	$(MAKE_VENV)
	$(BIN)/pip install --quiet --no-compile -c constraints.txt -e '.[dev]'
	$(BIN)/python -m compileall -qq -j 0 .venv/lib || true
	$(BIN)/python -m compileall -q gpuscope collectors dashboards reference_kernels
	touch $@
