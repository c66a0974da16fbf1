# uv installs the environment. It takes the Python that .python-version names: an installed one, else a download.
UV ?= $(or $(shell command -v uv),.uv/bin/uv)
BIN := .venv/bin

.PHONY: demo test lint wheel-check docs browser

demo: .venv/installed
	$(BIN)/nichelens demo $(OPTIONS)

test: .venv/installed-dev browser
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder $(OPTIONS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

wheel-check: .venv/installed-dev
	$(BIN)/python .ci/check_wheel.py

docs: .venv/installed
	$(BIN)/python docs/generate_commands.py

browser: .venv/installed-dev
	@command -v chromium-headless-shell || command -v chromium || command -v chromium-browser || command -v google-chrome \
	|| { [ "$$(id -u)" = 0 ] && apt-get update -qq && apt-get install -y -qq --no-install-recommends chromium fonts-liberation; } \
	|| { sudo -n apt-get update -qq && sudo -n apt-get install -y -qq --no-install-recommends chromium fonts-liberation; } \
	|| $(BIN)/playwright install chromium

# Outside the checkout, because pyenv's python3 refuses to start where .python-version names a version that it lacks.
.uv/bin/uv:
	cd / && python3 -m venv '$(CURDIR)/.uv'
	.uv/bin/pip install --quiet uv

.venv/created: .python-version | $(filter .uv/bin/uv,$(UV))
	$(UV) venv --quiet --clear --seed .venv
	touch $@

.venv/installed: .venv/created pyproject.toml | $(filter .uv/bin/uv,$(UV))
	$(UV) pip install --compile-bytecode --python .venv --editable .
	touch $@

.venv/installed-dev: .venv/installed | $(filter .uv/bin/uv,$(UV))
	$(UV) pip install --quiet --compile-bytecode --python .venv --editable '.[dev]'
	touch $@
