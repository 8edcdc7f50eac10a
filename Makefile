# Each target does all its own set-up. docs/architecture.md describes them.
PYTHON ?= python3
VENV := .venv
PACKAGES := g++ cmake ninja-build pkg-config python3-dev python3-venv libhwloc-dev libcli11-dev \
  libfmt-dev nlohmann-json3-dev liblzma-dev libgtest-dev libgmock-dev libbenchmark-dev

.PHONY: demo test setup install lint format sanitize clean

demo: install
	$(VENV)/bin/python examples/demo.py

test: install
	cmake --preset dev
	cmake --build --preset dev
	ctest --preset dev
	$(VENV)/bin/python -m pytest -n 2

setup:
	@tools/apt.sh $(PACKAGES)
	@$(MAKE) --no-print-directory -s $(VENV)/.ready

$(VENV)/.ready: tools/requirements.txt
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install -q -r $<
	touch $@

install: setup
	$(VENV)/bin/pip install -q --no-build-isolation --config-settings=build-dir=build/wheel .

lint: setup
	tools/lint.sh

format: setup
	tools/lint.sh --fix

sanitize: setup
	for preset in asan tsan; do \
	  cmake --preset $$preset && cmake --build --preset $$preset && ctest --preset $$preset || exit; \
	done

clean:
	rm -rf build dist $(VENV)
