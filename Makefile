VENV ?= .venv
EXTRAS ?= dev
BIN := $(VENV)/bin
export UV_COMPILE_BYTECODE ?= 1
UV_DIRECTORY := $(CURDIR)/build/uv
UV := $(or $(shell command -v uv),$(UV_DIRECTORY)/bin/uv)

.PHONY: demo demo-spirals test lint install lock

demo: install
	$(BIN)/python -m meshmae_jax.demo runs/demo

demo-spirals: install
	$(BIN)/python -m meshmae_jax.demo --spirals runs/demo-spirals

# The third worker fills two cores while the others wait for subprocesses.
test: install
	$(BIN)/python -m pytest -n 3 --dist loadfile

# mypy and import-linter find packages by directory name, and `preprocess/` installs under another name.
lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p build/lint && cd build/lint && rm -rf meshmae_jax meshmae_preprocess
	cp -R pyproject.toml meshmae_jax build/lint/
	cp -R configs build/lint/meshmae_jax/configs && cp -R preprocess build/lint/meshmae_preprocess
	cd build/lint && $(abspath $(BIN))/mypy meshmae_jax meshmae_preprocess && $(abspath $(BIN))/lint-imports

install: $(VENV)/installed-$(EXTRAS)

# uv finds the interpreter that .python-version names, or downloads it.
$(VENV)/installed-$(EXTRAS): .python-version pyproject.toml setup.py requirements.lock | $(UV)
	$(UV) venv --quiet --clear $(VENV)
	$(UV) pip install --quiet --python $(VENV) --constraints requirements.lock --editable '.[$(EXTRAS)]'
	touch $@

# Unlike uv.lock, this format names no package index, so it also works behind a mirror.
lock: | $(UV)
	$(UV) pip compile --quiet pyproject.toml $(addprefix --extra=,dev beam gcs torch) --universal \
		--python-version $(shell cat .python-version) --upgrade --no-header --no-annotate --output-file requirements.lock

# Runs outside the checkout, where a pyenv shim would fail on a .python-version that is not installed.
# uv's own installer is for a python3 that is too old or has no venv module.
$(UV_DIRECTORY)/bin/uv:
	cd / && python3 -m venv $(UV_DIRECTORY) && $(UV_DIRECTORY)/bin/python -m pip install --quiet uv \
		|| curl -LsSf https://astral.sh/uv/install.sh | UV_UNMANAGED_INSTALL=$(UV_DIRECTORY)/bin sh
	test -x $@
