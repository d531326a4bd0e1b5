PYTHON ?= python3
PYTHON_VERSION := $(strip $(shell cat .python-version))
BIN := .venv/bin
UV ?= $(if $(shell uv --version 2>/dev/null),uv,.uv/bin/uv)
UV_BOOTSTRAP := $(filter .uv/bin/uv,$(UV))
INSTALL := $(UV) pip install --compile-bytecode --python .venv --constraints constraints.txt --editable
NODE_MODULES := $(if $(shell command -v npm),tests/javascript/node_modules/.package-lock.json)

ifneq ($(UV_TORCH_BACKEND),)
DOWNLOAD_SIZE := about 0.15 GB, plus PyTorch's '$(UV_TORCH_BACKEND)' build
else ifeq ($(shell uname),Linux)
DOWNLOAD_SIZE := about 3.3 GB (6 GB on disk), mostly CUDA. Without an NVIDIA GPU, \
	'make demo UV_TORCH_BACKEND=cpu' is far smaller
else
DOWNLOAD_SIZE := about 0.3 GB
endif

.PHONY: demo test test-plain lint docs

demo: .venv/.train
	$(BIN)/hearabouts demo $(if $(DATA),"$(patsubst ~/%,$(HOME)/%,$(DATA))")

test: .venv/.dev $(NODE_MODULES)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

# The package without extras, on the newest release of each library and not on constraints.txt.
test-plain: | .venv/pyvenv.cfg $(UV_BOOTSTRAP)
	$(UV) venv --quiet --clear --python .venv .venv-plain
	$(UV) pip install --quiet --python .venv-plain --reinstall-package hearabouts . pytest hypothesis
	.venv-plain/bin/pytest tests/test_release.py tests/test_audio.py tests/test_cache.py tests/test_head.py tests/test_pretrained.py tests/test_recipes.py

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# A broken link or anchor is a warning, and so an error. Sphinx reports it only for pages that it reads again.
docs: .venv/.docs
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs --doctree-dir build/doctrees . build/manual
	@echo "Open build/manual/index.html"

# $(PYTHON) runs outside the checkout, where pyenv would refuse to start it without the version in .python-version.
.uv/bin/uv:
	@(cd / && $(PYTHON) -m venv --clear "$(CURDIR)/.uv") \
		&& .uv/bin/python -m pip install --quiet --disable-pip-version-check --retries 1 --timeout 5 \
			--constraint constraints.txt uv \
		|| { echo "error: cannot install uv with $(PYTHON). Check the network, or install uv" \
			"(https://docs.astral.sh/uv/), and run make again." >&2; exit 1; }

# Rebuild an environment whose interpreter is missing or has another version.
ifneq ($(basename $(shell $(BIN)/python --version 2>/dev/null)),Python $(PYTHON_VERSION))
.PHONY: .venv/pyvenv.cfg
endif

.venv/pyvenv.cfg: | $(UV_BOOTSTRAP)
	@UV_HTTP_RETRIES=0 UV_HTTP_CONNECT_TIMEOUT=5 $(UV) venv --clear --python $(PYTHON_VERSION) .venv \
		|| { echo "error: cannot create .venv with Python $(PYTHON_VERSION). Check the network, or install" \
			"Python $(PYTHON_VERSION) (https://www.python.org/downloads/), and run make again." >&2; exit 1; }

# pip is included so that the `pip install` commands in the docs install into this environment.
.venv/.train: .venv/pyvenv.cfg pyproject.toml constraints.txt | $(UV_BOOTSTRAP)
	@echo "Installing hearabouts and PyTorch into .venv. The first time, this downloads $(DOWNLOAD_SIZE)."
	$(INSTALL) ".[train]" pip
	@touch $@

.venv/.dev: .venv/.train
	$(INSTALL) ".[train,dev]"
	@touch $@

# The manual needs no PyTorch.
.venv/.docs: .venv/pyvenv.cfg pyproject.toml constraints.txt | $(UV_BOOTSTRAP)
	$(INSTALL) ".[docs]"
	@touch $@

tests/javascript/node_modules/.package-lock.json: tests/javascript/package.json
	cd tests/javascript && npm install --no-package-lock --no-audit --no-fund --ignore-scripts
	@touch $@
